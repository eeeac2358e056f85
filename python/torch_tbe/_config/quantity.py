"""What every row has, its weights and its states, and the flat buffers that hold them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .specs import TableSpec
from .split_state import BUFFER_SUFFIXES, SplitState, split

WEIGHTS = "weights"


@dataclass(frozen=True)
class Quantity:
    """The weights, or one state. It has a value for each element of a row, or one ``per_row``."""

    name: str
    dtype: torch.dtype
    per_row: bool = False
    initial_value: float = 0
    torch_name: str = ""

    def width(self, spec: TableSpec) -> int:
        return 1 if self.per_row else spec.dim

    def shape(self, spec: TableSpec) -> tuple[int, ...]:
        return (spec.most_rows,) if self.per_row else (spec.most_rows, spec.dim)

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


# The step of each row's last update, or 0. Only tables under global weight decay have it.
PREV_ITER = Quantity("prev_iter", torch.int64, per_row=True, torch_name="prev_iter")

# What ends a hashed table's row. The host keeps them, and no kernel sees them: src/cache/usage.h.
COUNT = Quantity("count", torch.int64, per_row=True)
STAMP = Quantity("stamp", torch.int64, per_row=True)


def buffer_names(quantities: Sequence[Quantity], specs: Sequence[TableSpec]) -> list[str]:
    """The buffers in which some table lies."""
    return list(dict.fromkeys(q.buffer_name(spec) for q in quantities for spec in specs))


def is_managed(buffer_name: str) -> bool:
    """Whether that buffer lies in host memory even when the module is on a GPU."""
    return buffer_name.endswith("_uvm")
