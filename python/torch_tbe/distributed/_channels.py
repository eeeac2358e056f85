"""How a run of features is cut up for its shards, and how their answers are put together.

Shards only ever sum bags, in FP32. A sequence is bags of one id, and the rank that owns a batch
divides by a bag's length, which it alone knows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._enums import PoolingMode
from ._batch import Batch
from ._placements import (
    Placement,
    Replicated,
    RowWise,
    column_blocks,
    column_shards,
    hashed_shards,
    holders,
    rows_per_block,
)
from ._table import Table

# Up to here, a pass for each bit of the shard's number beats torch.sort on the CPU.
_MAX_SHARDS_BY_BITS = 8


class Part(NamedTuple):
    """What one shard is asked for."""

    bag_counts: list[int]  # per feature
    lengths: Tensor
    ids: Tensor
    output_size: int


class Channel:
    """Neighbouring features that are placed alike. Sequences among them have one dim."""

    def __init__(
        self, features: range, tables: list[Table], placement: Placement, on_ssd: bool, size: int
    ) -> None:
        self.features = features
        self.tables = tables
        self.on_ssd = on_ssd
        self.ranks = [0] if isinstance(placement, Replicated) else holders(placement, size)
        self.splits_rows = isinstance(placement, RowWise) and len(self.ranks) > 1
        self.is_sequence = tables[0].pooling == PoolingMode.NONE
        # Per shard and feature, the columns that it answers with.
        count = column_shards(placement)
        blocks = list(zip(*(column_blocks(table.dim, count) for table in tables), strict=True))
        self.columns = blocks * (len(self.ranks) // count)

    def cut(self, batch: Batch, id_type: torch.dtype) -> "Cut":
        kind = (RowSequences if self.is_sequence else RowBags) if self.splits_rows else Cut
        return kind(self, batch, id_type)


class Cut:
    """One batch on a channel. Here every shard gets all ids, and answers with its columns."""

    def __init__(self, channel: Channel, batch: Batch, id_type: torch.dtype) -> None:
        self.channel = channel
        first, end = channel.features.start, channel.features.stop
        self.span = slice(batch.id_bounds[first], batch.id_bounds[end])
        self._id_counts = [batch.id_count(feature) for feature in channel.features]
        ids = batch.indices[self.span].to(id_type)
        if channel.is_sequence:
            self._bag_counts, lengths = self._id_counts, torch.ones_like(ids)
        else:
            self._bag_counts = [batch.bag_count(feature) for feature in channel.features]
            lengths = batch.lengths[batch.bag_bounds[first] : batch.bag_bounds[end]].to(id_type)
        self.parts = self._divide(lengths, ids)

    def _divide(self, lengths: Tensor, ids: Tensor) -> list[Part]:
        shards = range(len(self.channel.ranks))
        return [Part(self._bag_counts, lengths, ids, sum(self._sizes(shard))) for shard in shards]

    def _sizes(self, shard: int) -> list[int]:
        pairs = zip(self._bag_counts, self.channel.columns[shard], strict=True)
        return [bags * len(columns) for bags, columns in pairs]

    def _matched(
        self, shard: int, block: Tensor, matrices: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Per feature, its piece of a shard's flat ``block``, and the same piece of its matrix."""
        if len(self.channel.columns[shard][0]) < matrices[0].shape[1]:
            spans = zip(matrices, self.channel.columns[shard], strict=True)
            matrices = [matrix[:, columns.start : columns.stop] for matrix, columns in spans]
        pieces = block.split_with_sizes(self._sizes(shard))
        return [(piece.view_as(m), m) for piece, m in zip(pieces, matrices, strict=True)]

    def read_answers(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Fills each feature's ``[bags, dim]`` output from each shard's block."""
        for shard, block in enumerate(blocks):
            for piece, output in self._matched(shard, block, outputs):
                output.copy_(piece)

    def write_gradients(
        self, blocks: Sequence[Tensor], gradients: Sequence[Tensor], factor: float
    ) -> None:
        """The reverse, times ``factor``."""
        for shard, block in enumerate(blocks):
            for piece, gradient in self._matched(shard, block, gradients):
                torch.mul(gradient, factor, out=piece)

    def divide_per_id(self, values: Tensor) -> Sequence[Tensor]:
        """Each shard's share of something that has a value for each id."""
        return [values] * len(self.parts)

    def join_per_id(self, shares: Sequence[Tensor]) -> Tensor:
        """The gradient of ``divide_per_id``."""
        return sum(shares[1:], shares[0])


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


class RowBags(_RowCut):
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


class RowSequences(_RowCut):
    """Every shard answers with just its own rows."""

    def _divide(self, lengths: Tensor, ids: Tensor) -> list[Part]:
        shards, ids = self._sort(ids)
        features = torch.arange(len(self._id_counts), device=ids.device)
        counts = self._count(shards, self._for_each_id(features), len(features)).tolist()
        dim = self.channel.tables[0].dim
        return [
            Part(bag_counts, lengths[: len(own)], own, len(own) * dim)
            for bag_counts, own in zip(counts, ids.split(list(map(sum, counts))), strict=True)
        ]

    def read_answers(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        rows = torch.cat(list(blocks)).view(-1, self.channel.tables[0].dim)
        for places, output in zip(self._places.split(self._id_counts), outputs, strict=True):
            torch.index_select(rows, 0, places, out=output)

    def write_gradients(
        self, blocks: Sequence[Tensor], gradients: Sequence[Tensor], factor: float
    ) -> None:
        rows = gradients[0].new_empty((len(self._places), self.channel.tables[0].dim))
        for places, gradient in zip(self._places.split(self._id_counts), gradients, strict=True):
            rows.index_copy_(0, places, gradient)
        shares = rows.view(-1).split_with_sizes([len(block) for block in blocks])
        for block, share in zip(blocks, shares, strict=True):
            torch.mul(share, factor, out=block)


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
