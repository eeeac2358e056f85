"""What step mode and the dict interface cost, as multiples of the flat module's fused step."""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tbe_bench import devices
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds
from tbe_bench.workloads import WORKLOADS, Batch, Workload
from torch_tbe import EmbeddingTables, OptimType, Table, TableBatchedEmbeddingBags

FIXED_BATCH = [name for name, workload in WORKLOADS.items() if workload.batch_sizes is None]
RULE = OptimType.EXACT_ROWWISE_ADAGRAD


@dataclass(frozen=True)
class Input:
    flat: Batch
    by_name: dict[str, Tensor]


def random_input(workload: Workload, device: torch.device) -> Input:
    """Bags of one length are a matrix, and the others a nested tensor."""
    batch = workload.random_batch(device)
    features = [
        ids.view(workload.batch, -1)
        if workload.bag[0] == workload.bag[1]
        else torch.nested.nested_tensor_from_jagged(ids, offsets)
        for ids, offsets in zip(batch.table_ids, batch.table_offsets, strict=True)
    ]
    return Input(batch, {f"t{table}": ids for table, ids in enumerate(features)})


class Steps:
    """Each method returns a step over tables of its own."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.tables, self.dims = workload.tables, [dim for _, dim in workload.tables]
        self.options = {"optimizer": RULE, "weights_precision": workload.dtype, "device": device}
        self.gradient = torch.rand(workload.output_shape(), device=device)
        self.parts = [each.contiguous() for each in self.gradient.split(self.dims, 1)]

    def flat(self, splits: bool = False, **options: object) -> Callable[[Input], None]:
        module = TableBatchedEmbeddingBags(self.tables, **self.options, **options)

        def step(given: Input) -> None:
            output = module(given.flat.indices, given.flat.offsets)
            if splits:
                torch.autograd.backward(output.split(self.dims, 1), self.parts)
            else:
                output.backward(self.gradient)

        return step

    def on_step(self, clips: bool = False) -> Callable[[Input], None]:
        module = TableBatchedEmbeddingBags(self.tables, **self.options, update_on="step")
        optimizer = module.fused_optimizer

        def step(given: Input) -> None:
            optimizer.zero_grad()
            module(given.flat.indices, given.flat.offsets).backward(self.gradient)
            if clips:
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()

        return step

    def named(self, concatenate: bool) -> Callable[[Input], None]:
        tables = [Table(f"t{table}", *shape) for table, shape in enumerate(self.tables)]
        module = EmbeddingTables(tables, **self.options, update_on="backward")

        def step(given: Input) -> None:
            output = module(given.by_name, concatenate=concatenate)
            if concatenate:
                output.backward(self.gradient)
            else:
                torch.autograd.backward(list(output.values()), self.parts)

        return step


# For each column, its step and the step that it is divided by.
COLUMNS: dict[str, Callable[[Steps], tuple[Callable[[Input], None], Callable[[Input], None]]]] = {
    "step mode": lambda steps: (steps.on_step(), steps.flat()),
    "with clipping": lambda steps: (steps.on_step(clips=True), steps.flat()),
    "dict to one tensor": lambda steps: (steps.named(True), steps.flat()),
    "dict to dict, over flat and split": lambda steps: (steps.named(False), steps.flat(True)),
    "skip_non_finite": lambda steps: (steps.flat(skip_non_finite=True), steps.flat()),
}


def ratio(workload: Workload, column: str, device: torch.device, rounds: int) -> float:
    calls = dict(zip(["ours", "base"], COLUMNS[column](Steps(workload, device)), strict=True))
    # Small batches come in longer turns, or each would find the interpreter out of the cache.
    per_turn = min(max(round(200_000 / workload.expected_ids()), 3), 100)
    times = median_seconds(calls, lambda: random_input(workload, device), device, rounds, per_turn)
    return times["ours"] / times["base"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(FIXED_BATCH)}")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--rounds", type=int, default=15)
    devices.add_flag(parser)
    arguments = parser.parse_args()
    for name in set(arguments.workloads) - set(FIXED_BATCH):
        parser.error(f"no workload is named {name}; known are {', '.join(FIXED_BATCH)}")
    device, columns = torch.device(arguments.device), arguments.columns
    rows = {
        name: [ratio(WORKLOADS[name], column, device, arguments.rounds) for column in columns]
        for name in arguments.workloads or FIXED_BATCH
    }
    rows["geometric mean"] = list(map(statistics.geometric_mean, zip(*rows.values(), strict=True)))
    lines = [[name, *(f"{each:.2f}" for each in ratios)] for name, ratios in rows.items()]
    print(markdown_table(["workload", *columns], lines))


if __name__ == "__main__":
    main()
