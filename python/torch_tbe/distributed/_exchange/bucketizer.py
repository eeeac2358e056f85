"""Divides one batch's ids of a run of features among its shards, and joins the sums they return."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import LocalBatch
from .sharding import FeatureRun


class Bucket(NamedTuple):
    """The bags that one shard is to sum."""

    bag_counts: list[int]  # per feature
    lengths: Tensor
    ids: Tensor
    output_size: int  # of the flat block of sums that it returns


class Bucketizer:
    """For shards that have all rows. Every shard gets all ids, and returns its own columns."""

    def __init__(self, run: FeatureRun, batch: LocalBatch, id_type: torch.dtype) -> None:
        self.run = run
        first, end = run.features.start, run.features.stop
        self.id_span = slice(batch.id_bounds[first], batch.id_bounds[end])
        self._bag_span = slice(batch.bag_bounds[first], batch.bag_bounds[end])
        if run.is_sequence:
            self._bag_counts = [batch.id_count(feature) for feature in run.features]
            self._lengths = batch.lengths.new_ones(sum(self._bag_counts), dtype=id_type)
        else:
            self._bag_counts = [batch.bag_count(feature) for feature in run.features]
            self._lengths = batch.lengths[self._bag_span]
        self.buckets = self._divide(batch, id_type)

    def _divide(self, batch: LocalBatch, id_type: torch.dtype) -> list[Bucket]:
        bags = self._bag_counts, self._lengths.to(id_type), batch.indices[self.id_span].to(id_type)
        return [Bucket(*bags, sum(self._sizes(shard))) for shard in range(len(self.run.ranks))]

    def _sizes(self, shard: int) -> list[int]:
        """Of each feature's sums in the shard's block."""
        pairs = zip(self._bag_counts, self.run.columns[shard], strict=True)
        return [bags * len(columns) for bags, columns in pairs]

    def _matched(
        self, shard: int, block: Tensor, matrices: Sequence[Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Per feature, its piece of a shard's flat ``block``, and the same piece of its matrix."""
        if len(self.run.columns[shard][0]) < matrices[0].shape[1]:
            spans = zip(matrices, self.run.columns[shard], strict=True)
            matrices = [matrix[:, columns.start : columns.stop] for matrix, columns in spans]
        pieces = block.split_with_sizes(self._sizes(shard))
        return [(piece.view_as(m), m) for piece, m in zip(pieces, matrices, strict=True)]

    def read_sums(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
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
        return [values] * len(self.buckets)

    def join_per_id(self, shares: Sequence[Tensor]) -> Tensor:
        """The gradient of ``divide_per_id``."""
        return sum(shares[1:], shares[0])
