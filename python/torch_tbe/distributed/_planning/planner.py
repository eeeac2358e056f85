"""A greedy planner that balances device memory and lookups, within each rank's memory.

Whole tables cost the least traffic. So it takes tables from the heaviest down, and gives each as
few row-wise shards as fit. If the ranks end up uneven, it starts again with smaller shards.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._config import checks
from ..._config.table import Table, rows_of
from .costs import DEFAULT_BATCH_SIZE, DEVICE, LOOKUPS, TRAFFIC, Costs, numbers
from .groups import read_tables
from .memory import KINDS, RankMemory, no_room_for, read_limits, require_room
from .placements import Placement, Replicated, RowWise, TableWise
from .plan import ShardingPlan, read_plan

_TOLERATED_IMBALANCE = 1.2  # the busiest rank's memory or lookups, over its share
# For each attempt, the most of a rank's share that one shard may be, and whether tables may be
# replicated. The last needs the least memory.
_ATTEMPTS = [*((size, True) for size in (math.inf, 1 / 2, 1 / 4, 1 / 8, 1 / 32, 0)), (0, False)]
# How far over its share a rank may go. Each is tried if the table found no place under the last.
_CEILINGS = (_TOLERATED_IMBALANCE, 1.5, 3, math.inf)
_WORTHWHILE_GAIN = 1.05  # in balance, for smaller shards
_MAX_REPLICATED_BYTES = 1 << 20
_MAX_WORLD_SIZE = 1 << 20
_BALANCED = [DEVICE, LOOKUPS]


def make_plan(
    tables: Sequence[Table],
    world_size: int,
    fused_params: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Placement] | None = None,
    *,
    memory: RankMemory | Sequence[RankMemory] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    expected_rows: Mapping[str, int] | None = None,
) -> ShardingPlan:
    """Places tables so that ranks have about equal memory and lookups. Needs no process group.

    Args:
        tables, fused_params: As for ``ShardedEmbeddingBags``.
        world_size: The number of ranks.
        fixed: Placements that are taken as given, by the table's name.
        memory: What every rank has for tables, or a list with each rank's. The plan never
            exceeds it; a table that does not fit raises ``ValueError``.
        batch_size: The samples in each rank's batch, from which traffic is estimated.
        expected_rows: How many rows stored tables will come to have, by name. By default, all
            that they declare.

    Example:
        >>> from torch_tbe.distributed import Table, make_plan
        >>> make_plan([Table("user", 1_000_000, 64)], world_size=2)["user"]
        RowWise(ranks=(0, 1))
    """
    world_size = checks.integer(world_size, "world_size", 1, _MAX_WORLD_SIZE)
    batch_size = checks.integer(batch_size, "batch_size", 1, 2**31)
    if not isinstance(expected_rows, Mapping | None):
        raise ValueError(f"expected_rows is {expected_rows!r}; allowed is a dict by table name")
    checked, groups = read_tables(tables, fused_params)
    costs = Costs(groups, world_size, batch_size, expected_rows)
    return complete_plan(checked, costs, fixed, memory)


def complete_plan(
    tables: Sequence[Table], costs: Costs, fixed: object, memory: object = None
) -> ShardingPlan:
    given = read_plan({} if fixed is None else fixed, costs.groups, costs.world_size)
    planner = _Planner(costs, read_limits(memory, costs.world_size), given)
    best: dict[str, Placement] | None = None
    least_imbalance = math.inf
    for attempt in _ATTEMPTS:
        try:
            placements, imbalance = planner.attempt(*attempt)
        except ValueError:
            if best is None and attempt == _ATTEMPTS[-1]:
                raise
            continue
        is_even = imbalance <= _TOLERATED_IMBALANCE
        if best is None or is_even or imbalance * _WORTHWHILE_GAIN < least_imbalance:
            best, least_imbalance = placements, imbalance
        if is_even:
            break
    assert best is not None
    return ShardingPlan({table.name: best[table.name] for table in tables}, costs)


class _Planner:
    def __init__(self, costs: Costs, limits: Tensor, fixed: dict[str, Placement]) -> None:
        self._costs, self._limits = costs, limits
        self._counts = numbers(range(1, costs.world_size + 1))  # of shards
        self._settled: dict[str, Placement] = {}
        self._used = costs.nothing()
        stored = [group for group in costs.groups if group.on_ssd]
        for group in stored:
            self._add(
                f"the store of the tables {group.names}, with its cache and overflow,",
                costs.of_store(group),
            )
        for name in costs.tables.keys() - costs.rows.keys():
            self._require_no_limit(name)
        for name, placement in fixed.items():
            self._settle(name, placement)
        # A stored table goes to as many ranks as it can, since it may grow more than expected.
        for name in [name for group in stored for name in group.names if name not in fixed]:
            room = self._rows_that_fit(name, self._used)
            if (count := self._shard_count(name, room, costs.world_size)) is None:
                raise self._no_room_for(name, self._used)
            ranks = room.argsort(descending=True, stable=True)[:count]
            self._settle(name, RowWise(tuple(sorted(ranks.tolist()))))

        free = [name for name in costs.tables if name not in self._settled]
        self._whole = {
            name: numbers([costs.rows[name] * self._row_bytes(name)[DEVICE], costs.lookups(name)])
            for name in free
        }
        totals = sum(self._whole.values(), self._used[:, _BALANCED].sum(0)).clamp(min=1)
        # A rank with more memory has a larger share of it. Lookups are shared equally.
        weights = torch.ones_like(self._used[:, _BALANCED])
        if limits[:, DEVICE].isfinite().all():
            weights[:, 0] = limits[:, DEVICE].clamp(min=1)
        self._shares = totals * weights / weights.sum(0)
        self._fractions = {name: (whole / totals).tolist() for name, whole in self._whole.items()}
        self._free = sorted(free, key=lambda name: -max(self._fractions[name]))

    def _row_bytes(self, name: str) -> list[float]:
        return self._costs.row_bytes(name, self._costs.tables[name][0].dim)

    def _require_no_limit(self, name: str) -> None:
        for kind, size, limits in zip(KINDS, self._row_bytes(name), self._limits.T, strict=True):
            if size > 0 and limits.isfinite().any():
                raise ValueError(
                    f"table {name!r} is hashed, so what it needs of the {kind} memory is unknown; "
                    f"give expected_rows={{{name!r}: ...}}"
                )

    def _left(self, used: Tensor) -> Tensor:
        return self._limits - used[:, : len(KINDS)]

    def _add(self, what: str, cost: Tensor) -> None:
        require_room(what, cost, self._left(self._used))
        self._used += cost

    def _settle(self, name: str, placement: Placement) -> None:
        self._add(f"table {name!r}", self._costs.of(name, placement))
        self._settled[name] = placement

    def _no_room_for(self, name: str, used: Tensor) -> ValueError:
        needed = [size * self._costs.rows[name] for size in self._row_bytes(name)]
        return no_room_for(name, needed, self._left(used))

    def _rows_that_fit(self, name: str, used: Tensor) -> Tensor:
        """On each rank."""
        sizes = numbers(self._row_bytes(name))
        return (self._left(used) / sizes).where(sizes > 0, math.inf).amin(1)

    def _shard_count(self, name: str, room: Tensor, at_least: int) -> int | None:
        """The fewest shards from ``at_least`` on that fit, or else the most below it."""
        fits = room.sort(descending=True).values >= self._costs.rows_per_shard(name, self._counts)
        table, group = self._costs.tables[name]
        counts: list[int] = (
            (fits if group.on_ssd else fits[: rows_of(table)]).nonzero()[:, 0] + 1
        ).tolist()
        return next(
            (count for count in counts if count >= at_least), counts[-1] if counts else None
        )

    def attempt(self, largest_shard: float, replicates: bool) -> tuple[dict[str, Placement], float]:
        """All placements, and the busiest rank's load over its share."""
        used, placements, size = self._used.clone(), dict(self._settled), self._costs.world_size
        for name in self._free:
            wanted = max(self._fractions[name]) * size / largest_shard if largest_shard else size
            placement = self._place(name, used, math.ceil(min(wanted, size)))
            cost = self._costs.of(name, placement)
            is_too_hot = self._fractions[name][1] * size > _TOLERATED_IMBALANCE
            if (
                replicates
                and (is_too_hot or isinstance(placement, RowWise))
                and self._is_small_and_hot(name)
            ):
                copies = self._costs.of(name, Replicated())
                sends_less = copies[:, TRAFFIC].sum() < cost[:, TRAFFIC].sum()
                if sends_less and (self._left(used + copies) >= 0).all():
                    placement, cost = Replicated(), copies
            placements[name] = placement
            used += cost
        mean = used[:, _BALANCED].sum(0) / self._shares.sum(0)  # replicas have added to it
        return placements, float((used[:, _BALANCED] / self._shares / mean.clamp(min=1)).max())

    def _is_small_and_hot(self, name: str) -> bool:
        of_memory, of_lookups = self._fractions[name]
        return bool(self._whole[name][0] <= _MAX_REPLICATED_BYTES) and of_lookups > of_memory

    def _place(self, name: str, used: Tensor, at_least: int) -> Placement:
        per_row, load = self._whole[name] / self._costs.rows[name], used[:, _BALANCED]
        fitting = self._rows_that_fit(name, used)
        for ceiling in _CEILINGS:
            within = ((ceiling * self._shares - load) / per_row).where(per_row > 0, math.inf)
            room = fitting.minimum(within.amin(1))
            if (count := self._shard_count(name, room, at_least)) is not None:
                rows = self._costs.rows_per_shard(name, self._counts[count - 1])
                busy = ((load + rows * per_row) / self._shares).square().sum(1)
                order = busy.where(room >= rows, math.inf).argsort(stable=True)
                ranks = sorted(order[:count].tolist())
                return TableWise(ranks[0]) if count == 1 else RowWise(tuple(ranks))
        raise self._no_room_for(name, used)
