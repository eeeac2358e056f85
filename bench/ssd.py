"""What stored tables cost: with every row cached, when reads dominate, at scale, and on disk."""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_tbe
from tbe_bench import checks, engines
from tbe_bench.disk import bytes_on_disk, watching_the_disk
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds
from tbe_bench.workloads import WORKLOADS, Batch
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

GB = 1e9
MOST_ROWS = 2**63 - 1
TABLES, DIM, BAGS = 4, 128, 2048
ROW_BYTES = 4 * DIM + 4

Row = tuple[str, str]  # what was measured, and the figure


def cached(arguments: argparse.Namespace) -> Iterator[Row]:
    device = arguments.device
    for workload in WORKLOADS.values():
        in_memory = engines.TableBatched(torch_tbe, workload, "EXACT_ROWWISE_ADAGRAD", device)
        stored = SSDTableBatchedEmbeddingBags(
            workload.tables,
            cache_bytes=2**40,
            backend_type=BackendType.DRAM,
            weights_precision=workload.dtype,
            learning_rate=engines.LEARNING_RATE,
            eps=engines.EPS,
            device=device,
        )
        _cache_every_row(stored)
        gradient = torch.randn(workload.output_shape(), device=device)
        misses = stored.cache_stats().misses

        def step(module: Any, batch: Batch, gradient: Tensor = gradient) -> None:
            module(batch.indices, batch.offsets, None, None, batch.batch_sizes).backward(gradient)

        calls = {"stored": partial(step, stored), "memory": partial(step, in_memory.module)}
        times = median_seconds(calls, partial(workload.random_batch, device), device, rounds=10)
        assert stored.cache_stats().misses == misses
        ours, peer = times.values()
        figure = f"{ours / peer:.2f} ({ours * 1e3:.2f} ms / {peer * 1e3:.2f} ms)"
        yield f"step with every row cached / in memory, {workload.name}", figure
        stored.close()


@torch.no_grad()
def _cache_every_row(module: SSDTableBatchedEmbeddingBags) -> None:
    """In a random order, so that a slot says nothing of its id."""
    device = module.current_device
    tables = torch.arange(len(module.embedding_specs) + 1, device=device)
    for table, spec in enumerate(module.embedding_specs):
        for ids in torch.randperm(spec.rows, device=device).split(200_000):
            module(ids, (tables > table) * len(ids))


def _on_disk(
    directory: str, cache_bytes: int, device: torch.device
) -> SSDTableBatchedEmbeddingBags:
    specs = [(MOST_ROWS, DIM)] * TABLES
    return SSDTableBatchedEmbeddingBags(
        specs, None, None, directory, cache_bytes=cache_bytes, device=device
    )


def _hashed(ranks: Tensor) -> Tensor:
    return ranks * 0x2545F4914F6CDD1D & MOST_ROWS


