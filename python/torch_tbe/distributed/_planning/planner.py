"""A greedy planner that balances memory and lookups."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._config import checks
from ..._config.table import Table
from .groups import Group, read_tables
from .placements import Placement, Replicated, RowWise, TableWise
from .plan import Load, ShardingPlan, loads, read_plan

_TOLERATED_IMBALANCE = 1.2  # the busiest rank's memory or lookups, over the mean
_MAX_REPLICATED_BYTES = 1 << 20
_MAX_WORLD_SIZE = 1 << 20


def make_plan(
    tables: Sequence[Table],
    world_size: int,
    fused_params: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Placement] | None = None,
) -> ShardingPlan:
    """Places tables so that ranks have about equal memory and lookups. Needs no process group.

    Args:
        tables, fused_params: As for ``ShardedEmbeddingBags``.
        world_size: The number of ranks.
        fixed: Placements that are taken as given, by the table's name.

    Example:
        >>> from torch_tbe.distributed import Table, make_plan
        >>> make_plan([Table("user", 1_000_000, 64)], world_size=2)["user"]
        RowWise(ranks=(0, 1))
    """
    world_size = checks.integer(world_size, "world_size", 1, _MAX_WORLD_SIZE)
    checked, groups = read_tables(tables, fused_params)
    return complete_plan(checked, groups, world_size, fixed)


def complete_plan(
    tables: Sequence[Table], groups: Sequence[Group], world_size: int, fixed: object
) -> ShardingPlan:
    """Keeps tables whole, which is cheapest, and spreads the heaviest until the ranks are even."""
    planner = _Planner(groups, world_size)
    for name, placement in read_plan({} if fixed is None else fixed, groups, world_size).items():
        planner.settle(name, placement)
    for group in groups:
        for name in group.names if group.on_ssd else []:
            if name in planner.free:  # how far it will grow is unknown
                planner.settle(name, RowWise(tuple(range(world_size))))
    while True:
        whole, culprit = planner.place_whole()
        if culprit is None:
            chosen = planner.settled | whole
            return ShardingPlan({t.name: chosen[t.name] for t in tables}, groups, world_size)
        planner.spread(culprit)


class _Planner:
    """Counts memory and lookups as shares of all tables', so that the two can be compared."""

    def __init__(self, groups: Sequence[Group], world_size: int) -> None:
        self._world_size = world_size
        self._tables = {table.name: (table, group) for group in groups for table in group.tables}
        self._whole = {name: self._loads(name, TableWise(0))[0] for name in self._tables}
        self._totals = [sum(column) or 1 for column in zip(*self._whole.values(), strict=True)]
        self._used = [[0.0, 0.0] for _ in range(world_size)]
        self.settled: dict[str, Placement] = {}
        self.free = sorted(self._tables, key=lambda name: -max(self._shares(self._whole[name])))

    def _loads(self, name: str, placement: Placement) -> dict[int, Load]:
        return loads(*self._tables[name], placement, self._world_size)

    def _shares(self, load: Load) -> list[float]:
        return [part / total for part, total in zip(load, self._totals, strict=True)]

    def settle(self, name: str, placement: Placement) -> None:
        self.free.remove(name)
        self.settled[name] = placement
        for rank, load in self._loads(name, placement).items():
            self._used[rank] = _sum(self._used[rank], self._shares(load))

    def spread(self, name: str) -> None:
        memory, lookups = self._shares(self._whole[name])
        is_small_and_hot = self._whole[name].memory <= _MAX_REPLICATED_BYTES and lookups > memory
        everywhere = RowWise(tuple(range(self._world_size)))
        self.settle(name, Replicated() if is_small_and_hot else everywhere)

    def place_whole(self) -> tuple[dict[str, Placement], str | None]:
        """Puts each free table on the least busy rank. If that is uneven, names one to spread."""
        used, ranks = list(self._used), {}
        for name in self.free:
            memory, lookups = own = self._shares(self._whole[name])
            costs = [(max(m + memory, n + lookups), m + n) for m, n in used]
            rank = ranks[name] = costs.index(min(costs))
            used[rank] = _sum(used[rank], own)

        placements: dict[str, Placement] = {name: TableWise(rank) for name, rank in ranks.items()}
        for kind, shares in enumerate(zip(*used, strict=True)):
            limit = _TOLERATED_IMBALANCE * sum(shares) / self._world_size
            burdens = {n: self._whole[n][kind] for n, rank in ranks.items() if shares[rank] > limit}
            if burdens:
                return placements, max(burdens, key=burdens.__getitem__)
        return placements, None


def _sum(left: list[float], right: list[float]) -> list[float]:
    return [a + b for a, b in zip(left, right, strict=True)]
