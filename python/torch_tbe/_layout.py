"""The flat buffers that hold the tables' weights and states, and the ops' description of them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._specs import TableSpec
from ._split_state import BUFFER_SUFFIXES, SplitState, split

WEIGHTS = "weights"
PREV_ITER = "prev_iter"


@dataclass(frozen=True)
class Quantity:
    """Something that every row has: its weights, or one state."""

    name: str
    dtype: torch.dtype
    per_row: bool = False
    initial_value: float = 0
    torch_name: str = ""

    def width(self, spec: TableSpec) -> int:
        return 1 if self.per_row else spec.dim

    def shape(self, spec: TableSpec) -> tuple[int, ...]:
        return (spec.rows,) if self.per_row else (spec.rows, spec.dim)

    def split(self, specs: Sequence[TableSpec]) -> SplitState:
        return split([s.rows * self.width(s) for s in specs], [s.location for s in specs])

    def buffer_name(self, spec: TableSpec) -> str:
        return f"{self.name}_{BUFFER_SUFFIXES[spec.location]}"

    def buffer_sizes(self, specs: Sequence[TableSpec]) -> dict[str, int]:
        state = self.split(specs)
        sizes = {"dev": state.dev_size, "host": state.host_size, "uvm": state.uvm_size}
        return {f"{self.name}_{suffix}": size for suffix, size in sizes.items()}

    def views(self, specs: Sequence[TableSpec], buffer: Callable[[str], Tensor]) -> list[Tensor]:
        """Each table's slice of the buffers, which ``buffer`` finds by name."""
        flat = {name: buffer(name).detach().reshape(-1) for name in buffer_names([self], specs)}
        return [
            flat[self.buffer_name(s)][offset : offset + s.rows * self.width(s)].view(self.shape(s))
            for s, offset in zip(specs, self.split(specs).offsets, strict=True)
        ]


def buffer_names(quantities: Sequence[Quantity], specs: Sequence[TableSpec]) -> list[str]:
    """The buffers in which some table lies."""
    return list(dict.fromkeys(q.buffer_name(spec) for q in quantities for spec in specs))


def describe_tables(
    specs: Sequence[TableSpec],
    quantities: Sequence[Quantity],
    buffers: Sequence[str],
    trainable: Collection[int],
) -> Tensor:
    """The ops' ``tables`` argument, for ``buffers`` passed in that order."""
    rows = [[spec.rows, spec.dim, table in trainable] for table, spec in enumerate(specs)]
    for quantity in quantities:
        for row, spec, offset in zip(rows, specs, quantity.split(specs).offsets, strict=True):
            row += [buffers.index(quantity.buffer_name(spec)), offset, quantity.width(spec)]
    return description(rows)


def description(values: Sequence[Any]) -> Tensor:
    """An int64 tensor on the host, whose shape the compiler will not tie to a batch's."""
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    # What torch._dynamo.mark_static does, without the seconds that importing it takes.
    vars(tensor)["_dynamo_static_indices"] = set(range(tensor.dim()))
    return tensor


def allocate(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised buffer, on huge pages if it is in host memory."""
    try:
        buffer = torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        if "alloc" not in str(error) and "overflow" not in str(error):
            raise
        size = format_bytes(math.prod(shape) * dtype.itemsize)
        raise torch.OutOfMemoryError(f"{name} needs {size}, more than {device} has") from error
    prefer_huge_pages(buffer)
    return buffer


def is_real(tensor: Tensor) -> bool:
    """Whether it is no fake tensor, nor another subclass."""
    return type(tensor.detach()) is Tensor


def prefer_huge_pages(buffer: Tensor) -> None:
    if is_real(buffer) and buffer.is_cpu:
        _native.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)


def format_bytes(size: int) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size} B" if power == 0 else f"{size / 1024**power:.1f} {units[power]}"
