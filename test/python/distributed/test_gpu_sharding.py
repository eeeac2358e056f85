"""Sharded tables on a GPU equal the single-process module on the CPU.

On Gloo, several ranks share one card. NCCL wants a card for each, and is not tested.
"""

import pytest
import torch

from support.ranks import World, on_ranks
from support.sharded_runs import KINDS, NAMES, TABLES, Twins, on_ssd
from torch_tbe import OptimType
from torch_tbe.distributed import RowWise, TableWise
from torch_tbe.ssd import BackendType

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu ranks")]


def training(world, plan, tables=TABLES):
    twins = Twins(world, plan, tables, device="cuda", optimizer=OptimType.ADAM).fill()
    twins.step(0)
    twins.step(1, weighted=True)
    twins.step(2, variable=True)
    twins.train([3], weighted=True, variable=True)


@pytest.mark.parametrize("kind", KINDS)
def test_three_ranks_on_gloo(kind):
    on_ranks(3, training, KINDS[kind](3))


def test_stored_shards_on_gloo():
    tables = [on_ssd(table, backend_type=BackendType.DRAM) for table in TABLES]
    on_ranks(2, training, dict.fromkeys(NAMES, RowWise()), tables)


def prefetching_on_a_side_stream(world):
    twins, side = (
        Twins(world, KINDS["mixed"](world.size), device="cuda").fill(),
        torch.cuda.Stream(),
    )
    for seed in range(6):
        arguments = twins.arguments(twins.draw(seed))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            twins.bags.prefetch(**arguments)
        twins.step(seed, arguments=arguments)
    twins.check()


def test_a_prefetch_may_run_on_another_stream():
    on_ranks(2, prefetching_on_a_side_stream)


def test_one_rank():
    for plan in [dict.fromkeys(NAMES, TableWise(0)), KINDS["row-wise"](1)]:
        training(World(0, 1, None), plan)
