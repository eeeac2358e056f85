"""The journey of a batch to one group's shards and back, and that of its gradient."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._enums import PoolingMode
from ._batch import Batch, Feature
from ._channels import Channel, Cut
from ._placements import Replicated
from ._ranks import Ranks
from ._row_cuts import cut_by_rows
from ._shards import Request, Shards, Wanted


class Route:
    """A group's sharded features, or its replicated ones: for those, a rank is a world of one."""

    def __init__(
        self, shards: Shards, features: Sequence[Feature], ranks: Ranks, for_replicas: bool
    ) -> None:
        group = shards.group
        self.shards = shards
        self.for_replicas = for_replicas
        self.ranks = Ranks(ranks.device) if for_replicas else ranks
        is_narrow = not group.on_ssd and all(table.rows < 2**31 for table in group.tables)
        self.id_type = torch.int32 if is_narrow else torch.int64

        placements = dict(zip(group.names, shards.placements, strict=True))
        own = [f for f, feature in enumerate(features) if feature.table.name in placements]
        self.feature_count = len(own)

        def kind(slot: int) -> tuple[Any, ...]:
            table = features[own[slot]].table
            sequence_dim = table.pooling == PoolingMode.NONE and table.dim
            return placements[table.name], sequence_dim, own[slot] - slot

        self.channels: list[tuple[slice, Channel]] = []  # with its place in the group's features
        self.widths = torch.zeros(len(own), dtype=torch.int64, device="cpu")  # of what is held here
        for (placement, *_), run in groupby(range(len(own)), kind):
            if isinstance(placement, Replicated) != for_replicas:
                continue
            members = list(run)
            slots = slice(members[0], members[-1] + 1)
            span = range(own[slots][0], own[slots][-1] + 1)
            tables = [features[feature].table for feature in span]
            channel = Channel(span, tables, placement, group.on_ssd, ranks.size)
            self.channels.append((slots, channel))
            if self.ranks.rank in channel.ranks:
                held = channel.columns[channel.ranks.index(self.ranks.rank)]
                self.widths[slots] = self.widths.new_tensor([len(columns) for columns in held])


def make_routes(groups: Iterable[Shards], features: Sequence[Feature], ranks: Ranks) -> list[Route]:
    """A group's replicas come first: the update of its shards is the one that counts the step."""
    routes = [Route(g, features, ranks, replicas) for g in groups for replicas in (True, False)]
    return [route for route in routes if route.channels]


class Trip:
    """One batch on a route. Making one needs no other rank."""

    def __init__(self, route: Route, batch: Batch) -> None:
        self.route = route
        self._cuts = [
            (cut_by_rows if channel.splits_rows else Cut)(channel, batch, route.id_type)
            for _, channel in route.channels
        ]
        # For each rank: the cuts that have a shard there; its bags per feature, then its ids.
        self._stops: list[list[tuple[Cut, int]]] = [[] for _ in range(route.ranks.size)]
        counts = [[0] * (route.feature_count + 1) for _ in self._stops]
        for (slots, channel), cut in zip(route.channels, self._cuts, strict=True):
            for shard, rank in enumerate(channel.ranks):
                self._stops[rank].append((cut, shard))
                counts[rank][slots] = cut.parts[shard].bag_counts
                counts[rank][-1] += len(cut.parts[shard].ids)
        self.counts = torch.tensor(counts, device="cpu")
        self._ids_sent = [row[-1] for row in counts]
        parts = [[cut.parts[shard] for cut, shard in stop] for stop in self._stops]
        self._answer_sizes = [sum(part.output_size for part in each) for each in parts]
        self._question = torch.cat(
            [t for each in parts for t in [*(p.lengths for p in each), *(p.ids for p in each)]]
        )

    def _by_cut(self, message: Tensor, per_id: bool = False) -> dict[Cut, list[Tensor]]:
        """Each cut's blocks, shard by shard, of a message from or to the shards."""
        order = [pair for stop in self._stops for pair in stop]
        parts = [cut.parts[shard] for cut, shard in order]
        sizes = [len(part.ids) if per_id else part.output_size for part in parts]
        blocks = dict(zip(order, message.split_with_sizes(sizes), strict=True))
        return {cut: [blocks[cut, s] for s in range(len(cut.parts))] for cut in self._cuts}

    def forward(
        self, counts: Tensor, weights: Tensor | None, wanted: Wanted, outputs: Sequence[Tensor]
    ) -> None:
        """``counts`` is the row that each rank had for this one. Fills its features' outputs."""
        route, ranks = self.route, self.route.ranks
        request = self._receive_request(counts, weights)
        sums, self._backward = route.shards.look_up(request, wanted)
        room = ranks.scratch(self._answer_sizes)
        answers = ranks.exchange(sums, self._sum_sizes, self._answer_sizes, room)
        for cut, blocks in self._by_cut(answers).items():
            cut.read_answers(blocks, [outputs[feature] for feature in cut.channel.features])

    def _receive_request(self, counts: Tensor, weights: Tensor | None) -> Request:
        ranks, bag_counts = self.route.ranks, counts[:, :-1]
        self._ids_received = counts[:, -1].tolist()
        self._sum_sizes = (bag_counts @ self.route.widths).tolist()
        sizes = torch.stack([bag_counts.sum(1), counts[:, -1]], 1)
        message = ranks.exchange(self._question, self.counts.sum(1).tolist(), sizes.sum(1).tolist())
        del self._question
        pieces = message.split_with_sizes(sizes.flatten().tolist())
        offsets = torch.cat([message.new_zeros(1), *pieces[0::2]]).cumsum(0)
        if weights is not None:
            shares = {cut: cut.divide_per_id(weights[cut.span]) for cut in self._cuts}
            weights = torch.cat([shares[cut][shard] for stop in self._stops for cut, shard in stop])
            weights = ranks.exchange(weights, self._ids_sent, self._ids_received)
        ids, size = torch.cat(pieces[1::2]), sum(self._sum_sizes)
        return Request(bag_counts, ids, offsets, weights, size, self.route.for_replicas)

    def backward(
        self,
        gradients: Sequence[Tensor],
        factor: float,
        trains: bool,
        weights_gradient: Tensor | None,
    ) -> None:
        """Sends ``factor`` times the gradients, and fills in its part of ``weights_gradient``."""
        ranks = self.route.ranks
        message = ranks.scratch(self._answer_sizes)
        for cut, blocks in self._by_cut(message).items():
            cut.write_gradients(blocks, [gradients[f] for f in cut.channel.features], factor)
        room = ranks.scratch(self._sum_sizes)
        received = ranks.exchange(message, self._answer_sizes, self._sum_sizes, room)
        per_id = self._backward(received, trains)
        if per_id is not None and weights_gradient is not None:
            per_id = ranks.exchange(per_id, self._ids_received, self._ids_sent)
            for cut, shares in self._by_cut(per_id, per_id=True).items():
                weights_gradient[cut.span] = cut.join_per_id(shares)
