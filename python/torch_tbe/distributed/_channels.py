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
    holders,
)
from ._table import Table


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
        self.has_one_dim = len({table.dim for table in tables}) == 1
        # Per shard and feature, the columns that it answers with.
        count = column_shards(placement)
        blocks = list(zip(*(column_blocks(table.dim, count) for table in tables), strict=True))
        self.columns = blocks * (len(self.ranks) // count)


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
