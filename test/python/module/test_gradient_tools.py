"""Loss scaling, clipping, zero_grad, and torch's optimizers over all of a model's parameters."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.ranks import World, on_ranks
from support.recipes import (
    Model,
    batch,
    first_weights,
    for_every_kind,
    make,
    make_unfused,
    rows_of,
    torch_twin,
    train,
)
from torch_tbe import OptimType
from torch_tbe.distributed import ColumnWise, Replicated, RowWise, ShardedSparseOptimizer, TableWise
from torch_tbe.optim import CombinedOptimizer, SparseOptimizer, WarmupOptimizer, dense_parameters

unfused_kinds = pytest.mark.parametrize("kind", ["in memory", "sharded"])


@for_every_kind
def test_float16_autocast_is_refused_before_an_update_with_a_scaled_gradient(kind, tmp_path):
    model = Model(make(kind, tmp_path))
    with torch.autocast("cpu", torch.float16):
        loss = model(*batch(1))
    with pytest.raises(RuntimeError, match=r"GradScaler .*bfloat16"):
        torch.amp.GradScaler("cpu").scale(loss).backward()
    assert torch.equal(rows_of(model.bags), first_weights())


@for_every_kind
@pytest.mark.parametrize(
    "wrap", [lambda fused: fused, lambda fused: WarmupOptimizer(CombinedOptimizer([fused]), [])]
)
def test_a_scaler_refuses_a_fused_optimizer(kind, wrap, tmp_path):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with pytest.raises(RuntimeError, match="GradScaler cannot take a fused optimizer"):
        scaler.step(wrap(make(kind, tmp_path).fused_optimizer))


def sgd_of(bags):
    kind = ShardedSparseOptimizer if hasattr(bags, "reshard") else SparseOptimizer
    return kind(bags, OptimType.EXACT_SGD, 0.1)


def halve(parameters):
    for each in parameters:
        each.grad = None if each.grad is None else each.grad / 2


def halve_the_data(parameters):
    for each in parameters:
        if each.grad is not None:
            each.grad.data = each.grad.data / 2


def drop_in_place(parameters):
    torch.optim.SGD(parameters, 1).zero_grad(set_to_none=False)


CHANGES = {
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=0.5),
    "norm, foreach": partial(nn.utils.clip_grad_norm_, max_norm=0.5, foreach=True),
    "infinity norm": partial(nn.utils.clip_grad_norm_, max_norm=0.5, norm_type=math.inf),
    "value": partial(nn.utils.clip_grad_value_, clip_value=0.5),
    "value, foreach": partial(nn.utils.clip_grad_value_, clip_value=0.5, foreach=True),
    "assignment": halve,
    "assignment to data": halve_the_data,
    "zeroing": drop_in_place,
}


def changed_gradients(world, kind, plan, change):
    """The twin trains on all ranks' batches."""
    bags, twin = make_unfused(kind, plan=plan, group=world.group), torch_twin()
    runs = [
        (bags, sgd_of(bags), [world.rank]),
        (twin, torch.optim.SGD(twin.parameters(), 0.1), range(world.size)),
    ]
    for step in range(2):
        results = []
        for tables, optimizer, ranks in runs:
            for part in range(2):
                losses = [tables(*batch(4 * step + 2 * part + r)).square().sum() for r in ranks]
                (sum(losses) / len(losses)).backward()
            results.append(CHANGES[change](list(tables.parameters())))
            optimizer.step()
            tables.zero_grad()
        assert_close(*results)
    assert_close(rows_of(bags), twin.weight)


@unfused_kinds
@pytest.mark.parametrize("change", CHANGES)
def test_what_is_done_to_the_parameters_gradients_reaches_the_tables(kind, change):
    changed_gradients(World(0, 1, None), kind, None, change)


@pytest.mark.parametrize("plan", [RowWise(), ColumnWise(), TableWise(1), Replicated()], ids=str)
@pytest.mark.parametrize("change", ["norm", "infinity norm", "value"])
def test_every_rank_clips_by_the_norm_of_the_whole_gradient(plan, change):
    on_ranks(2, changed_gradients, "sharded", plan, change)


def scaled_steps(world, kind):
    """In the second step, a row that only rank 0 holds gets an infinite gradient."""
    model = Model(make_unfused(kind, plan=TableWise(0), group=world.group))
    twin = Model(torch_twin())
    for each, optimizer in (
        (model, sgd_of(model.bags)),
        (twin, torch.optim.SGD(twin.bags.parameters(), 0.1)),
    ):
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for factor in 1, math.inf, 1:
            with torch.autocast("cpu", torch.float16):
                loss = each(*batch(1)) * factor
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            each.zero_grad()
        assert scaler.get_scale() == 32
    assert_close(rows_of(model.bags), twin.bags.weight)


@unfused_kinds
def test_a_scaler_unscales_unfused_tables_and_skips_a_step_on_all_ranks(kind):
    on_ranks(2, scaled_steps, kind)


@unfused_kinds
def test_a_whole_unfused_step_can_be_given_to_the_compiler(kind):
    bags, twin = make_unfused(kind), torch_twin()
    torch.compiler.reset()
    torch.compile(train, backend="eager")(bags, range(2), sgd_of(bags))
    assert_close(
        rows_of(bags), train(twin, range(2), torch.optim.SGD(twin.parameters(), 0.1)).weight
    )


def test_a_parents_zero_grad_shows_in_the_shard_and_allows_a_reshard():
    model = train(Model(make_unfused("sharded")), [1])
    assert model.bags.local_shard("item").weights.grad.indices().tolist() == [[1, 3, 8]]
    copy.deepcopy(model).half().load_state_dict(model.state_dict())
    model.zero_grad()
    assert model.bags.local_shard("item").weights.grad is None
    model.bags.reshard({"item": Replicated()})


@unfused_kinds
def test_a_dense_optimizer_that_was_given_unfused_tables_says_what_to_do(kind):
    model = Model(make_unfused(kind))
    with pytest.raises(RuntimeError, match=r"AdamW .*dense_parameters\(model\).*SparseOptimizer"):
        train(model, [1], torch.optim.AdamW(model.parameters()))
    assert torch.equal(rows_of(model.bags), first_weights())
    assert not model.top.bias.any()
    train(model, [1], torch.optim.AdamW(dense_parameters(model)), sgd_of(model.bags))
    assert model.top.bias.any()


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "Adagrad", "Adafactor", "Adamax", "ASGD", "RAdam", "RMSprop", "Rprop"]
)
def test_torchs_optimizers_take_a_fused_modules_empty_parameter(name):
    model, twin = (
        Model(make("in memory", learning_rate=0)),
        Model(torch_twin().requires_grad_(False)),
    )
    for each in model, twin:
        train(each, range(2), getattr(torch.optim, name)(each.parameters(), 0.1))
        nn.utils.clip_grad_norm_(train(each, [2]).parameters(), 1, math.inf)
    assert_close(model.top.weight, twin.top.weight)
