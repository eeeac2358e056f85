"""The input dist: sends a batch's ids to the ranks that hold their rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from .batch import LocalBatch
from .bucketizer import Bucketizer
from .row_bucketizers import bucketize_by_rows
from .sharding import Sharding


class ReceivedBatch(NamedTuple):
    """The bags that this rank is to sum: rank after rank, and in each feature after feature."""

    bag_counts: Tensor  # [ranks, the group's features], on the host
    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    output_sizes: list[int]  # the elements of the sums that go back to each rank
    is_for_replicas: bool


class InputDist:
    """Of one batch under one sharding. Making it needs no other rank.

    ``counts`` has a row for each rank: the bags that it will get per feature, and then the ids.
    """

    def __init__(self, sharding: Sharding, batch: LocalBatch) -> None:
        self.sharding = sharding
        self.bucketizers = [
            (bucketize_by_rows if run.splits_rows else Bucketizer)(run, batch, sharding.id_type)
            for run in sharding.runs
        ]
        # For each rank, the bucketizers that have a shard there, and which shard.
        shards: list[list[tuple[Bucketizer, int]]] = [[] for _ in range(sharding.ranks.size)]
        counts = [[0] * (sharding.feature_count + 1) for _ in shards]
        for bucketizer in self.bucketizers:
            for shard, rank in enumerate(bucketizer.run.ranks):
                shards[rank].append((bucketizer, shard))
                counts[rank][bucketizer.run.in_group] = bucketizer.buckets[shard].bag_counts
                counts[rank][-1] += len(bucketizer.buckets[shard].ids)
        self.counts = torch.tensor(counts, device="cpu")
        self._order = [pair for of_rank in shards for pair in of_rank]  # within a message
        self._ids_sent = [row[-1] for row in counts]
        buckets = [[each.buckets[shard] for each, shard in of_rank] for of_rank in shards]
        self.output_sizes = [sum(each.output_size for each in of_rank) for of_rank in buckets]
        self._message = torch.cat(
            [t for own in buckets for t in [*(b.lengths for b in own), *(b.ids for b in own)]]
        )

    def split(self, message: Tensor, per_id: bool = False) -> dict[Bucketizer, list[Tensor]]:
        """Each bucketizer's blocks, shard by shard, of a message of sums or of a value per id."""
        buckets = [bucketizer.buckets[shard] for bucketizer, shard in self._order]
        sizes = [len(bucket.ids) if per_id else bucket.output_size for bucket in buckets]
        blocks = dict(zip(self._order, message.split_with_sizes(sizes), strict=True))
        return {b: [blocks[b, shard] for shard in range(len(b.buckets))] for b in self.bucketizers}

    def forward(self, counts: Tensor, weights: Tensor | None) -> ReceivedBatch:
        """``counts`` has the row that each rank had for this one."""
        sharding, ranks, bag_counts = self.sharding, self.sharding.ranks, counts[:, :-1]
        self._ids_received = counts[:, -1].tolist()
        sizes = torch.stack([bag_counts.sum(1), counts[:, -1]], 1)
        message = ranks.exchange(self._message, self.counts.sum(1).tolist(), sizes.sum(1).tolist())
        del self._message
        pieces = message.split_with_sizes(sizes.flatten().tolist())
        offsets = torch.cat([message.new_zeros(1), *pieces[0::2]]).cumsum(0)
        if weights is not None:
            shares = {each: each.divide_per_id(weights[each.id_span]) for each in self.bucketizers}
            weights = torch.cat([shares[bucketizer][shard] for bucketizer, shard in self._order])
            weights = ranks.exchange(weights, self._ids_sent, self._ids_received)
        ids, output_sizes = torch.cat(pieces[1::2]), (bag_counts @ sharding.widths).tolist()
        return ReceivedBatch(bag_counts, ids, offsets, weights, output_sizes, sharding.of_replicas)

    def backward(self, gradient: Tensor, result: Tensor) -> None:
        """Sends back the gradient of the received weights, and fills its part of ``result``."""
        returned = self.sharding.ranks.exchange(gradient, self._ids_received, self._ids_sent)
        for bucketizer, shares in self.split(returned, per_id=True).items():
            result[bucketizer.id_span] = bucketizer.join_per_id(shares)
