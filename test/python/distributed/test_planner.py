"""make_plan balances memory and lookups within the ranks' memory, and prints what it chose."""

import random

import pytest
import torch

from support.ranks import counting_bytes, on_ranks
from torch_tbe import OptimType, PoolingMode, pack_bags
from torch_tbe.distributed import (
    ColumnWise,
    RankMemory,
    Replicated,
    RowWise,
    ShardedEmbeddingBags,
    Table,
    TableWise,
    make_plan,
)
from torch_tbe.ssd import BackendType

MIB = 1 << 20
ON_SSD = {"ssd_storage_directory": "never made", "cache_bytes": MIB}


def holders_of(placement, ranks):
    if isinstance(placement, TableWise):
        return [placement.rank]
    return range(ranks) if isinstance(placement, Replicated) else placement.ranks


def test_equal_tables_stay_whole():
    plan = make_plan([Table(f"t{t}", 10**6, 32) for t in range(8)], 4)
    assert sorted(placement.rank for placement in plan.values()) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_large_tables_are_split_and_small_hot_ones_replicated():
    tables = [
        Table("large", 10**8, 32),
        Table("hot", 100, 32, pooling_factor=500),
        Table("ssd", 2**62, 32, fused_params={"ssd_storage_directory": "never made"}),
        Table("other", 10**4, 32),
    ]
    plan = make_plan(tables, 2)
    assert [type(each) for each in plan.values()] == [RowWise, Replicated, RowWise, TableWise]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_no_rank_has_much_more_than_its_share(ranks):
    draw = random.Random(ranks)
    tables = [
        Table(
            f"t{t}", int(10 ** draw.uniform(2, 7)), 8 << t % 4, pooling_factor=draw.uniform(1, 50)
        )
        for t in range(40)
    ]
    plan = make_plan(tables, ranks)
    memory, lookups = [0] * ranks, [0] * ranks
    for table in tables:
        placement = plan[table.name]
        holders = holders_of(placement, ranks)
        for rank in holders:
            memory[rank] += (
                table.rows * table.dim / (len(holders) if isinstance(placement, RowWise) else 1)
            )
            lookups[rank] += table.pooling_factor * table.dim / len(holders)
    assert all(max(loads) <= 1.2 * sum(loads) / ranks for loads in (memory, lookups))
    assert sum(isinstance(each, TableWise) for each in plan.values()) > len(tables) / 2


def test_a_plan_keeps_what_is_fixed_and_prints_as_a_table():
    tables = [Table("user", 4096, 64), Table("item", 1024, 32, ["item", "history"])]
    fixed = {"user": ColumnWise(), "item": TableWise(1)}
    plan = make_plan(tables, 2, {"optimizer": OptimType.EXACT_ADAGRAD}, fixed)
    assert str(plan).splitlines() == [
        "table  rows   dim  sharding    ranks  bytes",
        "user   4,096  64   ColumnWise  all    2.0 MiB",
        "item   1,024  32   TableWise   1      256.0 KiB",
        "",
        "rank  device   host  ssd  lookups  sends per 512 samples",
        "0     1.0 MiB  0 B   0 B  25%      268.0 KiB",
        "1     1.2 MiB  0 B   0 B  75%      260.0 KiB",
    ]


