"""What hashed tables cost: beside a static table, by the pattern of ids, and over a long stream."""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_tbe
from tbe_bench import checks, engines
from tbe_bench.disk import bytes_on_disk
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds
from tbe_bench.workloads import MULTI_HOT, WORKLOADS, Batch, Workload
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

MB = 1e6
# All three rules at work, though none of them forgets a row of these runs.
RULES = {"admit_after": 1, "expire_after": 10**6, "max_rows": 10**8}
STREAM_DIM, STREAM_BAGS, STREAM_BAG = 64, 4096, 8
STREAM_ROWS = 1_000_000

Table = list[list[str]]  # the heading, and then the rows


def _scramble(numbers: Tensor) -> Tensor:
    """Distinct numbers give distinct ids, which use all 64 bits."""
    ids = numbers * -0x61C8864680B583EB
    return (ids ^ (ids >> 29 & 2**35 - 1)) * 0x2545F4914F6CDD1D


def _hashed_module(workload: Workload, device: torch.device, **rules: Any) -> Any:
    return SSDTableBatchedEmbeddingBags(
        [(None, dim) for _, dim in workload.tables],
        backend_type=BackendType.DRAM,
        weights_precision=workload.dtype,
        learning_rate=engines.LEARNING_RATE,
        eps=engines.EPS,
        device=device,
        **rules,
    )


def _fill(module: Any, workload: Workload, to_ids: Callable[[Tensor], Tensor]) -> None:
    """In a random order, so that a slot says nothing of its id."""
    for (rows, _), weights in zip(workload.tables, module.split_embedding_weights(), strict=True):
        weights[to_ids(torch.randperm(rows))] = 0.01


def _step(module: Any, gradient: Tensor, choice: int, inputs: tuple[Batch, list[Tensor]]) -> None:
    batch, ids = inputs
    module(ids[choice], batch.offsets, None, None, batch.batch_sizes).backward(gradient)


def _seconds(
    workload: Workload,
    device: torch.device,
    contenders: list[tuple[Any, Callable[[Tensor], Tensor]]],
    rounds: int = 7,
) -> list[float]:
    """Of a step of each module, whose function turns a batch's row numbers into its ids."""
    gradient = torch.randn(workload.output_shape(), device=device)

    def make_input() -> tuple[Batch, list[Tensor]]:
        batch = workload.random_batch(device)
        return batch, [to_ids(batch.indices) for _, to_ids in contenders]

    calls = {str(n): partial(_step, each, gradient, n) for n, (each, _) in enumerate(contenders)}
    return list(median_seconds(calls, make_input, device, rounds).values())


def _beside_static(
    arguments: argparse.Namespace,
    cases: dict[str, Callable[[Workload], tuple[Any, Any]]],
    shapes: dict[str, Workload] = WORKLOADS,
    rounds: int = 7,
) -> Table:
    workloads = [shapes[name] for name in arguments.workloads]
    ratios: dict[str, list[float]] = {name: [] for name in cases}
    for workload in workloads:
        static = engines.TableBatched(
            torch_tbe, workload, "EXACT_ROWWISE_ADAGRAD", arguments.device
        )
        for name, make in cases.items():
            contenders = [(static.module, lambda rows: rows), make(workload)]
            peer, ours = _seconds(workload, arguments.device, contenders, rounds)
            ratios[name].append(ours / peer)
            del contenders
    heading = ["step / a static table's", *arguments.workloads, "geometric mean"]
    rows = (
        [n, *(f"{r:.2f}" for r in [*own, statistics.geometric_mean(own)])]
        for n, own in ratios.items()
    )
    return [heading, *rows]


def known(arguments: argparse.Namespace) -> Table:
    def make(workload: Workload, **rules: int) -> tuple[Any, Any]:
        _fill(module := _hashed_module(workload, arguments.device, **rules), workload, _scramble)
        return module, _scramble

    return _beside_static(arguments, {"known ids": make, "with all rules": partial(make, **RULES)})


