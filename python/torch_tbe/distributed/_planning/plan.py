"""Where every table lies, and what that costs each rank."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._config.checks import format_bytes
from ..._config.table import Table, features_of
from .groups import Group
from .placements import ColumnWise, Placement, RowWise, boxes, holders, read_placement


class Load(NamedTuple):
    memory: int  # bytes of weights and states
    lookups: float  # elements read when every rank sends one sample


def loads(table: Table, group: Group, placement: Placement, world_size: int) -> dict[int, Load]:
    """What a table costs each rank that holds a part of it."""
    ranks = holders(placement, world_size)
    lookups = len(features_of(table)) * table.pooling_factor * table.dim * world_size / len(ranks)
    if group.on_ssd:
        return dict.fromkeys(ranks, Load(0, lookups))
    return {
        rank: Load(len(box.rows) * group.row_bytes(len(box.columns)), lookups)
        for rank, box in boxes(table, placement, world_size).items()
    }


def read_plan(plan: object, groups: Sequence[Group], world_size: int) -> dict[str, Placement]:
    """The checked placements of the tables that ``plan`` names."""
    if not isinstance(plan, Mapping):
        raise ValueError(f"plan is {plan!r}; allowed is a mapping from table names to placements")
    known = {table.name: (table, group.on_ssd) for group in groups for table in group.tables}
    for name in plan.keys() - known.keys():
        raise ValueError(f"the plan names {name!r}, but the tables are {list(known)}")
    return {name: read_placement(plan[name], *known[name], world_size) for name in plan}


class ShardingPlan(Mapping[str, Placement]):
    """The placement of each table, by name. It prints as a table, with each rank's load.

    ``make_plan`` returns one, and a sharded module has one as ``plan``.

    Example:
        >>> from torch_tbe.distributed import Table, make_plan
        >>> dict(make_plan([Table("user", 1000, 16), Table("item", 1000, 16)], 2))
        {'user': TableWise(rank=0), 'item': TableWise(rank=1)}
    """

    def __init__(
        self, placements: Mapping[str, Placement], groups: Sequence[Group], world_size: int
    ) -> None:
        self._placements = dict(placements)
        self._tables = {table.name: (table, group) for group in groups for table in group.tables}
        self._world_size = world_size

    def __getitem__(self, name: str) -> Placement:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __repr__(self) -> str:
        return f"ShardingPlan({self._placements})"

    def __str__(self) -> str:
        memory, lookups = [0] * self._world_size, [0.0] * self._world_size
        tables = [["table", "rows", "dim", "sharding", "ranks", "memory"]]
        for name, placement in self._placements.items():
            table, group = self._tables[name]
            per_rank = loads(table, group, placement, self._world_size)
            for rank, load in per_rank.items():
                memory[rank] += load.memory
                lookups[rank] += load.lookups
            total = sum(load.memory for load in per_rank.values())
            size = "on SSD" if group.on_ssd else format_bytes(total)
            kind = type(placement).__name__
            tables.append([name, f"{table.rows:,}", str(table.dim), kind, self._ranks(name), size])
        ranks = [["rank", "memory", "lookups"]] + [
            [str(rank), format_bytes(memory[rank]), f"{lookups[rank] / (sum(lookups) or 1):.0%}"]
            for rank in range(self._world_size)
        ]
        return f"{_align(tables)}\n\n{_align(ranks)}"

    def _ranks(self, name: str) -> str:
        placement = self._placements[name]
        ranks = list(holders(placement, self._world_size))
        is_spread = len(ranks) > 1 or isinstance(placement, RowWise | ColumnWise)
        is_all = is_spread and ranks == list(range(self._world_size))
        return "all" if is_all else ",".join(map(str, ranks))


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
