"""Where a group's features lie under one plan. It holds for every batch."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from ..._config.enums import PoolingMode
from ..._config.table import Table
from .._planning.groups import Group
from .._planning.placements import (
    Placement,
    Replicated,
    RowWise,
    column_blocks,
    column_shards,
    holders,
)
from .._ranks import Ranks
from .batch import Feature


class FeatureRun:
    """Neighbouring features that are placed alike, and so are bucketized in one go.

    ``features`` are their positions in a batch, and ``in_group`` those among their group's.
    """

    def __init__(
        self,
        features: range,
        in_group: slice,
        tables: list[Table],
        placement: Placement,
        is_hashed: bool,
        world_size: int,
    ) -> None:
        self.features = features
        self.in_group = in_group
        self.tables = tables  # of each feature
        self.is_hashed = is_hashed
        self.ranks = [0] if isinstance(placement, Replicated) else holders(placement, world_size)
        self.splits_rows = isinstance(placement, RowWise) and len(self.ranks) > 1
        self.is_sequence = tables[0].pooling == PoolingMode.NONE
        self.has_one_dim = len({table.dim for table in tables}) == 1  # as sequences always have
        # For each shard and feature, the columns that the shard has.
        count = column_shards(placement)
        blocks = list(zip(*(column_blocks(table.dim, count) for table in tables), strict=True))
        self.columns = blocks * (len(self.ranks) // count)


class Sharding:
    """A group's sharded features, or its replicated ones. For those, a rank is a world of one."""

    def __init__(
        self,
        group: Group,
        placements: Sequence[Placement],
        features: Sequence[Feature],
        ranks: Ranks,
        of_replicas: bool,
    ) -> None:
        self.of_replicas = of_replicas
        self.ranks = Ranks(ranks.device) if of_replicas else ranks
        is_narrow = not group.on_ssd and all(table.rows < 2**31 for table in group.tables)
        self.id_type = torch.int32 if is_narrow else torch.int64
        by_name = dict(zip(group.names, placements, strict=True))
        own = [f for f, feature in enumerate(features) if feature.table.name in by_name]
        self.feature_count = len(own)

        def run_key(position: int) -> tuple[Any, ...]:
            table = features[own[position]].table
            sequence_dim = table.pooling == PoolingMode.NONE and table.dim
            return by_name[table.name], sequence_dim, own[position] - position

        self.runs: list[FeatureRun] = []
        # For each of the group's features, the number of its columns that this rank holds.
        self.widths = torch.zeros(len(own), dtype=torch.int64, device="cpu")
        for (placement, *_), members in groupby(range(len(own)), run_key):
            if isinstance(placement, Replicated) != of_replicas:
                continue
            positions = list(members)
            in_group = slice(positions[0], positions[-1] + 1)
            span = range(own[positions[0]], own[positions[-1]] + 1)
            tables = [features[feature].table for feature in span]
            run = FeatureRun(span, in_group, tables, placement, group.on_ssd, ranks.size)
            self.runs.append(run)
            if self.ranks.rank in run.ranks:
                held = run.columns[run.ranks.index(self.ranks.rank)]
                self.widths[in_group] = self.widths.new_tensor([len(columns) for columns in held])
