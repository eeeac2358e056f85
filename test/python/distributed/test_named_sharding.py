"""Dicts of features and step mode on two ranks, against plain torch on both ranks' batches."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_tbe
from support.ranks import counting_bytes, on_ranks
from support.twins import (
    ADAGRAD,
    STORAGES,
    ShopTwin,
    assert_same_run,
    first_rows,
    rows_of,
    shop_batch,
    shop_loss,
    shop_tables,
    train_with_scaler,
    with_first_rows,
)
from torch_tbe import EmbeddingLocation, EmbeddingTables, Table, pack_bags
from torch_tbe.distributed import (
    ColumnWise,
    Replicated,
    RowWise,
    ShardedEmbeddingBags,
    TableWise,
    save_checkpoint,
)

PLANS = {
    "whole tables": ("in memory", {"user": TableWise(0), "item": TableWise(0)}),
    "rows and columns": ("in memory", {"user": ColumnWise(), "item": RowWise()}),
    "a replica": ("in memory", {"user": RowWise(), "item": Replicated()}),
    "stored": ("stored", {"user": TableWise(1), "item": RowWise()}),
}


def sharded_shop(world, plan, **options):
    storage, placements = PLANS[plan]
    tables, group = shop_tables(**STORAGES[storage]), world.group
    return with_first_rows(
        ShardedEmbeddingBags(tables, ADAGRAD, placements, process_group=group, **options)
    )


def rank_loss(model, rank, seed, overflows):
    """The ranks differ in batch size and features, and only one of rank 1's rows overflows."""
    keys = ["user", "liked", "seen", "tags"] if rank else ["seen", "bought", "tags", "user"]
    outputs = model(shop_batch(10 * seed + rank, 3 + rank, keys))
    return shop_loss(outputs) + outputs["user"][0, 0] * (torch.inf if overflows and rank else 0)


def _with_a_scaler(world, plan):
    if plan in PLANS:
        model = tables = sharded_shop(world, plan, update_on="step")
    else:
        tables = EmbeddingTables(shop_tables(**STORAGES[plan]), **ADAGRAD)
        if world.rank == 0:
            with_first_rows(tables)
        model = DistributedDataParallel(tables, process_group=world.group)
    twin = ShopTwin()
    ours = train_with_scaler(
        model, torch_tbe.optimizer(model), lambda *batch: rank_loss(model, world.rank, *batch)
    )
    theirs = train_with_scaler(
        twin,
        torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=0.01),
        lambda *batch: (rank_loss(twin, 0, *batch) + rank_loss(twin, 1, *batch)) / 2,
    )
    assert_same_run(ours, theirs)
    assert_close(rows_of(tables), [twin.user.detach(), twin.item.detach()])
    return str(ours)


@pytest.mark.parametrize("plan", [*PLANS, "in memory", "cached"])
def test_a_scaler_accumulation_clipping_and_an_overflow_on_one_rank(plan):
    """The last two are not sharded, but under DDP."""
    first, second = on_ranks(2, _with_a_scaler, plan)
    assert first == second


def _plain_steps(world, plan, update_on):
    tables, twin = sharded_shop(world, plan, update_on=update_on), ShopTwin()
    adagrad = torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=0.01)
    for seed in range(3):
        rank_loss(tables, world.rank, seed, False).backward()
        (sum(rank_loss(twin, rank, seed, False) for rank in range(2)) / 2).backward()
        for optimizer in tables.fused_optimizer, adagrad:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(rows_of(tables), [twin.user.detach(), twin.item.detach()])
    assert tables.state_dict()["embedding_bags.item.step"].item() == 3


@pytest.mark.parametrize("update_on", ["backward", "step"])
@pytest.mark.parametrize("plan", PLANS)
def test_steps_in_which_nothing_reads_the_gradient(plan, update_on):
    on_ranks(2, _plain_steps, plan, update_on)


def _same_outputs(world):
    sharded = sharded_shop(world, "rows and columns")
    local = with_first_rows(EmbeddingTables(shop_tables()))
    bags = [[5, 3, 7], [], [8] * world.rank]
    gradients = []
    for tables in sharded, local:
        weights = torch.linspace(1, 2, 3 + world.rank).requires_grad_()
        outputs = tables({"seen": bags, "liked": bags}, {"seen": weights, "liked": weights})
        (outputs["seen"].values().sum() + outputs["liked"].square().sum()).backward()
        gradients.append([outputs["seen"].unbind(), outputs["liked"], weights.grad])
    assert_close(*gradients)

    sharded, batch = sharded_shop(world, "a replica"), shop_batch(world.rank, 2, ["user", "tags"])
    expected = local(batch, concatenate=True)
    with counting_bytes(world) as messages:
        sharded.prefetch(batch)
        assert_close(sharded(batch, concatenate=True, async_op=True).wait(), expected)
    assert len(messages) == 4  # the ids travel once
    assert sharded({}) == {}


def test_ragged_weighted_and_concatenated_outputs_are_those_of_one_process():
    on_ranks(2, _same_outputs)


