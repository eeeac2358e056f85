"""Saving and loading. docs/formats.md describes what is stored."""

import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from support.harness import FUSED_OPTIMIZERS, assert_same_bits, make_module, snapshot
from support.lockstep import (
    ADAM_WITH_DECAY,
    GLOBAL_DECAY,
    TABLES,
    assert_same_training_state,
    run_python,
    train,
    twins,
)
from torch_tbe import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SparseType,
    TableBatchedEmbeddingBags,
    WeightDecayMode,
)

AT = EmbeddingLocation


def rounding_module(optimizer, seed):
    torch.manual_seed(seed)
    takes_global_decay = "LAMB" not in optimizer.name and optimizer.name not in ("LARS_SGD", "FTRL")
    decay = GLOBAL_DECAY if takes_global_decay else {"weight_decay": 0.5}
    if optimizer == OptimType.FTRL:
        decay = decay | {"weight_decay_mode": WeightDecayMode.L2}
    return make_module(TABLES, optimizer=optimizer, weights_precision=SparseType.FP16, **decay)


def first_five_steps(optimizer):
    module = rounding_module(optimizer, seed=1)
    module.set_learning_rate(0.07)
    return train(module, range(5))


def resume(path):
    """Runs in the new process."""
    results = {}
    for name, saved in torch.load(path, weights_only=True).items():
        module = rounding_module(OptimType[name], seed=2)
        module.load_state_dict(saved)
        results[name] = snapshot(train(module, range(5, 10)))
    torch.save(results, path)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    path = tmp_path_factory.mktemp("resume") / "modules.pt"
    torch.save({o.name: first_five_steps(o).state_dict() for o in FUSED_OPTIMIZERS}, path)
    result = run_python(__file__, path)
    assert result.returncode == 0, result.stderr
    return torch.load(path, weights_only=True)


@pytest.mark.kernels
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_five_steps_and_five_in_a_new_process_equal_ten(optimizer, resumed):
    uninterrupted = train(first_five_steps(optimizer), range(5, 10))
    assert_same_bits(resumed[optimizer.name], snapshot(uninterrupted))


def placed(locations, **options):
    specs = [(*table, at, ComputeDevice.CPU) for table, at in zip(TABLES, locations, strict=True)]
    return TableBatchedEmbeddingBags(specs, **options)


@pytest.mark.parametrize("options", [ADAM_WITH_DECAY, {"optimizer": OptimType.NONE}])
@pytest.mark.parametrize("target", [(AT.DEVICE, AT.DEVICE), (AT.MANAGED, AT.HOST)], ids=str)
@pytest.mark.host
def test_a_state_dict_loads_into_any_placement(target, options):
    source, module = placed((AT.HOST, AT.DEVICE), **options), placed(target, **options)
    source.init_embedding_weights_uniform(-1, 1)
    module.load_state_dict(train(source, range(3)).state_dict())
    assert_same_training_state(train(module, range(3, 6)), train(source, range(3, 6)))


def test_weights_are_converted_to_the_modules_precision():
    source, module = make_module(TABLES), make_module(TABLES, weights_precision=SparseType.BF16)
    module.load_state_dict(source.state_dict())
    assert_same_bits(snapshot(module), [weights.bfloat16() for weights in snapshot(source)])


def two_modules():
    return nn.ModuleDict({name: make_module(TABLES, **ADAM_WITH_DECAY) for name in ("a", "ab")})


def test_modules_nested_in_a_parent_load_in_place():
    source, parent = two_modules(), two_modules()
    train(source["a"], range(2)).set_learning_rate(0.3)
    address = parent["a"].weights_dev.data_ptr()
    parent.load_state_dict(source.state_dict())
    assert (parent["a"].weights_dev.data_ptr(), parent["a"].get_learning_rate()) == (address, 0.3)
    for name in parent:
        assert_same_training_state(parent[name], source[name])


