"""Prints what the compiler made of each CUDA kernel, as Markdown. Needs no GPU.

With --check it fails unless our kernels stay out of local memory and have no MATCH instruction, and
those that move rows (their names end in `_rows`) have 128-bit global loads.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))

from sass.binary import attributes, demangle, dump, listings, sections
from tbe_bench.markdown import markdown_table

# Forward's kernels for odd 16-bit tables, whose vectors have 8 bytes: Vectors::kNarrow.
NARROW_HALVES = re.compile(r"Float16, .*Vectors\)1>")

# The binary does not say how a kernel is launched.
DEFAULT_BLOCK_THREADS = 128  # for a kernel without __launch_bounds__
DYNAMIC_SHARED_BYTES = {"sink_rows": 8192, "sum_chunks_of_rows": 2048}  # without staged gradients

# NVIDIA's occupancy rules (cuda_occupancy.h), where all of ARCHITECTURES agree.
WARP_THREADS = 32
PARTITIONS = 4  # of a multiprocessor, each with its own registers
PARTITION_REGISTERS = 16384
REGISTER_GRANULARITY = 256  # per warp
SHARED_GRANULARITY = 128
RESERVED_SHARED_BYTES = 1024  # per block, for the driver


@dataclass(frozen=True)
class Architecture:
    """The limits of one multiprocessor."""

    max_warps: int
    max_blocks: int
    shared_kib: int
    # Whether the binary counts the driver's bytes into a kernel's shared memory, if it has any.
    lists_reserved_shared: bool


ARCHITECTURES = {
    "sm_80": Architecture(64, 32, 164, lists_reserved_shared=False),
    "sm_86": Architecture(48, 16, 100, lists_reserved_shared=False),
    "sm_89": Architecture(48, 24, 100, lists_reserved_shared=False),
    "sm_90": Architecture(64, 32, 228, lists_reserved_shared=True),
    "sm_100": Architecture(64, 32, 228, lists_reserved_shared=True),
}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def occupancy(arch: Architecture, threads: int, registers: int, shared_bytes: int) -> float:
    """The share of a multiprocessor's warps that blocks with these needs can fill."""
    block_warps = round_up(threads, WARP_THREADS) // WARP_THREADS
    warp_registers = round_up(registers * WARP_THREADS, REGISTER_GRANULARITY)
    block_shared = round_up(shared_bytes + RESERVED_SHARED_BYTES, SHARED_GRANULARITY)
    blocks = min(
        arch.max_blocks,
        arch.max_warps // block_warps,
        PARTITION_REGISTERS // warp_registers * PARTITIONS // block_warps,
        arch.shared_kib * 1024 // block_shared,
    )
    return blocks * block_warps / arch.max_warps


@dataclass(frozen=True)
class Kernel:
    name: str  # demangled, without parameters
    arch: Architecture
    threads: int
    registers: int
    stack_bytes: int  # spilled registers lie here too
    local_bytes: int
    local_accesses: int  # instructions: spills, and arrays that are indexed at run time
    static_shared_bytes: int
    wide_loads: int  # instructions that load 128 bits from global memory
    matches: int  # the compiler adds one where it cannot see the mask of a shuffle

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("tbe::")

    @property
    def short_name(self) -> str:
        return re.sub(r"(\w+|\(anonymous namespace\))::", "", self.name).replace(" >", ">")

    @property
    def base_name(self) -> str:
        return self.short_name.partition("<")[0]

    @property
    def moves_rows(self) -> bool:
        return self.is_ours and self.base_name.endswith("_rows")

    @property
    def dynamic_shared_bytes(self) -> int:
        return DYNAMIC_SHARED_BYTES.get(self.base_name, 0)

    @property
    def occupancy(self) -> float:
        shared_bytes = self.static_shared_bytes + self.dynamic_shared_bytes
        return occupancy(self.arch, self.threads, self.registers, shared_bytes)


def launch_bound(info: str) -> int:
    match = re.search(r"EIATTR_MAX_THREADS\s+Format:\s+\w+\s+Value:\s+(\w+) (\w+) (\w+)", info)
    if match is None:
        return DEFAULT_BLOCK_THREADS
    x, y, z = (int(extent, 16) for extent in match.groups())
    return x * y * z


