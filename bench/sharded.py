"""Times a sharded step against the unsharded module on the joined batch, with as many threads.

    torchrun --standalone --nproc-per-node 2 bench/sharded.py [WORKLOAD ...]

Each rank has one thread and an equal share of the batch. A ratio of 1 would mean that cutting up
the batch and the all-to-alls cost nothing.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tbe_bench import devices
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds
from tbe_bench.workloads import WORKLOADS, Batch, Workload
from torch_tbe import OptimType, TableBatchedEmbeddingBags
from torch_tbe.distributed import ColumnWise, Replicated, RowWise, ShardedEmbeddingBags, Table

PLACEMENTS = {
    "planner": None,
    "row-wise": RowWise(),
    "column-wise": ColumnWise(),
    "replicated": Replicated(),
}
FIXED_BATCH = [name for name, workload in WORKLOADS.items() if workload.batch_sizes is None]

Batches = tuple[Batch, Batch]  # the joined one, and this rank's share of it


def draw(workload: Workload, device: torch.device) -> Batches:
    """Every rank's generator is in the same state, so all draw the same batch."""
    joined, size = workload.random_batch(device), workload.batch // dist.get_world_size()
    bags = slice(dist.get_rank() * size, (dist.get_rank() + 1) * size + 1)
    bounds = [offsets[bags] for offsets in joined.table_offsets]
    ids = [each[own[0] : own[-1]] for each, own in zip(joined.table_ids, bounds, strict=True)]
    offsets = torch.cat([joined.offsets.new_zeros(1), *(own.diff() for own in bounds)]).cumsum(0)
    return joined, replace(joined, indices=torch.cat(ids), offsets=offsets)


def ratios(workload: Workload, rounds: int, device: torch.device) -> tuple[float, list[float]]:
    """The unsharded step's seconds, and each placement's step as a multiple of it."""
    rank, size = dist.get_rank(), dist.get_world_size()
    workload = replace(workload, batch=workload.batch // size * size)
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "weights_precision": workload.dtype}
    tables = [Table(f"t{t}", *shape) for t, shape in enumerate(workload.tables)]
    gradient = torch.rand(workload.output_shape(), device=device)
    unsharded = (
        TableBatchedEmbeddingBags(workload.tables, device=device, **options) if rank == 0 else None
    )

    def step(module: Callable[..., Tensor], batch: Batch) -> None:
        output = module(batch.indices, batch.offsets)
        output.backward(gradient[: len(output)])

    def unsharded_step(batches: Batches) -> None:
        if unsharded is not None:  # the other ranks sleep in their next collective
            torch.set_num_threads(size)
            step(unsharded, batches[0])
            torch.set_num_threads(1)

    def sharded_step(bags: ShardedEmbeddingBags, batches: Batches) -> None:
        step(bags, batches[1])

    result = []
    for placement in PLACEMENTS.values():
        plan = placement and {table.name: placement for table in tables}
        bags = ShardedEmbeddingBags(tables, options, plan, device=device)
        calls = {"unsharded": unsharded_step, "sharded": partial(sharded_step, bags)}
        seconds = median_seconds(calls, partial(draw, workload, device), device, rounds)
        result.append(seconds["sharded"] / seconds["unsharded"])
        del bags, calls
    return seconds["unsharded"], result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(FIXED_BATCH)}")
    parser.add_argument("--rounds", type=int, default=7)
    devices.add_flag(parser)
    arguments = parser.parse_args()
    for name in set(arguments.workloads) - set(FIXED_BATCH):
        parser.error(f"no workload is named {name}; known are {', '.join(FIXED_BATCH)}")

    device, backend = devices.of_rank(arguments.device, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for name in arguments.workloads or ["multi-hot", "one-hot", "small"]:
        seconds, each = ratios(WORKLOADS[name], arguments.rounds, device)
        rows.append([name, f"{seconds * 1e3:.2f} ms", *(f"{ratio:.1f}" for ratio in each)])
    if dist.get_rank() == 0:
        print(markdown_table(["Workload", "Unsharded", *PLACEMENTS], rows))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
