"""What cuobjdump says about the kernels in a library or object file."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str  # the predicate that it runs under
    opcode: str
    modifiers: list[str]
    operands: list[str]


def run(*command: str, stdin: str = "") -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed: {result.stderr.strip()}")
    return result.stdout


def find_tool(name: str) -> str:
    """Prefers the copy in NVIDIA's wheels to one on PATH."""
    for packages in sys.path:
        for tool in sorted(Path(packages).glob(f"nvidia/*/bin/{name}")):
            return str(tool)
    return shutil.which(name) or sys.exit(f"{name} is neither in a wheel of NVIDIA's nor on PATH")


def dump(binary: Path, architecture: str, what: str) -> str:
    # cuobjdump runs nvdisasm, which it finds beside itself or on PATH.
    return run(find_tool("cuobjdump"), "-arch", architecture, what, str(binary))


def demangle(symbols: Iterable[str]) -> list[str]:
    """Names without their parameters."""
    return run(find_tool("c++filt"), "--no-params", stdin="\n".join(symbols)).splitlines()


def sections(text: str, heading: str) -> dict[str, str]:
    """The text under each line that matches `heading`, by the symbol that it captures."""
    parts = re.split(f"^{heading}$", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def listings(sass: str) -> dict[str, str]:
    """Each kernel's part of what -sass prints, by its symbol."""
    return sections(sass, r"\s*Function : (\S+)")


def attributes(elf: str) -> dict[str, str]:
    """Each kernel's part of what -elf prints, by its symbol."""
    return sections(elf, r"\.nv\.info\.(\S+)")


def parameter_places(attributes: str) -> list[tuple[int, int]]:
    """The offset and size of each parameter of a kernel, in order."""
    found = re.findall(r"Offset\s+: (\w+)\s+Size\s+: (\w+)", attributes)
    return sorted((int(offset, 16), int(size, 16)) for offset, size in found)


def instructions(listing: str) -> dict[int, Instruction]:
    """By address."""
    program = {}
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@(\S+)\s+)?([\w.]+)([^;]*);"
    for address, guard, name, operands in re.findall(pattern, listing):
        opcode, *modifiers = name.split(".")
        parts = re.split(r"[,\s]+", operands.replace(".reuse", "").strip())
        program[int(address, 16)] = Instruction(guard or "PT", opcode, modifiers, parts)
    return program