def bytes_on_ranks(tables, plan, ranks):
    """Of FP32 weights without states, by the manual's rule for blocks of rows."""
    used = [0] * ranks
    for table in tables:
        holders = holders_of(plan[table.name], ranks)
        block = -(-table.rows // len(holders)) if isinstance(plan[table.name], RowWise) else None
        for shard, rank in enumerate(holders):
            rows = len(range(table.rows)[shard * block :][:block]) if block else table.rows
            used[rank] += rows * table.dim * 4
    return used


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_stays_within_each_ranks_memory(seed):
    draw = random.Random(seed)
    ranks = draw.choice([2, 3, 8, 20])
    tables = [
        Table(
            f"t{t}", int(10 ** draw.uniform(1, 6)), 4 << t % 4, pooling_factor=draw.uniform(0, 50)
        )
        for t in range(draw.randrange(20, 60))
    ]
    weights = [draw.uniform(1, 2) for _ in range(ranks)]
    total = sum(table.rows * table.dim * 4 for table in tables) / 0.8
    limits = [int(total * weight / sum(weights)) for weight in weights]
    plan = make_plan(tables, ranks, memory=[RankMemory(device=limit) for limit in limits])
    used = bytes_on_ranks(tables, plan, ranks)
    assert all(size <= limit for size, limit in zip(used, limits, strict=True))
    assert [load.device for load in plan.loads()] == used


def test_the_last_byte_can_be_used_and_no_more():
    tables = [Table("a", 1024, 256), Table("b", 2048, 256)]
    plan = make_plan(tables, 3, memory=RankMemory(device=MIB))
    assert bytes_on_ranks(tables, plan, 3) == [MIB] * 3
    with pytest.raises(ValueError, match=r"table 'a' does not fit.* 1\.0 MiB of device memory"):
        make_plan(tables, 3, memory=RankMemory(device=MIB - 1))


def test_replicas_give_way_to_tables_that_need_their_room():
    tables = [
        Table("a", 500_000, 16),
        Table("b", 500_000, 16),
        Table("hot", 1000, 16, pooling_factor=100),
    ]
    assert make_plan(tables, 2)["hot"] == Replicated()
    assert make_plan(tables, 2, memory=RankMemory(device=32_032_000))["hot"] == RowWise((0, 1))


def test_a_hot_table_of_one_row_is_replicated():
    tables = [Table("large", 10**6, 16), Table("hot", 1, 16, pooling_factor=100)]
    assert make_plan(tables, 4)["hot"] == Replicated()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (
            Table("t", 10**6, 64, fused_params=ON_SSD),
            {"memory": [RankMemory(ssd=0), RankMemory(host=128 * MIB)]},
            "no ranks have both host and ssd memory",
        ),
        (
            Table("t", 1024, 512),
            {"fixed": {"t": TableWise(1)}, "memory": RankMemory(device=MIB)},
            "table 't' does not fit: it needs 2.0 MiB of device memory on rank 1, which has 1.0",
        ),
        (
            Table("t", 10**6, 64, fused_params=ON_SSD),
            {"memory": RankMemory(ssd=200 * MIB)},
            "table 't' does not fit.* of ssd memory",
        ),
        (
            Table("t", 10**6, 64, fused_params={"backend_type": BackendType.DRAM}),
            {"memory": RankMemory(host=100 * MIB)},
            "table 't' does not fit.* of host memory",
        ),
        (
            Table("t", 10**6, 64, fused_params=ON_SSD),
            {"memory": RankMemory(device=MIB)},
            r"the store of the tables \['t'\].* does not fit.* of device memory on rank 0",
        ),
        (
            Table("t", 2**63 - 1, 64, fused_params=ON_SSD),
            {"memory": RankMemory(ssd=2**40)},
            "table 't' is hashed.* give expected_rows",
        ),
        (Table("t", 9, 4), {"expected_rows": {"t": 5}}, "names 't', which is no stored table"),
        (Table("t", 9, 4), {"memory": 100}, "memory is 100; allowed is a RankMemory"),
        (Table("t", 9, 4), {"memory": [RankMemory()]}, "one for each of 2 ranks"),
        (Table("t", 9, 4), {"memory": RankMemory(host=-1)}, "memory.host is -1"),
        (Table("t", 9, 4), {"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_what_cannot_be_planned_is_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        make_plan([table], 2, **options)


def test_a_stored_table_goes_to_the_ranks_that_have_disks():
    memory = [RankMemory(ssd=size) for size in (2**30, 0, 2**30)]
    table = Table("url", 2**63 - 1, 64, fused_params=ON_SSD)
    plan = make_plan([table], 3, memory=memory, expected_rows={"url": 10**6})
    assert plan["url"] == RowWise((0, 2))
    assert 3 * 256 * 10**6 / 2 < plan.loads()[0].ssd < 2**30


def test_on_many_ranks_tables_are_split_no_further_than_they_must_be():
    tables = [Table(f"t{t}", 10**6 * (1 + t % 3), 64) for t in range(100)]
    plan = make_plan(tables, 256)
    used = bytes_on_ranks(tables, plan, 256)
    assert max(used) <= 1.2 * sum(used) / 256
    assert max(len(holders_of(each, 256)) for each in plan.values()) <= 16


def measured_and_planned(world, placement):
    tables = [Table("a", 2000, 32, pooling_factor=4), Table("b", 900, 16, pooling=PoolingMode.NONE)]
    plan = dict.fromkeys("ab", placement)
    bags = ShardedEmbeddingBags(
        tables, {"optimizer": OptimType.ADAM}, plan, process_group=world.group
    )
    with counting_bytes(world) as sent:
        output = bags(*pack_bags([torch.randint(2000, [512, 4]), torch.randint(900, [512])]))
        (output.pooled.sum() + output.sequences["b"].sum()).backward()
    shards = filter(None, map(bags.local_shard, "ab"))
    held = sum(each.nbytes for s in shards for each in [s.weights, *s.states.values()])
    load = bags.plan.loads()[world.rank]
    assert (load.device, load.traffic) == (held, pytest.approx(sum(sent), rel=0.05))


@pytest.mark.parametrize(
    "placement", [TableWise(1), RowWise(), RowWise([2, 0]), ColumnWise(), Replicated()], ids=repr
)
def test_the_loads_are_what_the_ranks_hold_and_send(placement):
    on_ranks(3, measured_and_planned, placement)


def test_a_modules_plan_keeps_the_batch_size_that_it_was_made_for():
    tables = [Table("t", 9, 4)]
    bags = ShardedEmbeddingBags(tables, plan=make_plan(tables, 1, batch_size=7))
    bags.reshard({"t": RowWise()})
    assert "sends per 7 samples" in str(bags.plan)
