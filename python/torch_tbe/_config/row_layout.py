"""Where the weights and each state lie in a stored row. docs/formats.md states the rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .quantity import Quantity

_PADDING = 4


@dataclass(frozen=True)
class RowLayout:
    dim: int
    quantities: Sequence[Quantity]
    spans: dict[str, tuple[int, int]]  # each quantity's first byte, and the one after its last
    bytes: int

    @classmethod
    def of(cls, dim: int, quantities: Sequence[Quantity]) -> "RowLayout":
        """``quantities`` are the weights and then the states."""
        weights, *states = quantities
        spans = {weights.name: (0, dim * weights.dtype.itemsize)}
        end = _padded(dim) * weights.dtype.itemsize
        for state in sorted(states, key=lambda state: not state.per_row):
            size = state.dtype.itemsize * (1 if state.per_row else dim)
            spans[state.name] = (end, end + size)
            end += _padded(size) if state.per_row else size
        return cls(dim, quantities, spans, end)

    def columns(self, arrays: Sequence[Tensor]) -> list[tuple[int, int, int]]:
        """How the native code finds rows in contiguous host arrays, one for each quantity."""
        spans = [self.spans[quantity.name] for quantity in self.quantities]
        return [(a.data_ptr(), end - at, at) for a, (at, end) in zip(arrays, spans, strict=True)]

    def unpack(self, packed: Tensor, quantity: Quantity) -> Tensor:
        """A copy of one quantity of the uint8 rows ``packed``."""
        shape = [len(packed)] if quantity.per_row else [len(packed), self.dim]
        values = packed.new_empty(shape, dtype=quantity.dtype)
        self._as_bytes(values, quantity).copy_(packed[:, slice(*self.spans[quantity.name])])
        return values

    def pack(self, packed: Tensor, quantity: Quantity, values: Tensor) -> None:
        packed[:, slice(*self.spans[quantity.name])] = self._as_bytes(values.contiguous(), quantity)

    def _as_bytes(self, values: Tensor, quantity: Quantity) -> Tensor:
        begin, end = self.spans[quantity.name]
        flat = values.as_strided([values.numel()], [1])
        return flat.view(torch.uint8).view(len(values), end - begin)

    def blank(self) -> Tensor:
        """A packed row of zero weights whose states are at their start."""
        packed = torch.zeros(1, self.bytes, dtype=torch.uint8, device="cpu")
        for quantity in self.quantities:
            self.pack(packed, quantity, self.unpack(packed, quantity).fill_(quantity.initial_value))
        return packed[0]


def _padded(size: int) -> int:
    return -(-size // _PADDING) * _PADDING
