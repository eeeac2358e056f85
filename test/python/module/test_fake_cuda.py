"""The Python side of a CUDA module, on fake tensors, which have a device but no values.

The autograd engine refuses fake CUDA tensors, so these tests call the backward code themselves.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.harness import FUSED_OPTIMIZERS
from support.lockstep import ADAM_WITH_DECAY, TABLES
from torch_tbe import ComputeDevice, EmbeddingLocation, OptimType, TableBatchedEmbeddingBags

CUDA = torch.device("cuda", 0)
SPECS = [(*table, EmbeddingLocation.DEVICE, ComputeDevice.CUDA) for table in TABLES]


@pytest.fixture(autouse=True)
def _fake_tensors():
    with FakeTensorMode(shape_env=ShapeEnv()):
        yield


@pytest.fixture(autouse=True)
def _without_an_engine(monkeypatch):
    monkeypatch.setattr("torch_tbe._tables.backward_pass.trains", lambda anchor, node: True)
    monkeypatch.setattr(
        "torch_tbe._tables.updater.leave_for_the_end", lambda key, finish, item: finish([item])
    )


class Recorder(TorchDispatchMode):
    """Notes each op that runs, with the devices of its arguments by name."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        named = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
        devices = (
            {
                (name, leaf.device)
                for name, value in (named | (kwargs or {})).items()
                for leaf in tree_leaves(value)
                if torch.is_tensor(leaf)
            }
            if op.namespace != "prim"
            else None
        )
        if devices is not None:
            self.calls.append((op._schema.name, devices))
        return op(*args, **(kwargs or {}))


def ids(count, device=CUDA):
    return torch.empty(count, dtype=torch.int64, device=device)


def recorded_step(module, batch_sizes=None):
    """Returns the ops that a step runs, after checking where their arguments lie."""
    indices, offsets, flags = ids(9), ids(7), torch.ones(2, dtype=torch.bool, device=CUDA)
    weights = torch.empty(9, device=CUDA, requires_grad=True)
    with Recorder() as recorder:
        output = module(indices, offsets, weights, flags, batch_sizes)
        with torch.no_grad():
            gradients = output.grad_fn.apply(output.detach())
    assert output.shape == ((3, 10) if batch_sizes is None else (3 * 6 + 3 * 4,))
    assert {tensor.device for tensor in [output, *gradients] if tensor is not None} == {CUDA}
    for op, devices in recorder.calls:
        for name, device in devices:
            on_host = name in ("tables", "feature_tables", "grouping")
            assert device == (torch.device("cpu") if on_host else CUDA), f"{name} of {op}"
    return [op for op, _ in recorder.calls if op != "aten::detach"]


@pytest.mark.parametrize("batch_sizes", [None, [[1, 2], [3, 0]]], ids=["fixed", "variable"])
@pytest.mark.parametrize(
    "options", [{"optimizer": o} for o in FUSED_OPTIMIZERS] + [ADAM_WITH_DECAY]
)
def test_a_fused_step_neither_reads_from_the_device_nor_copies_to_it(options, batch_sizes):
    assert recorded_step(TableBatchedEmbeddingBags(SPECS, **options), batch_sizes) == [
        "_tbe::lookup_and_group",
        "tbe::per_sample_weights_gradient",
        "tbe::update",
    ]


def test_a_sparse_gradient_stays_on_the_device():
    ops = recorded_step(TableBatchedEmbeddingBags(SPECS, optimizer=OptimType.NONE))
    assert "tbe::sparse_gradient" in ops
    assert "aten::_local_scalar_dense" not in ops


def test_every_buffer_is_on_the_named_device():
    module = TableBatchedEmbeddingBags(TABLES, device="cuda:0", **ADAM_WITH_DECAY)
    assert module.embedding_specs == SPECS
    tensors = dict([*module.named_buffers(), *module.named_parameters()])
    assert {tensor.device for tensor in tensors.values()} == {CUDA}


def test_setting_the_learning_rate_and_step_only_fills():
    module = TableBatchedEmbeddingBags(SPECS)
    with Recorder() as recorder:
        module.set_learning_rate(0.5)
        module.set_optimizer_step(3)
        assert module.get_learning_rate() == 0.5
    assert [op for op, _ in recorder.calls] == ["aten::fill_"] * 2


def test_a_module_moved_to_cuda_steps_there():
    torch.nn.Parameter(torch.empty(0))  # torch cannot move the first fake parameter of a shape
    module = TableBatchedEmbeddingBags(TABLES, **ADAM_WITH_DECAY).to(CUDA)
    assert module.embedding_specs == SPECS
    assert recorded_step(module)[-1] == "tbe::update"


def test_host_tables_refuse_to_move_to_cuda():
    module = TableBatchedEmbeddingBags([(3, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)])
    with pytest.raises(ValueError, match="HOST, which is not supported with ComputeDevice"):
        module.to(CUDA)
    assert all(buffer.is_cpu for buffer in module.buffers())


def test_indices_on_the_host_are_refused():
    with pytest.raises(ValueError, match="indices must be on cuda:0, not cpu"):
        TableBatchedEmbeddingBags(SPECS)(ids(9, "cpu"), ids(7))


MIXED = [SPECS[0], (*TABLES[1], EmbeddingLocation.MANAGED, ComputeDevice.CUDA)]


@pytest.mark.parametrize("moved", [False, True], ids=["made there", "moved there"])
def test_managed_tables_are_cuda_tensors(moved):
    specs = [(*spec[:3], ComputeDevice.CPU) for spec in MIXED] if moved else MIXED
    torch.nn.Parameter(torch.empty(0))
    module = TableBatchedEmbeddingBags(specs, **ADAM_WITH_DECAY)
    module = module.to(CUDA) if moved else module
    views = [*module.split_embedding_weights(), *tree_leaves(module.split_optimizer_states())]
    assert {tensor.device for tensor in [*module.buffers(), *views]} == {CUDA}
    output = module(ids(9), ids(7))
    with Recorder() as recorder, torch.no_grad():
        output.grad_fn.apply(output.detach())
    assert output.device == CUDA
    assert recorder.calls[-1][0] == "tbe::update"


def test_managed_tables_on_cuda_refuse_a_sparse_gradient():
    with pytest.raises(ValueError, match=r"table 1 is at .*MANAGED, which on CUDA .* NONE"):
        TableBatchedEmbeddingBags(MIXED, optimizer=OptimType.NONE)
