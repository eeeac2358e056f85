"""The C++ example beside Python. tools/check_cpp_example.sh builds it and runs these."""

import os
import re
import subprocess

import pytest
import torch
from torch import nn

from support.paths import ROOT
from support.reference import STATES
from torch_tbe import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    TableBatchedEmbeddingBags,
    WeightDecayMode,
    pack_bags,
)

pytestmark = pytest.mark.cpp_example
TABLES = [(200, 16), (100, 8)]


def run_example(*arguments):
    command = [os.environ["TBE_CPP_EXAMPLE"], *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def make_bags(optimizer, tables=TABLES, **options):
    rate = {} if optimizer == OptimType.NONE else {"learning_rate": 0.1}
    return TableBatchedEmbeddingBags(
        tables, optimizer=optimizer, pooling_mode=PoolingMode.MEAN, device="cpu", **rate, **options
    )


def save_for_cpp(bags, path):
    torch.save(dict(nn.ModuleDict({"bags": bags}).state_dict()), path)
    return path


def train_in_python(bags, first_weights, batches):
    users, items, *_ = first_weights
    head = nn.Linear(users.shape[1] + items.shape[1], 1)
    weights = [*bags.split_embedding_weights(), head.weight.detach(), head.bias.detach()]
    for target, source in zip(weights, first_weights, strict=True):
        target.copy_(source)

    dense_optimizer = torch.optim.SGD([*bags.parameters(), *head.parameters()], lr=0.5)
    for indices, offsets, labels in batches:
        logits = head(bags(indices, offsets)).squeeze(1)
        dense_optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        dense_optimizer.step()
    return weights


@pytest.mark.parametrize("optimizer", [OptimType[name] for name in STATES])
def test_python_reaches_the_same_weights(optimizer, tmp_path):
    result = run_example(optimizer.value, tmp_path / "run.pt")
    assert result.returncode == 0, result.stderr
    first_weights, batches, last_weights = torch.load(tmp_path / "run.pt", weights_only=True)

    in_python = train_in_python(make_bags(optimizer), first_weights, batches)

    for first, last, expected in zip(first_weights, last_weights, in_python, strict=True):
        assert not torch.equal(first, last)
        torch.testing.assert_close(last, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("optimizer", "locations"),
    [
        (OptimType.ADAM, ["HOST", "HOST"]),
        (OptimType.PARTIAL_ROWWISE_ADAM, ["MANAGED_CACHING", "DEVICE"]),
        (OptimType.EXACT_ROWWISE_ADAGRAD, ["MANAGED", "MANAGED_CACHING"]),
        (OptimType.NONE, ["DEVICE", "HOST"]),
    ],
)
def test_training_goes_on_from_a_state_dict_of_python(optimizer, locations, tmp_path):
    places = [(EmbeddingLocation[name], ComputeDevice.CPU) for name in locations]
    tables = [(*table, *place) for table, place in zip(TABLES, places, strict=True)]
    bags = make_bags(optimizer, tables, table_names=["user", "item"])
    bags.init_embedding_weights_uniform(-0.1, 0.1)
    if optimizer != OptimType.NONE:  # states, step and rate then differ from a new module's
        bags.set_learning_rate(0.03)
        for _ in range(3):
            bags(*pack_bags([torch.randint(100, [50])] * 2)).square().sum().backward()
    start = save_for_cpp(bags, tmp_path / "start.pt")

    result = run_example(optimizer.value, tmp_path / "run.pt", start)

    assert result.returncode == 0, result.stderr
    first_weights, batches, last_weights = torch.load(tmp_path / "run.pt", weights_only=True)
    assert all(map(torch.equal, first_weights, bags.split_embedding_weights()))
    assert all(map(torch.equal, last_weights, train_in_python(bags, first_weights, batches)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": OptimType.LAMB}, "is of optimizer lamb, the module of adam"),
        ({"tables": TABLES[:1]}, "the module has 2 tables"),
        ({"tables": TABLES[::-1]}, "table 0 is 100 x 8 in the state dict, but 200 x 16"),
        ({"weights_precision": torch.float16}, "is Half in the state dict, but Float"),
        ({"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}, "prev_iter"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(options, message, tmp_path):
    start = save_for_cpp(
        make_bags(**{"optimizer": OptimType.ADAM} | options), tmp_path / "start.pt"
    )
    result = run_example("adam", tmp_path / "run.pt", start)
    assert result.returncode == 1
    assert message in result.stderr


def test_the_model_learns():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run_example().stdout)]
    assert losses[-1] < losses[0] / 2


def test_an_unknown_optimizer_is_refused_by_name():
    result = run_example("adamax")
    assert result.returncode == 1
    assert "unknown optimizer 'adamax'" in result.stderr


def test_the_program_links_the_ops_and_no_python():
    libraries = subprocess.check_output(["ldd", os.environ["TBE_CPP_EXAMPLE"]], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libtbe.so" in names
    assert not [name for name in names if "python" in name]


def test_the_manual_shows_only_code_that_is_compiled():
    files = [*(ROOT / "examples/cpp").iterdir(), "test/cpp/torch_test.cpp"]
    compiled = " ".join(word for file in files for word in (ROOT / file).read_text().split())
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)
    assert blocks
    for block in blocks:
        assert " ".join(block.split()) in compiled, block
