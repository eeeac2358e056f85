"""The bucketizers for row-wise shards. Every id goes to the one shard that holds its row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _ops
from ..._config.enums import BoundsCheckMode
from .batch import LocalBatch
from .bucketizer import Bucket, Bucketizer
from .sharding import FeatureRun


def bucketize_by_rows(run: FeatureRun, batch: LocalBatch, id_type: torch.dtype) -> Bucketizer:
    """Chooses the way in which fewer rows travel. Shards just see bags, so ranks need not agree."""
    first, end = run.features.start, run.features.stop
    ids = batch.id_bounds[end] - batch.id_bounds[first]
    partial_sums = (batch.bag_bounds[end] - batch.bag_bounds[first]) * len(run.ranks)
    is_sparse = run.is_sequence or (run.has_one_dim and ids < partial_sums)
    return (_SingleRows if is_sparse else _PartialSums)(run, batch, id_type)


class _RowBucketizer(Bucketizer):
    def _bucketize(self, batch: LocalBatch, offsets: Tensor, bag_counts: list[int]) -> _ops.Buckets:
        """``offsets`` cuts the run's ids into bags, and counts from the start of the batch."""
        buckets = _ops.bucketize(
            batch.indices[self.id_span],
            offsets - self.id_span.start,
            feature_rows=[table.rows for table in self.run.tables],
            batch_sizes=bag_counts,
            shards=len(self.run.ranks),
            hashed=self.run.is_hashed,
        )
        self._places = buckets.places
        return buckets

    def divide_per_id(self, values: Tensor) -> Sequence[Tensor]:
        by_shard = torch.empty_like(values).scatter_(0, self._places, values)
        return by_shard.split_with_sizes([len(bucket.ids) for bucket in self.buckets])

    def join_per_id(self, shares: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(shares)).gather(0, self._places)


class _PartialSums(_RowBucketizer):
    """Every shard returns its partial sum of every bag."""

    def _divide(self, batch: LocalBatch, id_type: torch.dtype) -> list[Bucket]:
        offsets = batch.offsets[self._bag_span.start : self._bag_span.stop + 1]
        ids, lengths, _ = self._bucketize(batch, offsets, self._bag_counts)
        by_shard = ids.to(id_type).split_with_sizes(lengths.sum(1).tolist())
        size = sum(self._sizes(0))
        pairs = zip(lengths.to(id_type), by_shard, strict=True)
        return [Bucket(self._bag_counts, own_lengths, own, size) for own_lengths, own in pairs]

    def read_sums(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for block in blocks[1:]:
            blocks[0].add_(block)
        super().read_sums(blocks[:1], outputs)

    def write_gradients(
        self, blocks: Sequence[Tensor], gradients: Sequence[Tensor], factor: float
    ) -> None:
        super().write_gradients(blocks[:1], gradients, factor)
        for block in blocks[1:]:
            block.copy_(blocks[0])


class _SingleRows(_RowBucketizer):
    """Every shard returns the row of each of its ids, and they are pooled here."""

    def _divide(self, batch: LocalBatch, id_type: torch.dtype) -> list[Bucket]:
        self._dim = self.run.tables[0].dim
        # With one bag for each feature, the lengths are each shard's number of ids per feature.
        bounds = batch.id_bounds[self.run.features.start : self.run.features.stop + 1]
        ids, lengths, _ = self._bucketize(batch, batch.offsets.new_tensor(bounds), [])
        counts, ones = lengths.tolist(), torch.ones_like(ids, dtype=id_type)
        by_shard = ids.to(id_type).split(list(map(sum, counts)))
        return [
            Bucket(bag_counts, ones[: len(own)], own, len(own) * self._dim)
            for bag_counts, own in zip(counts, by_shard, strict=True)
        ]

    def read_sums(self, blocks: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """The blocks make up a table, in which each id's place is its row."""
        rows = _ops.allocate("a message", [sum(map(len, blocks))], torch.float32, blocks[0].device)
        table = torch.cat(list(blocks), out=rows).view(len(self._places), self._dim)
        bags = len(self._lengths)
        offsets = torch.cat([self._places.new_zeros(1), self._lengths.cumsum(0)])
        sums = _ops.lookup(
            [table],
            _ops.TableLayout.of(_ops.places_in_own_tensors([[table]]), [0]),
            _ops.Batch(self._places, offsets, None, [bags], output_shape=[bags * self._dim]),
            output_dtype=torch.float32,
            bounds_check_mode=BoundsCheckMode.NONE.value,
        )
        super().read_sums([sums], outputs)

    def write_gradients(
        self, blocks: Sequence[Tensor], gradients: Sequence[Tensor], factor: float
    ) -> None:
        shape = [len(self._lengths), self._dim]
        of_bags = _ops.allocate("a message", shape, torch.float32, blocks[0].device)
        super().write_gradients([of_bags.view(-1)], gradients, factor)
        bags = torch.repeat_interleave(self._lengths, output_size=len(self._places))
        for block, own in zip(blocks, self.divide_per_id(bags), strict=True):
            torch.index_select(of_bags, 0, own, out=block.view(len(own), self._dim))
