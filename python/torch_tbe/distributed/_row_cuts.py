"""Cuts a batch for row-wise shards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _library
from .._enums import BoundsCheckMode, PoolingMode
from .._layout import allocate, description
from ._batch import Batch
from ._channels import Channel, Cut, Part
from ._placements import hashed_shards, rows_per_block

# Up to here, a pass for each bit of the shard's number beats torch.sort on the CPU.
_MAX_SHARDS_BY_BITS = 8


def cut_by_rows(channel: Channel, batch: Batch, id_type: torch.dtype) -> Cut:
    """In the way that makes fewer rows travel. Shards just see bags, so ranks need not agree."""
    first, end = channel.features.start, channel.features.stop
    ids = batch.id_bounds[end] - batch.id_bounds[first]
    partial_sums = (batch.bag_bounds[end] - batch.bag_bounds[first]) * len(channel.ranks)
    is_sparse = channel.is_sequence or (channel.has_one_dim and ids < partial_sums)
    return (_SingleRows if is_sparse else _PartialSums)(channel, batch, id_type)


class _RowCut(Cut):
    """Every id goes to the one shard that holds its row."""

    def _sort(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's shard; and the ids as their shards know them, shard after shard."""
        count = len(self.channel.ranks)
        if self.channel.on_ssd:
            shards = hashed_shards(ids, count)
        else:
            sizes = [rows_per_block(table.rows, count) for table in self.channel.tables]
            size = self._for_each_id(ids.new_tensor(sizes))
            shards = ids.div(size, rounding_mode="trunc").clamp_(min=0)  # padding goes to the first
            ids = ids - shards * size
        self._places = _sorted_places(shards, count)
        return shards, self._sorted(ids)

    def _for_each_id(self, per_feature: Tensor) -> Tensor:
        counts = per_feature.new_tensor(self._id_counts)
        return per_feature.repeat_interleave(counts, output_size=sum(self._id_counts))

    def _sorted(self, values: Tensor) -> Tensor:
        return torch.empty_like(values).scatter_(0, self._places, values)

    def _count(self, shards: Tensor, classes: Tensor, class_count: int) -> Tensor:
        """How many ids of each class each shard gets."""
        shard_count = len(self.channel.ranks)
        keys = torch.add(classes.long(), shards, alpha=class_count)
        return keys.bincount(minlength=shard_count * class_count).view(shard_count, class_count)

    def divide_per_id(self, values: Tensor) -> Sequence[Tensor]:
        return self._sorted(values).split_with_sizes([len(part.ids) for part in self.parts])

    def join_per_id(self, shares: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(shares)).gather(0, self._places)


class _PartialSums(_RowCut):
    """Every shard answers with its partial sum of every bag."""

    def _divide(self, lengths: Tensor, ids: Tensor) -> list[Part]:
        shards, ids = self._sort(ids)
        bags = torch.repeat_interleave(lengths, output_size=len(ids))
        shard_lengths = self._count(shards, bags, len(lengths))
        shard_ids = ids.split_with_sizes(shard_lengths.sum(1).tolist())
        size = sum(self._sizes(0))
        return [
            Part(self._bag_counts, *part, size)
            for part in zip(shard_lengths.to(ids.dtype), shard_ids, strict=True)
        ]

    def read_answers(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for block in blocks[1:]:
            blocks[0].add_(block)
        super().read_answers(blocks[:1], outputs)

    def write_gradients(
        self, blocks: Sequence[Tensor], gradients: Sequence[Tensor], factor: float
    ) -> None:
        super().write_gradients(blocks[:1], gradients, factor)
        for block in blocks[1:]:
            block.copy_(blocks[0])


class _SingleRows(_RowCut):
    """Every shard answers with the row of each of its ids, and they are pooled here."""

    def _divide(self, lengths: Tensor, ids: Tensor) -> list[Part]:
        self._lengths, self._dim = lengths, self.channel.tables[0].dim
        shards, ids = self._sort(ids)
        features = torch.arange(len(self._id_counts), device=ids.device)
        counts = self._count(shards, self._for_each_id(features), len(features)).tolist()
        ones = torch.ones_like(ids)
        return [
            Part(bag_counts, ones[: len(own)], own, len(own) * self._dim)
            for bag_counts, own in zip(counts, ids.split(list(map(sum, counts))), strict=True)
        ]

    def read_answers(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """The answers are a table, in which each id's place is its row."""
        rows = allocate("a message", [sum(map(len, blocks))], torch.float32, blocks[0].device)
        sums = _library.lookup(
            [torch.cat(list(blocks), out=rows)],
            description([[len(self._places), self._dim, False, 0, 0, self._dim]]),
            description([0]),
            self._places,
            torch.cat([self._places.new_zeros(1), self._lengths.cumsum(0)]),
            None,
            [len(self._lengths)],
            PoolingMode.SUM.value,
            [len(self._lengths) * self._dim],
            torch.float32,
            BoundsCheckMode.NONE.value,
        )
        super().read_answers([sums], outputs)

    def write_gradients(
        self, blocks: Sequence[Tensor], gradients: Sequence[Tensor], factor: float
    ) -> None:
        shape = [len(self._lengths), self._dim]
        of_bags = allocate("a message", shape, torch.float32, blocks[0].device)
        super().write_gradients([of_bags.view(-1)], gradients, factor)
        bags = torch.repeat_interleave(self._lengths, output_size=len(self._places))
        for block, own in zip(blocks, self.divide_per_id(bags), strict=True):
            torch.index_select(of_bags, 0, own, out=block.view(len(own), self._dim))


def _sorted_places(keys: Tensor, count: int) -> Tensor:
    """Where a stable sort puts each of ``keys``, which lie below ``count``."""
    if not keys.is_cpu or count > _MAX_SHARDS_BY_BITS:
        order = keys.sort(stable=True).indices
        return torch.empty_like(order).scatter_(
            0, order, torch.arange(len(keys), device=keys.device)
        )
    places = _partition(keys & 1)
    for bit in range(1, (count - 1).bit_length()):
        moved = torch.empty_like(keys).scatter_(0, places, (keys >> bit) & 1)
        places = _partition(moved).gather(0, places)
    return places


def _partition(bits: Tensor) -> Tensor:
    """Where each goes if the zeros move ahead of the ones."""
    ones = bits.cumsum(0, dtype=bits.dtype)
    as_zero = torch.arange(len(bits), dtype=bits.dtype, device=bits.device).sub_(ones)
    as_one = ones.add_(as_zero[-1:])
    return as_zero.addcmul_(as_one.sub_(as_zero), bits).long()
