"""Where each feature's ids go under one plan. It holds for every batch."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from ..._config.enums import PoolingMode
from ..._config.table import Feature, rows_of
from ..._ops.exchange import NOT_REPLICATED, FeatureSharding, Route
from ..._ranks import Ranks
from .._planning.groups import Group
from .._planning.placements import (
    Placement,
    Replicated,
    RowWise,
    column_blocks,
    column_shards,
    holders,
)


class LookupOfGroup(NamedTuple):
    """A rank makes one lookup for a group's replicated tables, and one for its other tables."""

    group: int
    replicas: dict[int, int]  # by table, its number among all replicated ones


class Routes:
    """``groups`` has each group with the placements of its tables."""

    def __init__(
        self,
        groups: Sequence[tuple[Group, Sequence[Placement]]],
        features: Sequence[Feature],
        ranks: Ranks,
    ) -> None:
        self.ranks = ranks
        self.lookups: list[LookupOfGroup] = []
        self.replica_count = 0
        places: dict[str, tuple[int, int]] = {}  # a table's lookup, and its position in that
        for number, (group, placements) in enumerate(groups):
            tables = range(len(placements))
            copied = [t for t in tables if isinstance(placements[t], Replicated) and ranks.size > 1]
            replicas = {table: self.replica_count + i for i, table in enumerate(copied)}
            self.replica_count += len(replicas)
            # The replicas come first, since the update of the other tables counts the step.
            for members in filter(None, [copied, [t for t in tables if t not in replicas]]):
                places |= {group.tables[t].name: (len(self.lookups), t) for t in members}
                self.lookups.append(LookupOfGroup(number, replicas if members is copied else {}))

        shardings, routes, limits = [], [], []
        for number, (_, _, table, pooling) in enumerate(features):
            if pooling == PoolingMode.MEAN and table.padding_idx is not None:
                pooling = PoolingMode.SUM  # Its ids come with the weights that make it a mean.
            lookup, position = places[table.name]
            group, placements = groups[self.lookups[lookup].group]
            placement = placements[position]
            owners = [ranks.rank]
            if not isinstance(placement, Replicated):
                owners = list(holders(placement, ranks.size))
            kind = len(owners), isinstance(placement, RowWise), group.on_ssd
            replica = self.lookups[lookup].replicas.get(position, NOT_REPLICATED)
            shardings.append(
                FeatureSharding(rows_of(table), table.dim, pooling.value, *kind, replica)
            )
            blocks = column_blocks(table.dim, column_shards(placement))
            for shard, rank in enumerate(owners):
                columns = blocks[shard % len(blocks)]
                routes.append(
                    Route(rank, lookup, position, number, shard, columns.start, len(columns))
                )
            limit = group.options.max_gradient
            limits.append(math.inf if limit is None else limit)
        routes.sort()

        self.features = torch.tensor(shardings, device="cpu")
        self.routes = torch.tensor(routes, device="cpu")
        self.world = [ranks.rank, ranks.size, len(self.lookups)]
        self.max_gradients = limits if min(limits) < math.inf else []
        self.most_column_shards = max(1 if s.splits_rows else s.shards for s in shardings)
        is_narrow = all(0 < sharding.rows < 2**31 for sharding in shardings)
        self.id_type = torch.int32 if is_narrow else torch.int64

        firsts = [0, *accumulate(s.shards if s.splits_rows else 1 for s in shardings)]
        self.bucket_count = firsts[-1]
        # For each rank, the buckets that every rank sends it, in the order of its routes.
        self.buckets_of_ranks: list[list[int]] = [[] for _ in range(ranks.size)]
        for route in routes:
            if (sharding := shardings[route.feature]).replica == NOT_REPLICATED:
                bucket = firsts[route.feature] + (route.shard if sharding.splits_rows else 0)
                self.buckets_of_ranks[route.rank].append(bucket)
