"""Times a sharded step against the unsharded module on the joined batch, with as many threads.

    torchrun --standalone --nproc-per-node 2 bench/sharded.py [WORKLOAD ...]

Each rank has one thread and an equal share of the batch. A ratio of 1 would mean that cutting up
the batch and the all-to-alls cost nothing.
"""

import argparse
import gc
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from tbe_bench import devices
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import seconds_of
from tbe_bench.torchrec_models import as_features, make_model
from tbe_bench.workloads import WORKLOADS, Batch, Workload
from torch_tbe import OptimType, TableBatchedEmbeddingBags
from torch_tbe.distributed import ColumnWise, Replicated, RowWise, ShardedEmbeddingBags, Table

FIXED_BATCH = [name for name, workload in WORKLOADS.items() if workload.batch_sizes is None]
PLACEMENTS = {"row-wise": RowWise(), "column-wise": ColumnWise(), "replicated": Replicated()}
COLUMNS = ["planner", "its collectives alone", "BF16", *PLACEMENTS, "TorchRec"]
PAUSE = 0.05  # seconds; long enough for idle OpenMP threads to stop spinning

Step = Callable[[Any], object]


def own_share(workload: Workload, joined: Batch) -> Batch:
    size = workload.batch // dist.get_world_size()
    bags = slice(dist.get_rank() * size, (dist.get_rank() + 1) * size + 1)
    bounds = [offsets[bags] for offsets in joined.table_offsets]
    ids = [each[own[0] : own[-1]] for each, own in zip(joined.table_ids, bounds, strict=True)]
    offsets = torch.cat([joined.offsets.new_zeros(1), *(own.diff() for own in bounds)]).cumsum(0)
    return replace(joined, indices=torch.cat(ids), offsets=offsets)


class Comparison:
    def __init__(self, workload: Workload, rounds: int, device: torch.device) -> None:
        size = dist.get_world_size()
        self.workload = workload = replace(workload, batch=workload.batch // size * size)
        self.rounds, self.device = rounds, device
        self.options = {
            "optimizer": OptimType.EXACT_ROWWISE_ADAGRAD,
            "weights_precision": workload.dtype,
        }
        self.gradient = torch.rand(workload.output_shape(), device=device)
        self.own_gradient = self.gradient[: workload.batch // size]
        self.unsharded_seconds: list[float] = []
        if dist.get_rank() == 0:
            self.unsharded = TableBatchedEmbeddingBags(
                workload.tables, device=device, **self.options
            )
        # Small batches come in longer turns, or each would find the interpreter out of the cache.
        self.per_turn = min(max(round(200_000 / workload.expected_ids()), 5), 100)

    def ratio(self, column: str) -> float:
        """That column's step, as a multiple of the unsharded one's. The two take turns."""
        step, prepare = self._contender(column)
        unsharded, sharded = [], []
        for _ in range(self.rounds + 1):  # the first warms up
            torch.manual_seed(len(self.unsharded_seconds) + len(sharded))  # as on every rank
            joined = [self.workload.random_batch(self.device) for _ in range(self.per_turn)]
            inputs = [prepare(own_share(self.workload, batch)) for batch in joined]
            dist.barrier()
            unsharded += self._time_unsharded(joined)
            time.sleep(PAUSE)
            dist.barrier()
            sharded += [seconds_of(step, each, self.device) for each in inputs]
        self.unsharded_seconds += unsharded[self.per_turn :]
        ours, theirs = (statistics.median(each[self.per_turn :]) for each in (sharded, unsharded))
        return ours / theirs

    def _time_unsharded(self, batches: list[Batch]) -> list[float]:
        if dist.get_rank() > 0:  # it sleeps in its next collective
            return [1.0] * len(batches)

        def step(batch: Batch) -> None:
            self.unsharded(batch.indices, batch.offsets).backward(self.gradient)

        torch.set_num_threads(dist.get_world_size())
        seconds = [seconds_of(step, batch, self.device) for batch in batches]
        torch.set_num_threads(1)
        return seconds

    def _contender(self, column: str) -> tuple[Step, Callable[[Batch], Any]]:
        """Its step, and what makes the step's argument from a batch."""
        if column == "TorchRec":
            model = make_model(self.workload, True, "table-wise", self.device)
            return lambda ids: model(ids).wait().values().backward(self.own_gradient), as_features
        tables = [Table(f"t{t}", *shape) for t, shape in enumerate(self.workload.tables)]
        plan = {table.name: PLACEMENTS[column] for table in tables if column in PLACEMENTS}
        sends = {"comm_dtype": torch.bfloat16} if column == "BF16" else {}
        bags = ShardedEmbeddingBags(tables, self.options, plan, device=self.device, **sends)

        def step(batch: Batch) -> None:
            bags(batch.indices, batch.offsets).backward(self.own_gradient)

        if column == "its collectives alone":
            batch = own_share(self.workload, self.workload.random_batch(self.device))
            return collectives_of(partial(step, batch)), lambda batch: batch
        return step, lambda batch: batch


def collectives_of(step: Callable[[], None]) -> Step:
    """What sends the messages of that step again, and does nothing else."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        step()

    def repeat(_: object) -> None:
        for call in spy.call_args_list:
            dist.all_to_all_single(*call.args)

    return repeat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(FIXED_BATCH)}")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS)
    parser.add_argument("--rounds", type=int, default=7)
    devices.add_flag(parser)
    arguments = parser.parse_args()
    for name in set(arguments.workloads) - set(FIXED_BATCH):
        parser.error(f"no workload is named {name}; known are {', '.join(FIXED_BATCH)}")

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    device, backend = devices.of_rank(arguments.device, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    torch.set_num_threads(1)
    columns = arguments.columns or (
        COLUMNS if dist.get_world_size() > 1 else ["planner", "TorchRec"]
    )
    rows = []
    for name in arguments.workloads or ["multi-hot", "one-hot", "small"]:
        comparison, ratios = Comparison(WORKLOADS[name], arguments.rounds, device), []
        for column in columns:
            ratios.append(f"{comparison.ratio(column):.2f}")
            gc.collect()  # TorchRec's models have reference cycles, and hold gigabytes
        rows.append(
            [name, f"{statistics.median(comparison.unsharded_seconds) * 1e3:.3g} ms", *ratios]
        )
    if dist.get_rank() == 0:
        print(markdown_table(["Workload", "Unsharded", *columns], rows))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