def _bad_input(world):
    tables = sharded_shop(world, "whole tables", update_on="step")
    for bad, message in ({"user": [-1]}, " -1 at"), ({"usr": [1]}, "feature 'usr'"):
        with pytest.raises(ValueError, match=message):
            tables(bad if world.rank else {"user": [1]})
    with pytest.raises(ValueError, match="padding_idx, so the batch must be a dict"):
        tables(*pack_bags([[1]] * 6))
    tables.lookup("user", [1]).sum().backward()
    with pytest.raises(ValueError, match="the tables have a gradient"):
        tables.reshard({"user": RowWise()})
    assert_close(rows_of(tables)[0], first_rows("user"))


def test_bad_input_on_one_rank_raises_on_both():
    on_ranks(2, _bad_input)


def _skipping(world):
    tables = sharded_shop(world, "whole tables", skip_non_finite=True)
    (tables.lookup("user", [world.rank]) * (torch.nan if world.rank else 1)).sum().backward()
    changed = (rows_of(tables)[0] != first_rows("user")).any(1)
    return changed.nonzero().tolist(), tables.non_finite_rows.item()


def test_the_rank_that_holds_a_row_skips_and_counts_it():
    assert on_ranks(2, _skipping) == [([[0]], 1), ([[0]], 0)]


def _first_rows(world):
    torch.manual_seed(5)
    table = Table("t", 50, 4, padding_idx=30, initializer=nn.init.normal_)
    tables = ShardedEmbeddingBags([table], plan={"t": RowWise()}, process_group=world.group)
    torch.manual_seed(5)
    shard, whole = tables.local_shard("t"), EmbeddingTables([table]).weight("t")
    assert torch.equal(shard.weights, whole[shard.rows.start : shard.rows.stop])


def test_first_rows_do_not_depend_on_the_sharding():
    on_ranks(2, _first_rows)


def _unsharded_on_two_ranks(world, folder):
    with pytest.raises(ValueError, match="keeps one copy of an EmbeddingTables"):
        save_checkpoint({"t": EmbeddingTables(shop_tables())}, folder, process_group=world.group)
    stored = EmbeddingTables(shop_tables(**STORAGES["stored"]))
    model = DistributedDataParallel(stored, process_group=world.group)
    with pytest.raises(RuntimeError, match="keeps a copy of these tables"):
        shop_loss(model(shop_batch(0))).backward()


def test_copies_that_would_drift_apart_are_refused(tmp_path):
    on_ranks(2, _unsharded_on_two_ranks, tmp_path)


def test_shards_cannot_be_managed():
    with pytest.raises(ValueError, match="storage MANAGED is not supported"):
        ShardedEmbeddingBags([Table("t", 5, 4, storage=EmbeddingLocation.MANAGED)])


def _without_sync(world, case):
    own = [Table(name, 2, 1, learning_rate=rate) for name, rate in [("a", 1.0), ("b", 2.0)]]
    tables = EmbeddingTables(own)
    model, ids = DistributedDataParallel(tables, process_group=world.group), [world.rank]
    before = tables.weight("b").detach().clone()
    with model.no_sync() if case != "only backward" else nullcontext():
        loss = model({"a": ids, "b": ids}, concatenate=True).sum()
    with model.no_sync():
        loss.backward()
    if case != "only backward":
        model({"a": ids})["a"].sum().backward()
    if case == "subset, clipped":
        assert_close(nn.utils.clip_grad_norm_(model.parameters(), 9), torch.tensor(2.5**0.5))
    tables.fused_optimizer.step()
    assert_close(tables.weight("b").detach(), before - 1)


@pytest.mark.parametrize("case", ["subset", "subset, clipped", "only backward"])
def test_tables_that_are_read_under_no_sync_are_still_averaged(case):
    on_ranks(2, _without_sync, case)


def _frozen_replicas(world):
    tables = EmbeddingTables.from_modules({"t": nn.Embedding.from_pretrained(torch.ones(3, 2))})
    model = DistributedDataParallel(tables, process_group=world.group)
    for _ in range(3):
        model({"t": [1]})["t"].sum().backward()
        tables.fused_optimizer.step()
    return tables.weight("t").sum().item()


def test_frozen_tables_work_under_ddp():
    assert on_ranks(2, _frozen_replicas) == [6, 6]


def _clipped_beside_fsdp(world):
    tables, twin = sharded_shop(world, "rows and columns", update_on="step"), ShopTwin()
    torch.manual_seed(0)
    top = nn.Linear(8, 2)
    ours, theirs = nn.ModuleList([tables, copy.deepcopy(top)]), nn.ModuleList([twin, top])
    fully_shard(ours[1], mesh=DeviceMesh.from_group(world.group, "cpu"))
    for model, ranks in (ours, [world.rank]), (theirs, [0, 1]):
        outputs = [model[1](model[0](shop_batch(rank, 3, ["user"]))["user"]) for rank in ranks]
        (sum(each.square().sum() for each in outputs) / len(ranks)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    tables.fused_optimizer.step()
    torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=0.01).step()
    assert_close(rows_of(tables)[0], twin.user.detach())


def test_one_norm_covers_sharded_tables_and_layers_under_fsdp():
    on_ranks(2, _clipped_beside_fsdp)
