"""Times a flush and a checkpoint, with their peak memory, at ten times the rows and the tables.

Each case runs in a process of its own. The peer is a plain write of as many bytes, with fsync.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint  # so that its import is not timed

from tbe_bench.markdown import markdown_table
from torch_tbe import pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, Table, load_checkpoint, save_checkpoint

DIM = 256
MIB = 1 << 20
IDS_PER_STEP = 1 << 15


def resident_mebibytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) >> 10


def cost(call: Callable[[], object]) -> str:
    """Its time, and how far it raised the resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_mebibytes("VmRSS"), time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.2f} s, {resident_mebibytes('VmHWM') - before} MiB"


def write_plainly(path: Path, mebibytes: int) -> None:
    block = os.urandom(MIB)
    with path.open("wb") as file:
        file.writelines([block] * mebibytes)
        file.flush()
        os.fsync(file.fileno())


def measure(on_ssd: bool, count: int, mebibytes: int, directory: str) -> list[str]:
    rows = mebibytes * MIB // (count * DIM * 4)
    with tempfile.TemporaryDirectory(dir=directory) as name:
        folder = Path(name)
        store = {"ssd_storage_directory": folder / "tables", "cache_bytes": 64 * MIB}
        tables = [Table(f"t{table}", rows, DIM) for table in range(count)]
        bags = ShardedEmbeddingBags(tables, store if on_ssd else {})
        for ids in torch.arange(rows).split(max(IDS_PER_STEP // count, 1)):
            bags(*pack_bags([ids] * count)).sum().backward()
        costs = [
            cost(bags.flush) if on_ssd else "",
            cost(lambda: save_checkpoint({"bags": bags}, folder / "checkpoint")),
            cost(lambda: load_checkpoint({"bags": bags}, folder / "checkpoint")),
            cost(lambda: write_plainly(folder / "plain", mebibytes)).partition(",")[0],
        ]
        bags.close()
    return ["SSD" if on_ssd else "memory", f"{count:,}", f"{mebibytes:,}", *costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=100, help="in the smallest case")
    parser.add_argument("--mebibytes", type=int, default=100, help="of rows, in the smallest case")
    parser.add_argument("--directory", default="build", help="on the disk to measure")
    arguments = parser.parse_args()
    cases = [
        (on_ssd, more_tables * arguments.tables, more_rows * arguments.mebibytes)
        for on_ssd in (False, True)
        for more_tables, more_rows in [(1, 1), (1, 10), (10, 1)]
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [pool.apply(measure, (*case, arguments.directory)) for case in cases]
    header = ["rows lie in", "tables", "MiB", "flush", "save", "load", "plain write"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