def test_a_lenient_load_reports_missing_and_unexpected_keys():
    parent = two_modules()
    saved = two_modules()["a"].state_dict(prefix="a.") | {"a.extra": torch.zeros(1)}
    report = parent.load_state_dict(saved, strict=False)
    assert report.missing_keys == list(parent["ab"].state_dict(prefix="ab."))
    assert report.unexpected_keys == ["a.extra"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint(tmp_path):
    source, parent = two_modules(), two_modules()
    train(source["a"], range(2))
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    loaded = parent.state_dict()
    dcp.load(loaded, checkpoint_id=tmp_path)
    parent.load_state_dict(loaded)
    assert_same_training_state(train(parent["a"], [2]), train(source["a"], [2]))


def saved_by(tables=TABLES, **options):
    return train(
        make_module(tables, **ADAM_WITH_DECAY | options), [0], [1] * len(tables)
    ).state_dict()


def edited(**changes):
    return {key: value for key, value in (saved_by() | changes).items() if value is not None}


MISFITS = {
    r"table 1 \('item'\) has shape \[4, 7\] .* \[7, 4\]": lambda: saved_by([(12, 6), (4, 7)]),
    "has 1 tables, the module 2": lambda: saved_by(TABLES[:1]),
    "of optimizer adam": lambda: saved_by(optimizer=OptimType.ADAM),
    "no 'prev_iter_dev'": lambda: saved_by(weight_decay_mode=0),
    "format version 3": lambda: edited(_format_version=torch.tensor([3])),
    "no '_format_version'": lambda: edited(_format_version=None),
    r"'momentum2_dev' has 18 .* \('item'\) \[7\]": lambda: edited(momentum2_dev=torch.ones(18)),
    "'momentum2_dev' is torch.int64": lambda: edited(momentum2_dev=torch.arange(19)),
    "the state 'momentum3'": lambda: edited(momentum3_dev=torch.ones(19)),
    "unknown location 9": lambda: edited(_table_specs=torch.tensor([[12, 6, 0], [7, 4, 9]])),
    "iter is -1": lambda: edited(iter=torch.tensor([-1])),
    "learning_rate_tensor is nan": lambda: edited(learning_rate_tensor=torch.tensor([torch.nan])),
    "'seed' is not a dense tensor": lambda: edited(seed=5),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("message", MISFITS)
def test_a_dict_that_does_not_fit_loads_nothing(message, strict):
    module, untouched = twins(table_names=["user", "item"], **ADAM_WITH_DECAY)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(MISFITS[message](), strict=strict)
    assert_same_bits(module.state_dict().values(), untouched.state_dict().values())


# Checkpoints in this form exist. Never edit it: a new format gets a new version and literal.
VERSION_1 = {
    "placeholder_autograd_tensor": torch.empty(0),
    "weights_dev": torch.tensor([1.0, 2.0, 3.0, 4.0]),
    "weights_host": torch.tensor([5.0, 6.0, 7.0]),
    "weights_uvm": torch.empty(0),
    "momentum1_dev": torch.tensor([0.25, 0.5]),
    "momentum1_host": torch.tensor([0.75]),
    "momentum1_uvm": torch.empty(0),
    "prev_iter_dev": torch.tensor([0, 9]),
    "prev_iter_host": torch.tensor([4]),
    "prev_iter_uvm": torch.empty(0, dtype=torch.int64),
    "learning_rate_tensor": torch.tensor([0.3], dtype=torch.float64),
    "iter": torch.tensor([9]),
    "seed": torch.tensor([1234]),
    "_format_version": torch.tensor([1]),
    "_table_specs": torch.tensor([[1, 3, 3], [2, 2, 0]]),
    "_optimizer_name": torch.tensor(list(b"exact_row_wise_adagrad".ljust(64)), dtype=torch.uint8),
}


# The tables are named "a" and "b", and the run started at a rate of 0.01.
VERSION_2 = VERSION_1 | {
    "_format_version": torch.tensor([2]),
    "_table_specs": torch.tensor([[1, 3, 6813353639185999107], [2, 2, 3214585020715998976]]),
    "_optimizer_name": torch.tensor(
        list(b"exact_row_wise_adagrad 0.01".ljust(64)), dtype=torch.uint8
    ),
}


@pytest.mark.parametrize("saved", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_every_version_is_read_and_the_last_is_written(saved):
    specs = [(1, 3, AT.HOST, ComputeDevice.CPU), (2, 2, AT.DEVICE, ComputeDevice.CPU)]
    optimizer = OptimType.EXACT_ROWWISE_ADAGRAD
    module = TableBatchedEmbeddingBags(
        specs, optimizer=optimizer, table_names=["a", "b"], **GLOBAL_DECAY
    )
    module.load_state_dict(saved)
    values = [tensor.tolist() for tensor in snapshot(module)]
    assert values == [[[5, 6, 7]], [[1, 2], [3, 4]], [0.75], [4], [0.25, 0.5], [0, 9]]
    assert (module.get_optimizer_step(), module.get_learning_rate()) == (9, 0.3)
    assert list(module.state_dict()) == list(VERSION_2)
    assert_same_bits(module.state_dict().values(), VERSION_2.values())


if __name__ == "__main__":
    resume(sys.argv[1])
