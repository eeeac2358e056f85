"""Where the weights and each state lie in a stored row. docs/formats.md states the rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .quantity import COUNT, STAMP, Quantity

_PADDING = 4
USAGE_BYTES = COUNT.dtype.itemsize + STAMP.dtype.itemsize


@dataclass(frozen=True)
class RowLayout:
    dim: int
    quantities: Sequence[Quantity]
    spans: dict[str, tuple[int, int]]  # each quantity's first byte, and the one after its last
    bytes: int

    @classmethod
    def of(cls, dim: int, quantities: Sequence[Quantity], is_hashed: bool = False) -> "RowLayout":
        """``quantities`` are the weights and then the states. A counter has a ``dim`` of 0."""
        if dim == 0:
            return cls(0, [], _usage_spans(0), USAGE_BYTES)
        weights, *states = quantities
        spans = {weights.name: (0, dim * weights.dtype.itemsize)}
        end = _padded(dim) * weights.dtype.itemsize
        for state in sorted(states, key=lambda state: not state.per_row):
            size = state.dtype.itemsize * (1 if state.per_row else dim)
            spans[state.name] = (end, end + size)
            end += _padded(size) if state.per_row else size
        if is_hashed:
            return cls(dim, quantities, spans | _usage_spans(end), end + USAGE_BYTES)
        return cls(dim, quantities, spans, end)

    @property
    def has_usage(self) -> bool:
        return STAMP.name in self.spans

    def sizes_and_offsets(self) -> list[tuple[int, int]]:
        """Of each quantity, in bytes."""
        spans = [self.spans[quantity.name] for quantity in self.quantities]
        return [(end - begin, begin) for begin, end in spans]

    def columns(self, arrays: Sequence[Tensor]) -> list[tuple[int, int, int]]:
        """How the native code finds rows in contiguous host arrays, one for each quantity."""
        pairs = zip(arrays, self.sizes_and_offsets(), strict=True)
        return [(array.data_ptr(), *span) for array, span in pairs]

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


def _usage_spans(begin: int) -> dict[str, tuple[int, int]]:
    middle = begin + COUNT.dtype.itemsize
    return {COUNT.name: (begin, middle), STAMP.name: (middle, begin + USAGE_BYTES)}


def _padded(size: int) -> int:
    return -(-size // _PADDING) * _PADDING