def _train(module: Any, batches: Iterator[Tensor], prefetch: bool, then: Any = None) -> float:
    """The seconds that it takes. ``then`` stands for the rest of a model."""
    device = module.current_device
    start, gradient = time.perf_counter(), torch.randn(BAGS, TABLES * DIM, device=device)
    batches = (each.to(device) for each in batches)
    ids = next(batches)
    offsets = torch.arange(TABLES * BAGS + 1, device=device) * (len(ids) // (TABLES * BAGS))
    while ids is not None:
        output, ids = module(ids, offsets), next(batches, None)
        if prefetch and ids is not None:
            module.prefetch(ids, offsets)
        if then is not None:
            then(output.detach())
        output.backward(gradient)
    module.get_optimizer_step()  # waits for the device
    return time.perf_counter() - start


def _drop_from_page_cache(directory: str) -> None:
    for path in Path(directory).rglob("*.sst"):
        try:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except FileNotFoundError:  # compacted meanwhile
            continue


def prefetch(arguments: argparse.Namespace) -> Iterator[Row]:
    steps, rows = 10, 128 * BAGS
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        module = _on_disk(directory, 16 << 20, arguments.device)
        every_row = (_hashed(some.repeat(TABLES)) for some in torch.arange(rows).chunk(16))
        _train(module, every_row, True)
        module.flush()

        def run(cold: bool, ahead: bool, then: Any) -> float:
            def batches() -> Iterator[Tensor]:
                for _ in range(steps):
                    if cold:
                        _drop_from_page_cache(directory)
                    yield _hashed(torch.randint(rows, [TABLES * BAGS]))

            return _train(module, batches(), ahead, then) / steps

        weights = torch.randn(TABLES * DIM, 1024, device=arguments.device)
        for cold in (False, True):
            reading = run(cold, False, None)
            others = {
                "nothing else to do": None,
                "a dense model on the same cores": lambda x: (x @ weights).relu() @ weights.T,
                "a wait as long as the reads, as for a GPU": lambda _, s=reading: time.sleep(s),
            }
            for name, then in others.items():
                times = [[run(cold, ahead, then) for ahead in (False, True)] for _ in range(3)]
                without, ahead = torch.tensor(times).median(0).values.tolist()
                figure = f"{without / ahead:.2f} ({without * 1e3:.0f} ms / {ahead * 1e3:.0f} ms)"
                source = "disk" if cold else "page cache"
                yield f"step without prefetch / with, rows from the {source}, {name}", figure
        module.close(flush=False)


def large(arguments: argparse.Namespace) -> Iterator[Row]:
    """Half of a batch is new rows; the others are earlier ones, by Zipf's law with exponent 1."""
    new = 4 * BAGS
    steps = int(arguments.gigabytes * GB / ROW_BYTES / TABLES / new) + 1

    def batches() -> Iterator[Tensor]:
        for step in range(steps):
            known = ((step + 1) * new) ** torch.rand(TABLES, new, dtype=torch.float64) - 1
            fresh = torch.arange(step * new, (step + 1) * new).expand(TABLES, new)
            yield _hashed(torch.stack([known.long(), fresh], 2).view(-1))

    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        module = _on_disk(directory, 256 << 20, arguments.device)
        start = time.perf_counter()
        with watching_the_disk(directory, 0.25) as sizes:
            _train(module, batches(), True)
            module.flush()
        seconds, stats = time.perf_counter() - start, module.cache_stats()
        rows = sum(len(ids) for view in module.split_embedding_weights() for ids in view.ids())
        module.close()
        on_disk = bytes_on_disk(directory)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield "rows trained", f"{rows:,}, {rows * ROW_BYTES / GB:.2f} GB; {on_disk / GB:.2f} GB on disk"
    yield "peak on disk", f"{max(*sizes, on_disk) / GB:.2f} GB"
    yield "peak resident memory, torch included", f"{peak / GB:.2f} GB"
    yield "rows looked up and trained per second", f"{stats.lookups / seconds:,.0f}"
    yield "hit rate", f"{stats.hit_rate:.1%}"
    yield "rows read; rows written", f"{stats.rows_read:,}; {stats.rows_written:,}"


def rewrite(arguments: argparse.Namespace) -> Iterator[Row]:
    """The same rows are trained six times over, each time in another order."""
    ids_per_table = 8 * BAGS
    step_bytes = ids_per_table * TABLES * ROW_BYTES
    for gigabytes in (0.3, 1.6):
        steps = round(gigabytes * GB / step_bytes)
        size = steps * step_bytes
        for passes_per_flush, flushes in ((6, "at the end"), (2, "every second pass")):
            with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
                module = _on_disk(directory, 64 << 20, arguments.device)
                start = time.perf_counter()
                with watching_the_disk(directory, 0.02) as sizes:
                    for done in range(1, 7):
                        order = torch.randperm(steps * ids_per_table).chunk(steps)
                        _train(module, (_hashed(some.repeat(TABLES)) for some in order), True)
                        if done % passes_per_flush == 0:
                            module.flush()
                speed = module.cache_stats().lookups / (time.perf_counter() - start)
                module.close()
            name = f"peak on disk / rows, {size / GB:.2f} GB of rows, flush {flushes}"
            yield name, f"{max(sizes) / size:.2f}, at {speed:,.0f} rows per second"


CHECKS = {check.__name__: check for check in [cached, prefetch, large, rewrite]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="of rows, for the large check")
    arguments = checks.parse_arguments(parser, CHECKS)
    if arguments.check is None:
        checks.run_each(CHECKS, arguments)
        return
    rows = [list(row) for row in CHECKS[arguments.check](arguments)]
    print(markdown_table(["", "result"], rows), end="\n\n")


if __name__ == "__main__":
    main()
