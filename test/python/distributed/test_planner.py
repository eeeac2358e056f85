"""make_plan balances memory and lookups, and prints what it chose."""

import random

import pytest

from torch_tbe import OptimType
from torch_tbe.distributed import ColumnWise, Replicated, RowWise, Table, TableWise, make_plan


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
        holders = [placement.rank] if isinstance(placement, TableWise) else range(ranks)
        for rank in holders:
            memory[rank] += (
                table.rows * table.dim / (ranks if isinstance(placement, RowWise) else 1)
            )
            lookups[rank] += table.pooling_factor * table.dim / len(holders)
    assert all(max(loads) <= 1.2 * sum(loads) / ranks for loads in (memory, lookups))
    assert sum(isinstance(each, TableWise) for each in plan.values()) > len(tables) / 2


def test_a_plan_keeps_what_is_fixed_and_prints_as_a_table():
    tables = [Table("user", 4096, 64), Table("item", 1024, 32, ["item", "history"])]
    fixed = {"user": ColumnWise(), "item": TableWise(1)}
    plan = make_plan(tables, 2, {"optimizer": OptimType.EXACT_ADAGRAD}, fixed)
    assert str(plan).splitlines() == [
        "table  rows   dim  sharding    ranks  memory",
        "user   4,096  64   ColumnWise  all    2.0 MiB",
        "item   1,024  32   TableWise   1      256.0 KiB",
        "",
        "rank  memory   lookups",
        "0     1.0 MiB  25%",
        "1     1.2 MiB  75%",
    ]
