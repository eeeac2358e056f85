"""Where every table lies, and what that costs each rank."""

from collections.abc import Iterator, Mapping, Sequence

from ..._config.checks import format_bytes
from ..._config.table import spec_of
from .costs import LOOKUPS, Costs, RankLoad
from .groups import Group
from .placements import ColumnWise, Placement, RowWise, holders, read_placement

_MOST_RANKS_LISTED = 8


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

    def __init__(self, placements: Mapping[str, Placement], costs: Costs) -> None:
        self._placements = dict(placements)
        self.costs = costs  # for this package; it is no public name

    def __getitem__(self, name: str) -> Placement:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __repr__(self) -> str:
        return f"ShardingPlan({self._placements})"

    def loads(self) -> list[RankLoad]:
        """What it asks of each rank."""
        costs = self.costs
        total = sum((costs.of(*each) for each in self.items()), costs.nothing())
        total += sum(costs.of_store(group) for group in costs.groups if group.on_ssd)
        return [RankLoad(*map(int, row)) for row in total.ceil().tolist()]

    def __str__(self) -> str:
        tables = [["table", "rows", "dim", "sharding", "ranks", "bytes"]]
        for name, placement in self.items():
            table, _ = self.costs.tables[name]
            size = format_bytes(int(self.costs.of(name, placement)[:, :LOOKUPS].sum()))
            where = [type(placement).__name__, self._ranks(placement)]
            shape = ["hashed" if table.rows is None else f"{table.rows:,}", str(table.dim)]
            tables.append([name, *shape, *where, size if name in self.costs.rows else "unknown"])
        loads = self.loads()
        lookups = sum(load.lookups for load in loads) or 1
        traffic = f"sends per {self.costs.batch_size:,} samples"
        ranks = [["rank", "device", "host", "ssd", "lookups", traffic]]
        for rank, load in enumerate(loads):
            share, sent = f"{100 * load.lookups / lookups:.3g}%", format_bytes(load.traffic)
            ranks.append([str(rank), *map(format_bytes, load[:LOOKUPS]), share, sent])
        is_complete = len(self.costs.rows) == len(self)
        note = "" if is_complete else "\nThe ranks' bytes leave out the rows of unknown number."
        return f"{_align(tables)}\n\n{_align(ranks)}{note}"

    def _ranks(self, placement: Placement) -> str:
        size = self.costs.world_size
        ranks = list(holders(placement, size))
        is_spread = len(ranks) > 1 or isinstance(placement, RowWise | ColumnWise)
        if is_spread and ranks == list(range(size)):
            return "all"
        is_short = len(ranks) <= _MOST_RANKS_LISTED
        return ",".join(map(str, ranks)) if is_short else f"{len(ranks)} of {size}"


def costs_like(plan: object, groups: Sequence[Group], world_size: int) -> Costs:
    """With the batch size and the expected rows that ``plan`` was made for, if it has any."""
    if not isinstance(plan, ShardingPlan):
        return Costs(groups, world_size)
    stored = {t.name: spec_of(t).most_rows for g in groups if g.on_ssd for t in g.tables}
    expected = {name: min(n, stored[name]) for name, n in plan.costs.rows.items() if name in stored}
    return Costs(groups, world_size, plan.costs.batch_size, expected)


def _align(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
