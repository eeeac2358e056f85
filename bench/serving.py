"""Times served tables against FBGEMM's inference module and torch's quantised embedding_bag.

It also measures loading, exporting, following the trainer and retrieval. All of it is on the CPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tbe_bench import checks, inference_engines
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds
from tbe_bench.workloads import WORKLOADS, Workload
from torch_tbe import EmbeddingTables, Table

CPU = torch.device("cpu")
DTYPES = ["int8", "int4", "int2"]
PEERS = ["FBGEMM", "torch"]


def time_lookups(workload: Workload, dtype: str, folder: Path, rounds: int) -> dict[str, float]:
    engines = inference_engines.make_engines(workload, dtype, folder / "tables")
    make_batch = partial(inference_engines.Inputs.draw, workload)
    inference_engines.require_same_outputs(engines, make_batch())
    with torch.inference_mode():
        return median_seconds(engines, make_batch, CPU, rounds)


def throughput(folder: Path, arguments: argparse.Namespace) -> None:
    for dtype in arguments.dtypes:
        rows, ratios = [], {"ours": [], "mapped": []}
        for name in arguments.workloads:
            seconds = time_lookups(WORKLOADS[name], dtype, folder, arguments.rounds)
            for ours, own in ratios.items():
                own.append(min(seconds[peer] for peer in PEERS) / seconds[ours])
            times = [f"{1e3 * each:.3f}" for each in seconds.values()]
            rows.append([name, *times, *(f"{own[-1]:.2f}" for own in ratios.values())])
        means = [f"{statistics.geometric_mean(own):.2f}" for own in ratios.values()]
        rows.append(["geometric mean", *[""] * len(seconds), *means])
        header = [dtype, *(f"{each}, ms" for each in seconds), "faster peer / ours", "/ mapped"]
        print(markdown_table(header, rows), end="\n\n", flush=True)


def latency(folder: Path, arguments: argparse.Namespace) -> None:
    rows = []
    for name in "one-hot", "multi-hot", "mixed":
        for dtype in arguments.dtypes:
            seconds = time_lookups(replace(WORKLOADS[name], batch=1), dtype, folder, 300)
            rows.append([f"{name}, {dtype}", *(f"{1e6 * each:.1f}" for each in seconds.values())])
    print(markdown_table(["one sample", *(f"{each}, µs" for each in seconds)], rows), end="\n\n")


LOAD = """
import re, sys, time
from torch_tbe import serving

def private_kib():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

serving.load(sys.argv[1])({"t": [0]})  # torch starts up
before, start = private_kib(), time.perf_counter()
served = serving.load(sys.argv[2])
loaded = time.perf_counter()
served({"t": [1234]})
print(loaded - start, time.perf_counter() - loaded, private_kib() - before)
"""


def loading(folder: Path, arguments: argparse.Namespace) -> None:
    """Each load is in a process of its own. The file is in the page cache."""
    EmbeddingTables([Table("t", 1, 64)]).for_inference("int8", path=folder / "tiny")
    rows = []
    for is_hashed in False, True:
        for count in 2_000_000, 20_000_000:
            tables = filled(count, 16 if is_hashed else 64, is_hashed)
            size = tables.for_inference("int8", path=folder / "tables").nbytes
            del tables
            command = [sys.executable, "-c", LOAD, folder / "tiny", folder / "tables"]
            runs = [map(float, subprocess.check_output(command).split()) for _ in range(5)]
            load, first, private = map(statistics.median, zip(*runs, strict=True))
            name = f"{count:,} {'hashed ' * is_hashed}rows"
            rows.append(
                [
                    name,
                    f"{size / 1e6:.0f}",
                    f"{1e3 * load:.2f}",
                    f"{1e3 * first:.2f}",
                    f"{private:.0f}",
                ]
            )
    header = ["table", "file, MB", "load, ms", "first lookup, ms", "private memory, KiB"]
    print(markdown_table(header, rows), end="\n\n")


def filled(count: int, dim: int, is_hashed: bool, **options: object) -> EmbeddingTables:
    tables = EmbeddingTables(
        [Table("t", None if is_hashed else count, dim)], update_on="backward", **options
    )
    for ids in torch.arange(count if is_hashed else 0).split(1 << 18):
        tables({"t": ids})["t"].sum().backward()
    return tables


def seconds_of(call: partial) -> str:
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.3f}"


def following(folder: Path, arguments: argparse.Namespace) -> None:
    """4M rows of dim 64 as int8, of which each of ten files changes about 1%."""
    rows, count, file = [], 4_000_000, folder / "changes"
    for is_hashed in False, True:
        tables = filled(count, 64, is_hashed, track_changes=True)
        export = seconds_of(partial(tables.for_inference, "int8"))
        served = tables.for_inference("int8")
        for _ in range(10):
            tables({"t": torch.randint(count, [count // 100])})["t"].sum().backward()
            save = seconds_of(partial(tables.save_changes, file, served.version, "int8"))
            apply = seconds_of(partial(served.apply_changes, file))
        calls = {"changed": served, "fresh": (fresh := tables.for_inference("int8"))}
        lookups = median_seconds(calls, lambda: {"t": torch.randint(count, [16384, 20])}, CPU, 10)
        best = [
            seconds_of(partial(fresh.topk, "t", torch.randn(queries, 64), 10))
            for queries in (1, 256)
        ]
        times = [f"{1e3 * each:.2f}" for each in lookups.values()]
        rows.append(["hashed" if is_hashed else "static", export, save, apply, *times, *best])
    header = [
        "table",
        "export, s",
        "save_changes, s",
        "apply_changes, s",
        "lookup after changes, ms",
    ]
    header += ["fresh, ms", "top 10 of 1 query, s", "of 256, s"]
    print(markdown_table(header, rows), end="\n\n")


CHECKS = {each.__name__: each for each in (throughput, latency, loading, following)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=10)
    arguments = checks.parse_arguments(parser, CHECKS)
    if arguments.device != CPU:
        parser.error("this benchmark is for --device cpu")
    if arguments.check is None:
        checks.run_each(CHECKS, arguments)
        return
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        CHECKS[arguments.check](Path(folder), arguments)


if __name__ == "__main__":
    main()
