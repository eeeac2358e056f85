"""The module inside a model, under the tools that PyTorch applies to every module."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from support.batches import batch_of, random_batch
from support.harness import (
    DEVICE,
    CheckedModule,
    assert_same_bits,
    make_module,
    run_step,
    snapshot,
    with_hyper_parameters,
)
from support.lockstep import ADAM_WITH_DECAY, ROWS, TABLES, assert_same_training_state, train, twins
from torch_tbe import OptimType, SparseType, TableBatchedEmbeddingBags
from torch_tbe.distributed import ShardedEmbeddingBags, Table

ROUNDING_ADAM = {"weights_precision": SparseType.FP16, **ADAM_WITH_DECAY}
UNFUSED = {"optimizer": OptimType.NONE, "weights_precision": SparseType.FP16}


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        torch.manual_seed(2)
        self.head = nn.Linear(tables.total_D, 1, device=DEVICE)

    def forward(self, indices, offsets, weights=None):
        return self.head(self.tables(indices, offsets, weights)).square().sum()


def inputs(step):
    torch.manual_seed(step)
    batch = random_batch(ROWS, weighted=True)
    weights = batch.per_sample_weights.to(DEVICE).requires_grad_()
    return batch.indices.to(DEVICE), batch.offsets.to(DEVICE), weights


def assert_coalesced_fp32_gradient_after_two_steps(module):
    gradient = train(module, range(2)).weights_dev.grad
    assert (gradient.dtype, gradient.is_coalesced()) == (torch.float32, True)


def test_autocast_changes_nothing_in_a_lookup():
    checked = CheckedModule(TABLES, **ADAM_WITH_DECAY)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        checked.train(weighted=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_makes_one_update(use_reentrant):
    checkpointed, plain = map(Model, twins(**ADAM_WITH_DECAY))
    for step in range(3):
        ours, theirs = inputs(step), inputs(step)
        checkpoint(checkpointed, *ours, use_reentrant=use_reentrant).backward()
        plain(*theirs).backward()
        assert_same_bits([ours[2].grad], [theirs[2].grad])
    assert checkpointed.tables.get_optimizer_step() == 3
    assert_same_training_state(checkpointed.tables, plain.tables)


def test_hooks_on_saved_tensors_never_see_a_table():
    module, sizes = make_module([(1000, 4)]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(len(t)) or t, lambda t: t):
        run_step(module, batch_of([[1, 2, 3]]))
    assert (sizes, module.get_optimizer_step()) == ([3, 2], 1)


def test_indices_changed_before_backward_are_noticed():
    module, arguments = make_module(TABLES), inputs(0)
    output = module(*arguments)
    arguments[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    assert module.get_optimizer_step() == 0


@pytest.mark.parametrize("options", [ADAM_WITH_DECAY, UNFUSED], ids=["fused", "unfused"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_lookup_without_gradients_gives_the_same_output(context, options):
    module = train(make_module(TABLES, **options), range(3))
    with context():
        output = module(*inputs(0))
    assert not output.requires_grad
    assert_same_bits([output], [module(*inputs(0))])


def test_a_module_made_in_inference_mode_can_be_read():
    with torch.inference_mode():
        output = twins(count=1)[0](*inputs(0))
    assert_same_bits([output], [twins(count=1)[0](*inputs(0))])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_casting_a_parent_changes_only_the_output(dtype):
    (module,), (expected,) = (
        twins(count=1, output_dtype=output, **ADAM_WITH_DECAY) for output in (torch.float16, dtype)
    )
    expected.load_state_dict(train(module, range(3)).state_dict())
    model = Model(module)
    model.half() if dtype == torch.float16 else model.to(dtype)
    assert model(*inputs(0)).dtype == dtype
    assert_same_training_state(train(module, range(3, 6)), train(expected, range(3, 6)))


def test_a_cast_to_double_warns_and_changes_nothing():
    module, expected = twins(**ADAM_WITH_DECAY)
    with pytest.warns(UserWarning, match="cannot be torch.float64"):
        Model(module).double()
    assert_same_training_state(train(module, range(2)), train(expected, range(2)))


def test_moving_to_the_host_and_back_keeps_training_the_same():
    module, expected = twins(**ROUNDING_ADAM)
    train(module, range(3)).to("cpu").share_memory().to(DEVICE)
    assert_same_training_state(train(module, range(3, 6)), train(expected, range(6)))


def test_a_move_that_copies_keeps_training_the_same():
    module, expected = twins(**ROUNDING_ADAM)
    address = train(module, range(3)).weights_dev.data_ptr()
    module._apply(torch.clone)  # what `to` does between two devices
    assert module.weights_dev.data_ptr() != address
    assert_same_training_state(train(module, range(3, 6)), train(expected, range(6)))


def test_a_move_keeps_the_parameter_and_its_sparse_gradient():
    module, expected = (train(each, [0]) for each in twins(**UNFUSED))
    weights = module.weights_dev
    assert module._apply(torch.clone).weights_dev is weights
    assert_same_bits(*([train(m, [1]).weights_dev.grad.to_dense()] for m in (module, expected)))


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location=DEVICE, weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_trains_as_the_original_and_apart_from_it(way):
    module = train(make_module(TABLES, **ROUNDING_ADAM), range(3))
    module.freeze([1])
    before = snapshot(module)
    duplicate = train(COPIES[way](module), range(3, 6))
    assert_same_bits(snapshot(module), before)
    assert_same_training_state(duplicate, train(module, range(3, 6)))


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_makes_its_own_sparse_gradient(way):
    module = make_module(TABLES, **UNFUSED)
    assert_coalesced_fp32_gradient_after_two_steps(COPIES[way](module))
    assert module.weights_dev.grad is None


def on_meta(tables=TABLES, **options):
    with torch.device("meta"):
        return TableBatchedEmbeddingBags(tables, **with_hyper_parameters(options))


def test_a_module_on_meta_takes_no_memory_and_gives_shapes():
    module = on_meta([(2**33 - 1, 128)], optimizer=OptimType.ADAM)
    assert "4.0 TiB of weights, 8.0 TiB of states" in repr(module)
    indices, offsets = (torch.empty(size, dtype=torch.int64, device="meta") for size in (9, 4))
    assert module(indices, offsets).shape == (3, 128)


def test_to_empty_gives_a_module_as_new():
    options = {"optimizer": OptimType.EXACT_ADAGRAD, "initial_accumulator_value": 0.5}
    options["weights_precision"] = SparseType.FP16
    torch.manual_seed(1)
    module = nn.Sequential(on_meta(**options)).to_empty(device=DEVICE)[0]
    (expected,) = twins(count=1, fill=torch.zeros, **options)
    assert_same_training_state(train(module, range(3)), train(expected, range(3)))


def test_to_empty_gives_a_parameter_that_takes_sparse_gradients():
    assert_coalesced_fp32_gradient_after_two_steps(on_meta(**UNFUSED).to_empty(device=DEVICE))


def test_a_state_dict_is_assigned_to_a_module_on_meta():
    source, module = train(make_module(TABLES, **ROUNDING_ADAM), range(3)), on_meta(**ROUNDING_ADAM)
    with pytest.raises(RuntimeError, match="assign=True"):
        module.load_state_dict(source.state_dict())
    module.load_state_dict(source.state_dict(), assign=True)
    assert_same_training_state(train(module, range(3, 6)), train(source, range(3, 6)))


def test_a_dense_optimizer_over_all_parameters_leaves_the_tables_alone():
    model = Model(make_module(TABLES))
    optimizer = torch.optim.AdamW(model.parameters())
    model(*inputs(0)).backward()
    before, bias = snapshot(model.tables), model.head.bias.item()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert model.head.bias.item() != bias
    assert_same_bits(snapshot(model.tables), before)


@pytest.fixture
def _one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize(
    "option", [None, "find_unused_parameters", "gradient_as_bucket_view", "static_graph"]
)
def test_distributed_data_parallel_around_a_parent(option):
    model, plain = map(Model, twins(**ADAM_WITH_DECAY))
    parallel = DistributedDataParallel(model, **({option: True} if option else {}))
    for step in range(3):
        for each in (parallel, plain):
            each.zero_grad()
            each(*inputs(step)).backward()
        assert_same_bits([model.head.weight.grad], [plain.head.weight.grad])
    assert_same_training_state(model.tables, plain.tables)


def python_events(function):
    """How many lines and calls the interpreter runs for `function`."""
    events = []

    def trace(frame, event, argument):
        events.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return len(events)


@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
@pytest.mark.parametrize("optimizer", [OptimType.ADAM, OptimType.NONE])
def test_a_step_runs_no_more_python_for_more_tables(optimizer, variable):
    def cost(count):
        module = make_module([(4, 2)] * count, optimizer=optimizer)
        batch = random_batch([4] * count, [[2, 1]] * count if variable else 3)
        run_step(module, batch)
        module.zero_grad()
        return python_events(lambda: run_step(module, batch))

    assert cost(1000) == cost(2)


class WithHead(TableBatchedEmbeddingBags):
    def __init__(self):
        super().__init__([(5, 4)])
        self.gain = nn.Parameter(torch.rand(1))
        self.head = nn.Linear(4, 1)


def test_what_a_subclass_adds_is_loaded_and_cast_as_usual():
    saved, loaded = WithHead(), WithHead()
    loaded.load_state_dict(saved.state_dict())
    assert_same_bits([loaded.gain, loaded.head.weight], [saved.gain, saved.head.weight])
    loaded.half()
    assert loaded.gain.dtype == loaded.head.weight.dtype == torch.float16
    assert loaded.weights_dev.dtype == torch.float32


class WithExtras(TableBatchedEmbeddingBags):
    def __init__(self, value):
        super().__init__([(2, 2)])
        self.register_buffer("std_dev", torch.tensor(value))
        self.register_buffer("note", torch.tensor(value), persistent=False)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_subclass_may_have_extra_state_and_a_buffer_named_like_a_state():
    loaded = WithExtras(1)
    loaded.load_state_dict(WithExtras(2).state_dict())
    assert (loaded.std_dev.item(), loaded.note.item()) == (2, 2)


def test_to_empty_keeps_the_learning_rate_step_and_seed():
    module = TableBatchedEmbeddingBags([(5, 4)], learning_rate=0.5)
    module.set_optimizer_step(7)
    seed = module.seed.item()
    module.to_empty(device="cpu")
    assert (module.learning_rate_tensor.item(), module.get_optimizer_step()) == (0.5, 7)
    assert (module.seed.item(), module.bounds_check_warning.item()) == (seed, 0)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("optimizer", [OptimType.EXACT_SGD, OptimType.NONE])
def test_a_second_derivative_through_sample_weights_is_refused(optimizer, sharded):
    if sharded:
        module = ShardedEmbeddingBags([Table("t", 5, 4)], {"optimizer": optimizer})
    else:
        module = TableBatchedEmbeddingBags([(5, 4)], optimizer=optimizer)
    weights = torch.ones(1, requires_grad=True)
    loss = module(torch.tensor([1]), torch.tensor([0, 1]), weights).square().sum()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, weights, create_graph=True)
