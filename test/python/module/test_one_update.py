"""A backward pass makes one update, at its end, and only if it was asked to train the tables."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import harness
from support.batches import Batch, random_batch, uniform
from support.harness import DEVICE, POOLING_MODES, CheckedModule
from support.kinds import make_kind
from support.ranks import on_ranks
from support.recipes import (
    DIM,
    EVERY_KIND,
    Model,
    batch,
    first_weights,
    for_every_kind,
    make,
    make_unfused,
    rows_of,
    torch_adagrad,
    torch_twin,
)
from torch_tbe import BoundsCheckMode, OptimType, PoolingMode, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import ColumnWise, Replicated, RowWise, ShardedEmbeddingBags, Table


def two_lookups(model, weights, first=1):
    return model(*batch(first), weights) + 2 * model(*batch(first + 1))


def checkpointed(model, weights):
    return sum(checkpoint(model, *batch(step), weights, use_reentrant=False) for step in (1, 2))


def checkpointed_reentrantly(model, weights):
    return sum(checkpoint(model, *batch(step), weights, use_reentrant=True) for step in (1, 2))


def nested_checkpoints(model, weights):
    inner = checkpoint(checkpointed_reentrantly, model, weights, use_reentrant=True)
    return inner + model(*batch(3))


@for_every_kind
@pytest.mark.parametrize(
    "loss", [two_lookups, checkpointed, checkpointed_reentrantly, nested_checkpoints]
)
def test_every_gradient_comes_from_the_rows_that_forward_read(loss, kind, tmp_path):
    model, twin = Model(make(kind, tmp_path)), Model(torch_twin())
    optimizer = torch_adagrad(twin.bags)
    for _ in range(2):
        gradients = []
        for each in model, twin:
            each.zero_grad()
            weights = torch.tensor([1.0, 0.5, 2.0], requires_grad=True)
            loss(each, weights).backward()
            gradients.append([weights.grad, each.top.weight.grad])
        optimizer.step()
        assert_close(*gradients)
        assert_close(rows_of(model.bags), twin.bags.weight)


def two_lookups_on_each_rank(world, kind, plan, folder):
    model, twin = Model(make(kind, folder, plan=plan, group=world.group)), Model(torch_twin())
    two_lookups(model, None, 2 * world.rank).backward()
    (sum(two_lookups(twin, None, 2 * rank) for rank in range(world.size)) / world.size).backward()
    torch_adagrad(twin.bags).step()
    assert_close(rows_of(model.bags), twin.bags.weight)


@pytest.mark.parametrize(
    ("kind", "plan"),
    [
        *(("sharded", each) for each in (RowWise(), ColumnWise(), Replicated())),
        ("sharded on SSD", RowWise()),
    ],
    ids=str,
)
def test_lookups_on_several_ranks_make_one_update(kind, plan, tmp_path):
    on_ranks(2, two_lookups_on_each_rank, kind, plan, tmp_path)


@pytest.mark.kernels
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("bad_offsets", [False, True])
def test_lookups_of_any_layout_are_summed(pooling_mode, bad_offsets):
    """SGD is linear, so one update with the sum equals an update with each."""
    is_pooled = pooling_mode != PoolingMode.NONE
    checked = CheckedModule(
        [(12, 8), (7, 4 if is_pooled else 8)],
        feature_table_map=[0, 1, 0],
        pooling_mode=pooling_mode,
        bounds_check_mode=BoundsCheckMode.IGNORE if bad_offsets else BoundsCheckMode.RAISE,
    )
    sizes = [5, 0, 2, [[2, 1], [0, 3], [4, 1]] if is_pooled else 3]
    batches = [
        random_batch(checked.feature_rows, size, weighted=is_pooled and size == 2, padding=0.2)
        for size in sizes
    ]
    for each in batches[::2] if bad_offsets else []:
        each.offsets[[0, 2, -1]] += torch.tensor([1, -3, -2])
    outputs = [checked.module(**each.arguments(DEVICE)) for each in batches]
    gradients = [uniform(*output.shape) for output in outputs]
    torch.autograd.backward(outputs, [each.to(DEVICE) for each in gradients])

    for each, gradient in zip(batches, gradients, strict=True):
        checked.reference.backward(checked.reference.forward(**each.arguments()), gradient)
    checked.check_tables()
    assert checked.module.get_optimizer_step() == 1


@pytest.mark.parametrize("kind", ["in memory", "cached"])
def test_a_tied_layer_gets_the_gradient_of_the_rows_that_it_read(kind):
    bags, query = make(kind), torch.ones(DIM, requires_grad=True)
    scores = bags.split_embedding_weights()[0] @ query
    (scores.sum() + bags(*batch(1)).sum()).backward()
    assert_close(query.grad, first_weights().sum(0))


def by_autograd_grad(model, loss):
    torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def to_other_inputs(model, loss):
    loss.backward(inputs=[model.top.weight])


def after_freeze(model, loss):
    model.bags.freeze()
    loss.backward()


def after_requires_grad_is_off(model, loss):
    model.bags.requires_grad_(False)
    loss.backward()


@for_every_kind
@pytest.mark.parametrize(
    "backward", [by_autograd_grad, to_other_inputs, after_freeze, after_requires_grad_is_off]
)
def test_a_backward_that_does_not_train_the_tables_leaves_them(backward, kind, tmp_path):
    model = Model(make(kind, tmp_path))
    backward(model, model(*batch(1)))
    assert torch.equal(rows_of(model.bags), first_weights())


@for_every_kind
def test_the_gradient_of_sample_weights_alone_leaves_the_tables(kind, tmp_path):
    bags, weights = make(kind, tmp_path), torch.ones(3, requires_grad=True)
    (gradient,) = torch.autograd.grad(bags(*batch(1), weights).sum(), weights)
    assert_close(gradient, first_weights()[[1, 3, 8]].sum(1))
    assert torch.equal(rows_of(bags), first_weights())


@for_every_kind
def test_a_backward_to_the_tables_parameters_trains_them(kind, tmp_path):
    bags, twin = make(kind, tmp_path), torch_twin()
    for each in bags, twin:
        each(*batch(1)).sum().backward(inputs=list(each.parameters()))
    torch_adagrad(twin).step()
    assert_close(rows_of(bags), twin.weight)


@for_every_kind
def test_a_backward_that_fails_updates_nothing_then_or_later(kind, tmp_path):
    def fail(_):
        raise ZeroDivisionError

    bags, twin, weights = make(kind, tmp_path), torch_twin(), torch.ones(3, requires_grad=True)
    weights.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        bags(*batch(1), weights).sum().backward()
    for each in bags, twin:
        each(*batch(2)).sum().backward()
    torch_adagrad(twin).step()
    assert_close(rows_of(bags), twin.weight)


@pytest.mark.parametrize("optimizer", [OptimType.EXACT_SGD, OptimType.NONE])
def test_freezing_one_table_before_backward_holds_for_it_alone(optimizer):
    module = harness.make_module([(2, 1), (2, 1)], torch.zeros, optimizer=optimizer)
    output = module(**Batch(*pack_bags([[0], [0]])).arguments(DEVICE))
    module.freeze([0])
    output.sum().backward()
    if optimizer == OptimType.NONE:
        torch.optim.SGD(module.parameters(), 0.1).step()
    assert [bool(table.any()) for table in module.split_embedding_weights()] == [False, True]


@pytest.mark.parametrize("kind", [each for each in EVERY_KIND if each != "compiled"])
@pytest.mark.parametrize("frozen_step", [1, 2])
def test_a_lookup_made_while_its_table_was_frozen_trains_nothing(kind, frozen_step, tmp_path):
    options = {"optimizer": OptimType.EXACT_SGD, "learning_rate": 1.0}
    if kind.startswith("sharded"):
        store = {"ssd_storage_directory": tmp_path} if "SSD" in kind else {}
        bags = ShardedEmbeddingBags([Table(name, 3, 1) for name in "ab"], options | store)
    else:
        bags = make_kind(kind, [(3, 1)] * 2, tmp_path, table_names=["a", "b"], **options)
    every_row = pack_bags([torch.arange(3)] * 2)
    before, losses = bags(*every_row).detach(), []
    for step in 1, 2:
        bags.freeze(["a"] * (step == frozen_step))
        losses.append(bags(*pack_bags([[step], [step]])).sum())
        bags.unfreeze()
    sum(losses).backward()
    assert_close(
        before - bags(*every_row),
        torch.tensor([[0.0, 0], [frozen_step != 1, 1], [frozen_step != 2, 1]]),
    )


@for_every_kind
def test_a_backward_in_eval_mode_raises_unless_the_tables_are_frozen(kind, tmp_path):
    model = Model(make(kind, tmp_path)).eval()
    with pytest.raises(RuntimeError, match=r"call train\(\).* or freeze\(\)"):
        model(*batch(1)).backward()
    model.zero_grad()
    model.bags.freeze()
    model(*batch(1)).backward()
    assert model.top.weight.grad.any()
    assert torch.equal(rows_of(model.bags), first_weights())


@pytest.mark.parametrize("kind", ["in memory", "sharded"])
def test_unfused_tables_get_their_gradient_in_eval_mode(kind):
    bags = make_unfused(kind).eval()
    bags(*batch(1)).sum().backward()
    assert sum(each.grad.sum() for each in bags.parameters() if each.grad is not None) == 3 * DIM


def test_two_threads_lose_no_update():
    bags, steps = TableBatchedEmbeddingBags([(64, 4096)], learning_rate=1.0), 300
    every_row, gradient = pack_bags([[list(range(64))]]), -torch.ones(1, 4096)

    def add_ones(_):
        for _ in range(steps):
            bags(*every_row).backward(gradient)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(add_ones, range(2)))
    assert bags.split_embedding_weights()[0].unique().tolist() == [2 * steps]
    assert bags.get_optimizer_step() == 2 * steps
