"""Counts the warp instructions that the row kernels issue on sm_90. Needs no GPU.

The emulator runs a step of each workload. Just before a kernel runs there, some of its warps are
stepped through the compiled machine code, on the same parameters and memory. What they would
store must be what the emulator then stores, which checks the stepping.
"""

import argparse
import ctypes
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "bench"))
os.environ["TBE_BACKEND"] = "cuda-emulated"

import gpu_cache  # noqa: E402
import torch_tbe  # noqa: E402
from sass import binary  # noqa: E402
from sass.registers import Launch  # noqa: E402
from sass.warp import Warp  # noqa: E402
from tbe_bench import cuembed, engines, limits  # noqa: E402
from tbe_bench.markdown import markdown_table  # noqa: E402
from tbe_bench.workloads import GPU_WORKLOADS, Workload  # noqa: E402

CPU = torch.device("cpu")
LIBRARIES = Path(torch_tbe.__file__).parent / "lib"
ARCHITECTURE = "sm_90"
SHRINK = 128  # rows and batch alike, so that ids repeat as often as at full size
SAMPLED_WARPS = 32
ALLOWED_GROWTH = 1.1
SECTOR_BYTES = 32
LAUNCH_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class Case(NamedTuple):
    label: str
    workload: str
    optimizer: str | None  # None for forward
    recorded: float
    target: float


CASES = [
    Case("forward A, per id", "A", None, 22.0, 22),
    Case("forward B, per id", "B", None, 4.62, 5.6),
    Case("forward, one id per bag", "one-hot", None, 58.2, 85),
    Case("forward C, per id", "C", None, 32.1, 35),
    Case("backward A, per distinct row: SGD", "A", "EXACT_SGD", 87.8, 100),
    Case("rowwise Adagrad", "A", "EXACT_ROWWISE_ADAGRAD", 149, 165),
    Case("Adam", "A", "ADAM", 203, 220),
    Case("backward B, rowwise Adagrad", "B", "EXACT_ROWWISE_ADAGRAD", 62.0, 60),
]


CACHE_BATCH = 16
CACHE_KERNELS = [
    "make_cache_keys",
    "write_back_rows",
    "list_distinct_ids",
    "find_ways",
    "exchange_rows",
    "write_slots",
]
# The optimizer, the hit rate, the recorded instructions per id, and the bytes of a row with states.
CACHE_CASES = [("EXACT_SGD", 0.9, 55.7, 512), ("ADAM", 0.9, 72.5, 1536)]


class Counter:
    """Steps warps through the kernels of one library, and keeps what they issue and store."""

    def __init__(self, library: Path) -> None:
        self.library = library
        self.instructions = 0.0
        self.stores: dict[int, bytes] = {}

    def step_through(self, name: str, launch: Launch) -> None:
        program = binary.instructions(listings_by_name(self.library)[name])
        warps = launch.blocks * launch.warps_per_block
        sample = random.Random(0).sample(range(warps), min(SAMPLED_WARPS, warps))
        for number in sample:
            warp = Warp(program, launch, number).run()
            self.instructions += warp.issued.total() * warps / len(sample)
            self.stores |= warp.registers.stores

    def require_stores(self, expected: Callable[[int, int], bytes]) -> None:
        """Roots and quotients differ in their last bits, so only each word's top half counts."""
        same = [
            data[start + 2 : start + 4] == expected(address + start + 2, 2)
            for address, data in self.stores.items()
            for start in range(0, len(data), 4)
        ]
        if not same or sum(same) < 0.99 * len(same):
            sys.exit(f"the stepped warps stored {sum(same)} right words of {len(same)}")


@cache
def listings_by_name(library: Path) -> dict[str, str]:
    listings = binary.listings(binary.dump(library, ARCHITECTURE, "-sass"))
    return dict(zip(binary.demangle(listings), listings.values(), strict=True))


@cache
def emulator() -> tuple[ctypes.CDLL, dict[int, str]]:
    """The library, and the names of its functions by their address in this process."""
    path = LIBRARIES / "libtbe_emulated.so"
    library = ctypes.CDLL(str(path))
    lines = [line.split() for line in binary.run("nm", "--defined-only", str(path)).splitlines()]
    offsets = {symbol: int(offset, 16) for offset, _, symbol in lines}
    base = ctypes.cast(library.tbe_emulated_backend, ctypes.c_void_p).value
    base -= offsets["tbe_emulated_backend"]
    names = binary.demangle(offsets)
    return library, {base + at: name for at, name in zip(offsets.values(), names, strict=True)}


