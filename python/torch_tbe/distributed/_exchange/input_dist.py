"""The input dist: sends a batch's ids to the ranks that hold their rows."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._ops import exchange
from .batch import LocalBatch
from .blocks import Blocks
from .header import Header
from .routes import Routes


class InputDist:
    """Of one batch. Making it needs no other rank; ``send`` and ``receive`` follow, in order."""

    def __init__(self, routes: Routes, batch: LocalBatch) -> None:
        self.routes, self.batch = routes, batch
        weights = batch.sample_weights
        self.buckets = exchange.bucketize(
            routes.features,
            batch.indices,
            batch.offsets,
            weights=None if weights is None else weights.detach().float().contiguous(),
            bag_counts=batch.bag_counts,
            id_type=routes.id_type,
            gives_places=weights is not None,
        )

    def send(self, header: Header) -> None:
        """Starts the exchange, and does not wait for it."""
        routes, buckets = self.routes, self.buckets
        self.header, self.is_weighted = header, bool(header.of_any.is_weighted)
        self.routed = exchange.RoutedBatch(
            routes.features, routes.routes, routes.world, header.bucket_sizes
        )
        weights = buckets.weights if self.is_weighted else None
        if weights is not None and self.batch.sample_weights is None:
            weights = weights.new_ones(len(buckets.ids))
        self._arguments = self.routed, header.received, buckets, weights
        message, sent, received = exchange.pack_ids(*self._arguments)
        self.transfer = routes.ranks.start_exchange(message, sent, received)
        self._stream = torch.cuda.current_stream(message.device) if message.is_cuda else None

    def follow_current_stream(self) -> None:
        """A prefetch may have run on another stream, which must not reuse its memory too soon."""
        if self._stream is None:
            return
        if (current := torch.cuda.current_stream(self._stream.device)) != self._stream:
            current.wait_stream(self._stream)
            for tensor in *self.buckets, self._arguments[-1], self.transfer.received:
                if tensor is not None:
                    tensor.record_stream(current)

    def receive(self) -> list[exchange.ReceivedBatch]:
        """The batch of each of this rank's lookups."""
        batches, self.traffic = exchange.unpack_ids(*self._arguments, self.transfer.wait())
        del self.transfer
        return batches

    def return_gradients(
        self, of_received: Sequence[Tensor], feature_requires_grad: Tensor | None
    ) -> Tensor | None:
        """From the gradient of each lookup's per-sample weights, that of this batch's, if any."""
        ranks, traffic = self.routes.ranks, self.traffic
        sent, received = (Blocks(s, ranks.rank) for s in (traffic.ids_received, traffic.ids_sent))
        pairs = zip(of_received, traffic.ids_received, strict=True)
        blocks = [gradient.split_with_sizes(sizes) for gradient, sizes in pairs]
        message = ranks.exchange(sent.join(blocks), sent.per_rank, received.per_rank)
        if self.batch.sample_weights is None:
            return None
        own = [of_lookup[ranks.rank] for of_lookup in blocks]
        source = exchange.BlockPlaces(message, own, received.starts([0] * len(own)))
        ids = len(self.buckets.ids)
        by_shard = message.new_zeros(self.routes.most_column_shards, ids + 1)
        exchange.unpack_weight_gradients(self.routed, source, by_shard)
        result = by_shard.sum(0).index_select(0, self.buckets.places)
        if feature_requires_grad is None:
            return result
        ends = self.buckets.offsets[ranks.upload([*accumulate(self.batch.bag_counts)][:-1])]
        features = torch.searchsorted(ends, torch.arange(ids, device=ends.device), right=True)
        return result.where(feature_requires_grad[features], 0)