def count_instructions(sass: str, opcode: str) -> int:
    return len(re.findall(rf"/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?{opcode}\b", sass))


def parse_kernels(arch: Architecture, usage: str, elf: str, sass: str) -> list[Kernel]:
    """Joins what cuobjdump prints for -res-usage, -elf and -sass."""
    usages = sections(usage, r" Function (\S+):")
    infos, code = attributes(elf), listings(sass)
    reserved = RESERVED_SHARED_BYTES if arch.lists_reserved_shared else 0

    kernels = []
    for symbol, name in zip(usages, demangle(usages), strict=True):
        first_line = usages[symbol].strip().partition("\n")[0]
        used = {key: int(amount) for key, amount in re.findall(r"(\w+):(\d+)", first_line)}
        kernels.append(
            Kernel(
                name=name,
                arch=arch,
                threads=launch_bound(infos[symbol]),
                registers=used["REG"],
                stack_bytes=used["STACK"],
                local_bytes=used["LOCAL"],
                local_accesses=count_instructions(code[symbol], "(?:LDL|STL)"),
                static_shared_bytes=max(used["SHARED"] - reserved, 0),
                wide_loads=count_instructions(code[symbol], r"LDG(?:\.\w+)*\.128"),
                matches=count_instructions(code[symbol], "MATCH"),
            )
        )
    return kernels


def read_kernels(binaries: Iterable[Path], arch_name: str) -> list[Kernel]:
    kernels: set[Kernel] = set()  # several objects may instantiate the same template
    for binary in binaries:
        usage, elf, sass = (
            dump(binary, arch_name, what) for what in ("-res-usage", "-elf", "-sass")
        )
        kernels.update(parse_kernels(ARCHITECTURES[arch_name], usage, elf, sass))
    return sorted(kernels, key=lambda kernel: (kernel.short_name, kernel.name))


def find_problems(kernels: Sequence[Kernel]) -> list[str]:
    problems = []
    for kernel in kernels:
        if kernel.is_ours and (kernel.stack_bytes or kernel.local_bytes or kernel.local_accesses):
            problems.append(f"{kernel.short_name} spills or uses local memory")
        if kernel.moves_rows and kernel.wide_loads == 0 and not NARROW_HALVES.search(kernel.name):
            problems.append(f"{kernel.short_name} has no 128-bit global load")
        if kernel.is_ours and kernel.matches:
            problems.append(f"{kernel.short_name} has a MATCH instruction")
    if not any(kernel.moves_rows for kernel in kernels):
        problems.append("found no kernel whose name ends in _rows")
    return problems


def cells(kernel: Kernel) -> dict[str, object]:
    # The template arguments of CUB's kernels run to hundreds of characters.
    name = kernel.short_name if kernel.is_ours else kernel.base_name
    return {
        "kernel": f"`{name}`",
        "threads": kernel.threads,
        "registers": kernel.registers,
        "stack and spills (B)": kernel.stack_bytes,
        "local (B)": kernel.local_bytes,
        "LDL/STL": kernel.local_accesses,
        "static shared (B)": kernel.static_shared_bytes,
        "dynamic shared (B)": kernel.dynamic_shared_bytes,
        "occupancy": f"{kernel.occupancy:.0%}",
        "128-bit loads": kernel.wide_loads,
        "MATCH": kernel.matches,
    }


def format_table(kernels: Sequence[Kernel]) -> str:
    if not kernels:
        return "None."
    return markdown_table(list(cells(kernels[0])), [cells(each).values() for each in kernels])


def format_report(kernels: Sequence[Kernel], arch_name: str) -> str:
    ours = format_table([kernel for kernel in kernels if kernel.is_ours])
    others = format_table([kernel for kernel in kernels if not kernel.is_ours])
    return f"## Kernels on {arch_name}\n\n{ours}\n\n## CUB's kernels (not judged)\n\n{others}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", nargs="+", type=Path, help="libraries or object files")
    parser.add_argument("--arch", default="sm_90", choices=ARCHITECTURES)
    parser.add_argument("--check", action="store_true", help="fail if a kernel misses its targets")
    args = parser.parse_args()

    kernels = read_kernels(args.binaries, args.arch)
    print(format_report(kernels, args.arch))
    problems = find_problems(kernels) if args.check else []
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