@contextmanager
def observing(install: Any, prototype: Any, observer: Callable[..., None]) -> Iterator[None]:
    """ctypes would only print what a callback raises, so that is raised afterwards."""
    errors = []

    def guarded(*arguments: Any) -> None:
        try:
            observer(*arguments)
        except Exception as error:
            errors.append(error)

    callback = prototype(guarded)  # must live for as long as it is installed
    install(callback)
    try:
        yield
    finally:
        install(None)
    if errors:
        raise errors[0]


def count_ours(workload: Workload, optimizer: str | None) -> float:
    library, names = emulator()
    counter = Counter(LIBRARIES / "libtbe_kernels.so")
    kernels = ("sink_rows<",) if optimizer else ("pool_rows<", "copy_rows<")

    def observe(launch: Any) -> None:
        kernel, parameters, size, blocks, threads = launch[:5]  # emulator::Launch
        if any(f"::{each}" in names[kernel] for each in kernels):
            parameters = ctypes.string_at(parameters, size)
            counter.step_through(names[kernel], Launch(parameters, blocks, (threads, 1)))

    batch = workload.random_batch(CPU)
    engine = engines.TableBatched(torch_tbe, workload, optimizer or "EXACT_SGD", CPU)
    with observing(library.tbe_emulator_observe_launches, LAUNCH_OBSERVER, observe):
        output = engine.lookup(batch)
        if optimizer:
            output.backward(torch.randn_like(output))
    counter.require_stores(ctypes.string_at)
    rows = limits.distinct_ids(batch) if optimizer else batch.table_ids
    return counter.instructions / sum(map(len, rows))


class CacheCounts(NamedTuple):
    instructions: dict[str, float]  # per id, by kernel
    hit_rate: float
    bytes_per_miss: tuple[float, float]  # over the link, in sectors: to the device, and back


def count_cache(optimizer: str, hit_rate: float) -> CacheCounts:
    """One lookup of bench/gpu_cache.py, whose cache is full of changed rows."""
    library, names = emulator()
    workload = gpu_cache.Workload(CACHE_BATCH, CPU)
    module = workload.module(
        torch_tbe.OptimType[optimizer], torch_tbe.EmbeddingLocation.MANAGED_CACHING
    )
    host_arrays = [
        b.as_subclass(torch.Tensor) for n, b in module.named_buffers() if n.endswith("_uvm")
    ]
    spans = [(each.data_ptr(), each.nbytes) for each in host_arrays]
    for ids in [*workload.batches(0, 5), *workload.batches(1, 2)]:
        module(ids, workload.offsets)
    counters = {kernel: Counter(LIBRARIES / "libtbe_kernels.so") for kernel in CACHE_KERNELS}
    unchecked: list[Counter] = []

    def observe(launch: Any) -> None:
        kernel, parameters, size, blocks, threads = launch[:5]  # emulator::Launch
        while unchecked:  # before this kernel overwrites what the last one has stored
            unchecked.pop().require_stores(ctypes.string_at)
        for each in (each for each in CACHE_KERNELS if f"::{each}" in names[kernel]):
            given = Launch(ctypes.string_at(parameters, size), blocks, (threads, 1))
            counters[each].step_through(names[kernel], given)
            unchecked.extend([counters[each]] * (each in ("find_ways", "exchange_rows")))

    batches, before = workload.batches(hit_rate, 1 + len(spans)), module.cache_stats().misses
    with observing(library.tbe_emulator_observe_launches, LAUNCH_OBSERVER, observe):
        module(ids := next(batches), workload.offsets)
    counted_rate = 1 - (module.cache_stats().misses - before) / len(ids)

    traffic = torch.zeros(2)
    for (address, size), ids in zip(spans, batches, strict=True):
        before, sectors = module.cache_stats().misses, (ctypes.c_int64 * 8)()  # emulator::Counters
        library.tbe_emulator_start_counting(ctypes.c_void_p(address), ctypes.c_size_t(size))
        module(ids, workload.offsets)
        library.tbe_emulator_stop_counting(sectors)
        traffic += torch.tensor(sectors[:2]) * SECTOR_BYTES / (module.cache_stats().misses - before)
    per_id = {kernel: counter.instructions / len(ids) for kernel, counter in counters.items()}
    return CacheCounts(per_id, counted_rate, tuple(traffic.tolist()))


