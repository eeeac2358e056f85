"""A message as blocks: rank after rank, and for each rank a block from each of some arrays."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._ops.exchange import new_message


class Blocks:
    """``sizes`` has a number for each array and rank. The blocks of ``rank`` are left out."""

    def __init__(self, sizes: Sequence[Sequence[int]], rank: int) -> None:
        self._rank = rank
        self.sizes = [[*each[:rank], 0, *each[rank + 1 :]] for each in sizes]
        self.per_array = list(map(sum, self.sizes))
        self.per_rank = list(map(sum, zip(*self.sizes, strict=True)))
        self.total = sum(self.per_array)

    def _in_order(self) -> list[int]:
        return [size for of_rank in zip(*self.sizes, strict=True) for size in of_rank]

    def starts(self, own: Sequence[int]) -> list[int]:
        """Where each array's block for each rank starts in the message, in one list.

        ``own`` has the starts to list for the blocks that are left out, which lie elsewhere.
        """
        count = len(self.sizes)
        starts = [*accumulate(self._in_order(), initial=0)][:-1]
        starts[self._rank * count : (self._rank + 1) * count] = own
        return [start for array in range(count) for start in starts[array::count]]

    def view_of(self, arrays: Sequence[Tensor]) -> Tensor | None:
        """The message itself, if only one array has blocks. They are the start of that array."""
        if self.total not in self.per_array:
            return None
        return arrays[self.per_array.index(self.total)][: self.total]

    def join(self, blocks: Sequence[Sequence[Tensor]]) -> Tensor:
        """The message, from each array's block for each rank."""
        by_rank = enumerate(zip(*blocks, strict=True))
        pieces = [block for rank, own in by_rank if rank != self._rank for block in own]
        message = new_message(blocks[0][0], self.total)
        return torch.cat(pieces, out=message) if pieces else message

    def split(self, message: Tensor) -> list[list[Tensor]]:
        """The reverse. The blocks that are left out are empty."""
        pieces, count = message.split_with_sizes(self._in_order()), len(self.sizes)
        return [list(pieces[array::count]) for array in range(count)]
