"""Where the weights and each state lie in a stored row. docs/formats.md states the rule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._layout import Quantity

_PADDING = 4


class RowLayout:
    """``quantities`` are the weights and then the states."""

    def __init__(self, dim: int, quantities: Sequence[Quantity]) -> None:
        self.dim = dim
        self.quantities = quantities
        weights, *states = quantities
        self.spans = {weights.name: (0, dim * weights.dtype.itemsize)}
        end = _padded(dim) * weights.dtype.itemsize
        for state in sorted(states, key=lambda state: not state.per_row):
            size = state.dtype.itemsize * (1 if state.per_row else dim)
            self.spans[state.name] = (end, end + size)
            end += _padded(size) if state.per_row else size
        self.bytes = end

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

    def blank(self) -> bytes:
        """A row of zero weights whose states are at their start."""
        packed = torch.zeros(1, self.bytes, dtype=torch.uint8, device="cpu")
        for quantity in self.quantities:
            self.pack(packed, quantity, self.unpack(packed, quantity).fill_(quantity.initial_value))
        return bytes(packed[0].tolist())


def _padded(size: int) -> int:
    return -(-size // _PADDING) * _PADDING