def report_cache() -> list[str]:
    """Prints the counts, and returns what has grown."""
    rows, problems = [], []
    for optimizer, hit_rate, recorded, row_bytes in CACHE_CASES:
        torch.manual_seed(0)
        instructions, counted_rate, link = count_cache(optimizer, hit_rate)
        total, label = sum(instructions.values()), f"{optimizer}, {counted_rate:.0%} hits"
        counts = [f"{n:.3g}" for n in [*instructions.values(), total, recorded]]
        rows.append([label, *counts, *(f"{n:.0f}" for n in link), str(row_bytes)])
        if total >= ALLOWED_GROWTH * recorded:
            problems.append(f"the cache with {label} grew from {recorded:g} to {total:.3g}")
        if max(link) > row_bytes + 0.5:
            problems.append(f"the cache with {label} moves {max(link):.0f} bytes for a miss")
    heading = ["", *CACHE_KERNELS, "all", "recorded", "bytes in", "bytes out", "of a row"]
    print("\n## The cache: warp instructions per id, and bytes over the link per miss\n")
    print(f"CUB's sort and scan are not counted.\n\n{markdown_table(heading, rows)}")
    return problems


def count_cuembed(workload: Workload, checkout: Path) -> float:
    """Its launch code runs against the recording stand-in for the CUDA runtime."""
    path = ROOT / "build/bench/libcuembed_recorded.so"
    recorder = str(ROOT / "test/cuda_recorder/recorder.cpp")
    flags = [f"-arch={ARCHITECTURE}", "-cudart=none", "-Xlinker=-Bsymbolic", recorder]
    cuembed.build(checkout, path, *flags)
    attributes = binary.attributes(binary.dump(path, ARCHITECTURE, "-elf"))
    counter = Counter(path)

    def observe(symbol: bytes, arguments: Any, blocks: int, width: int, height: int) -> None:
        parameters = b""
        for i, (offset, size) in enumerate(binary.parameter_places(attributes[symbol.decode()])):
            parameters = parameters.ljust(offset, b"\0") + ctypes.string_at(arguments[i], size)
        (name,) = binary.demangle([symbol.decode()])
        counter.step_through(name, Launch(parameters, blocks, (width, height)))

    peer, batch = cuembed.CuEmbed(path, workload, CPU), workload.random_batch(CPU)
    prototype = ctypes.CFUNCTYPE(
        None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), *[ctypes.c_int] * 3
    )
    with observing(ctypes.CDLL(str(path)).tbe_recorder_observe_launches, prototype, observe):
        output = peer.forward(peer.shifted_ids(batch), batch.offsets)
    ours = engines.TableBatched(torch_tbe, workload, "EXACT_SGD", CPU).forward(batch)
    expected = torch.cat(ours.chunk(len(workload.tables), 1)).to(output.dtype)
    shift = expected.data_ptr() - output.data_ptr()
    counter.require_stores(lambda address, size: ctypes.string_at(address + shift, size))
    return counter.instructions / len(batch.indices)


def shrunk(workload: Workload) -> Workload:
    tables = tuple((rows // SHRINK, dim) for rows, dim in workload.tables)
    return replace(workload, tables=tables, batch=workload.batch // SHRINK)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuembed", type=Path, help="a checkout of cuEmbed, to count it too")
    parser.add_argument("--check", action="store_true", help="fail if a count grew by a tenth")
    arguments = parser.parse_args()

    rows, problems = [], []
    for case in CASES:
        torch.manual_seed(0)
        workload = shrunk(GPU_WORKLOADS[case.workload])
        count, peer = count_ours(workload, case.optimizer), ""
        # cuEmbed's sequence kernel shares indices across a block; only single warps are stepped.
        if arguments.cuembed and case.optimizer is None and not workload.is_sequence:
            peer = f"{count_cuembed(workload, arguments.cuembed):.3g}"
        rows.append([case.label, f"{count:.3g}", f"{case.recorded:g}", peer, f"{case.target:g}"])
        if count >= ALLOWED_GROWTH * case.recorded:
            problems.append(f"{case.label} grew from {case.recorded:g} to {count:.3g}")

    print(f"## Warp instructions on {ARCHITECTURE}\n\n{__doc__.split(chr(10), 2)[2]}")
    print(markdown_table(["", "counted", "recorded", "cuEmbed", "target"], rows))
    problems += report_cache()
    for problem in problems if arguments.check else []:
        print(f"error: {problem}", file=sys.stderr)
    return arguments.check and bool(problems)


if __name__ == "__main__":
    sys.exit(main())