def new(arguments: argparse.Namespace) -> Table:
    """No id comes twice, so the static table gets uniform ones, of which few do."""

    def make(workload: Workload, is_capped: bool) -> tuple[Any, Any]:
        seen = 0

        def fresh_ids(rows: Tensor) -> Tensor:
            nonlocal seen
            seen += len(rows)
            return _scramble(torch.arange(-seen, len(rows) - seen, device=rows.device))

        caps = [rows for rows, _ in workload.tables] if is_capped else None
        module = _hashed_module(workload, arguments.device, max_rows=caps)
        if is_capped:  # until the table is full and reuses its slots
            gradient = torch.randn(workload.output_shape(), device=arguments.device)
            batch = workload.random_batch(arguments.device)
            while seen < 1.5 * sum(rows for rows, _ in workload.tables):
                _step(module, gradient, 0, (batch, [fresh_ids(batch.indices)]))
        return module, fresh_ids

    cases = {"new ids, growing": False, "new ids, at a cap": True}
    uniform = {name: replace(workload, skew=0) for name, workload in WORKLOADS.items()}
    makers = {name: partial(make, is_capped=is_capped) for name, is_capped in cases.items()}
    return _beside_static(arguments, makers, uniform, rounds=3)  # more would not fit in memory


def patterns(arguments: argparse.Namespace) -> Table:
    workload = replace(MULTI_HOT, tables=2 * ((1_000_000, 16),), batch=8192)
    kinds: dict[str, Callable[[Tensor], Tensor]] = {"random": _scramble}
    kinds["sequential"] = lambda rows: rows
    kinds |= {f"times 2^{k}": partial(torch.mul, other=2**k) for k in (8, 16, 20, 32)}
    kinds["times 832,040"] = lambda rows: rows * 832_040
    kinds["times (2^32 + 1)"] = lambda rows: rows * (2**32 + 1)
    kinds["only the top 20 bits differ"] = lambda rows: (rows << 44) + 12345
    contenders = [(_hashed_module(workload, arguments.device), each) for each in kinds.values()]
    for module, to_ids in contenders:
        _fill(module, workload, to_ids)
    random, *others = _seconds(workload, arguments.device, contenders)
    return [
        ["", *list(kinds)[1:]],
        ["step / with random ids", *(f"{t / random:.2f}" for t in others)],
    ]


def _stream(module: Any, arguments: argparse.Namespace, room: Callable[[], int]) -> Table:
    """Every id is new. ``room`` gives bytes, of which each tenth of the run shows the peak."""
    size, device = STREAM_BAGS * STREAM_BAG, arguments.device
    offsets = torch.arange(0, size + 1, STREAM_BAG, device=device)
    gradient = torch.randn(STREAM_BAGS, STREAM_DIM, device=device)
    table = [["ids so far", "rows", "peak MB", "median step, ms", "longest step, ms"]]
    for steps in torch.arange(-(-arguments.ids // size)).tensor_split(10):
        times, peak = [], 0
        for step in steps.tolist():
            ids = _scramble(torch.arange(step * size, (step + 1) * size, device=device))
            start = time.perf_counter()
            module(ids, offsets).backward(gradient)
            times.append(1e3 * (time.perf_counter() - start))
            peak = max(peak, room())
        figures = [f"{peak / MB:.0f}", f"{statistics.median(times):.1f}", f"{max(times):.1f}"]
        table.append([f"{(step + 1) * size:,}", f"{module.num_rows():,}", *figures])
    return table


def cap(arguments: argparse.Namespace) -> Table:
    """The peak is that of the resident memory, torch included."""
    workload = replace(MULTI_HOT, tables=((STREAM_ROWS, STREAM_DIM),))
    module = _hashed_module(workload, arguments.device, max_rows=STREAM_ROWS)
    return _stream(
        module, arguments, lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )


def expiry(arguments: argparse.Namespace) -> Table:
    """The peak is that of the disk."""
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        module = SSDTableBatchedEmbeddingBags(
            [(None, STREAM_DIM)],
            ssd_storage_directory=directory,
            cache_bytes=32 << 20,
            expire_after=round(STREAM_ROWS / STREAM_BAGS / STREAM_BAG),
            device=arguments.device,
        )
        table = _stream(module, arguments, partial(bytes_on_disk, directory))
        module.close(flush=False)
    return table


CHECKS = {check.__name__: check for check in [known, new, patterns, cap, expiry]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--ids", type=int, default=100_000_000, help="in a stream")
    arguments = checks.parse_arguments(parser, CHECKS)
    if arguments.check is None:
        checks.run_each(CHECKS, arguments)
        return
    heading, *rows = CHECKS[arguments.check](arguments)
    print(markdown_table(heading, rows), end="\n\n")


if __name__ == "__main__":
    main()
