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
    prototype = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
    with observing(library.tbe_emulator_observe_launches, prototype, observe):
        output = engine.lookup(batch)
        if optimizer:
            output.backward(torch.randn_like(output))
    counter.require_stores(ctypes.string_at)
    rows = limits.distinct_ids(batch) if optimizer else batch.table_ids
    return counter.instructions / sum(map(len, rows))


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
    for problem in problems if arguments.check else []:
        print(f"error: {problem}", file=sys.stderr)
    return arguments.check and bool(problems)


if __name__ == "__main__":
    sys.exit(main())
