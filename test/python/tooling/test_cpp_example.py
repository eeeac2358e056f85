"""The C++ example beside Python. tools/check_cpp_example.sh builds it and runs these."""

import os
import re
import subprocess

import pytest
import torch
from torch import nn

from support.paths import ROOT
from support.reference import STATES
from torch_tbe import OptimType, PoolingMode, TableBatchedEmbeddingBags

pytestmark = pytest.mark.cpp_example


def run_example(*arguments):
    command = [os.environ["TBE_CPP_EXAMPLE"], *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def train_in_python(optimizer, first_weights, batches):
    users, items, *_ = first_weights
    bags = TableBatchedEmbeddingBags(
        [tuple(users.shape), tuple(items.shape)],
        optimizer=optimizer,
        pooling_mode=PoolingMode.MEAN,
        device="cpu",
        **({} if optimizer == OptimType.NONE else {"learning_rate": 0.1}),
    )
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

    in_python = train_in_python(optimizer, first_weights, batches)

    for first, last, expected in zip(first_weights, last_weights, in_python, strict=True):
        assert not torch.equal(first, last)
        torch.testing.assert_close(last, expected, rtol=0, atol=0)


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
    files = ["examples/cpp/CMakeLists.txt", "examples/cpp/train.cpp", "test/cpp/torch_test.cpp"]
    compiled = " ".join(word for file in files for word in (ROOT / file).read_text().split())
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)
    assert blocks
    for block in blocks:
        assert " ".join(block.split()) in compiled, block
