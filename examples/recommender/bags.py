"""Lists of ids of varying length, as tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bags:
    """Bag `b` is `ids[starts[b] : starts[b] + lengths[b]]`. Bags may overlap."""

    ids: Tensor
    starts: Tensor
    lengths: Tensor

    @staticmethod
    def of_one(ids: Tensor) -> Bags:
        return Bags(ids, torch.arange(len(ids), device=ids.device), torch.ones_like(ids))

    @staticmethod
    def from_lists(lists: Sequence[Sequence[int]]) -> Bags:
        ids = torch.tensor([id_ for bag in lists for id_ in bag], dtype=torch.int64)
        lengths = torch.tensor([len(bag) for bag in lists], dtype=torch.int64)
        return Bags(ids, lengths.cumsum(0) - lengths, lengths)

    @staticmethod
    def concatenate(parts: Sequence[Bags]) -> Bags:
        starts, ids_before = [], 0
        for part in parts:
            starts.append(part.starts + ids_before)
            ids_before += len(part.ids)
        ids = torch.cat([part.ids for part in parts])
        return Bags(ids, torch.cat(starts), torch.cat([part.lengths for part in parts]))

    def to(self, device: torch.device) -> Bags:
        return Bags(self.ids.to(device), self.starts.to(device), self.lengths.to(device))

    def __getitem__(self, chosen: Tensor) -> Bags:
        return Bags(self.ids, self.starts[chosen], self.lengths[chosen])

    def packed(self) -> tuple[Tensor, Tensor]:
        """The bags end to end, as the `indices` and `offsets` of a lookup."""
        offsets = torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])
        shifts = (self.starts - offsets[:-1]).repeat_interleave(self.lengths)
        return self.ids[torch.arange(len(shifts), device=shifts.device) + shifts], offsets
