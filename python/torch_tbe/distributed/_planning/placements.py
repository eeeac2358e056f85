"""The ways to put one table on ranks. A rank holds at most one shard of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..._config import checks
from ..._config.table import Table, rows_of


@dataclass(frozen=True)
class TableWise:
    """Places a whole table on one rank.

    Args:
        rank: That rank, counted within the module's process group.

    Example:
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table, TableWise
        >>> bags = ShardedEmbeddingBags([Table("user", 1000, 16)], plan={"user": TableWise(0)})
    """

    rank: int


@dataclass(frozen=True)
class RowWise:
    """Places equal blocks of a table's rows on ranks. An SSD table's ids are hashed instead.

    Args:
        ranks: The rank of each block; by default, all ranks.

    Example:
        >>> from torch_tbe.distributed import RowWise, Table, make_plan
        >>> make_plan([Table("user", 1000, 16)], 2, fixed={"user": RowWise()})["user"]
        RowWise(ranks=(0, 1))
    """

    ranks: Sequence[int] | None = None


@dataclass(frozen=True)
class ColumnWise:
    """Places equal blocks of a table's columns on ranks.

    To the optimizer, each block of a row is a row of its own.

    Args:
        ranks: The rank of each block; by default all ranks, or as many as there are columns.

    Example:
        >>> from torch_tbe.distributed import ColumnWise, Table, make_plan
        >>> make_plan([Table("user", 1000, 2)], 4, fixed={"user": ColumnWise()})["user"]
        ColumnWise(ranks=(0, 1))
    """

    ranks: Sequence[int] | None = None


@dataclass(frozen=True)
class Replicated:
    """Places a copy of a table on every rank. Its gradient travels, so it suits small tables.

    Example:
        >>> from torch_tbe.distributed import Replicated, ShardedEmbeddingBags, Table
        >>> bags = ShardedEmbeddingBags([Table("genre", 20, 8)], plan={"genre": Replicated()})
    """


Placement = TableWise | RowWise | ColumnWise | Replicated


class Box(NamedTuple):
    """The part of a table that a shard is."""

    rows: range
    columns: range


def read_placement(given: object, table: Table, on_ssd: bool, world_size: int) -> Placement:
    """``given``, checked and with its ranks spelled out."""
    label = f"the plan of table {table.name!r}"
    if not isinstance(given, Placement):
        raise ValueError(
            f"{label} is {given!r}; allowed are TableWise(rank), RowWise(), ColumnWise() and "
            "Replicated()"
        )
    if on_ssd and isinstance(given, ColumnWise | Replicated):
        raise ValueError(
            f"{label} is {type(given).__name__}; allowed for SSD tables are TableWise and RowWise"
        )
    if isinstance(given, Replicated):
        return given
    if isinstance(given, TableWise):
        return TableWise(checks.integer(given.rank, f"the rank in {label}", 0, world_size - 1))

    most = min(world_size, table.dim) if isinstance(given, ColumnWise) else world_size
    listed = range(most) if given.ranks is None else given.ranks
    if isinstance(listed, Sequence):
        ranks = tuple(checks.integer(r, f"a rank in {label}", 0, world_size - 1) for r in listed)
        if 1 <= len(set(ranks)) == len(ranks) <= most:
            return type(given)(ranks)
    raise ValueError(f"{label} has the ranks {listed!r}; allowed are 1 to {most} distinct ones")


def holders(placement: Placement, world_size: int) -> Sequence[int]:
    """The rank of each shard."""
    if isinstance(placement, TableWise):
        return (placement.rank,)
    if isinstance(placement, Replicated) or placement.ranks is None:
        return range(world_size)
    return placement.ranks


def column_shards(placement: Placement) -> int:
    return len(placement.ranks or ()) if isinstance(placement, ColumnWise) else 1


def column_blocks(dim: int, count: int) -> list[range]:
    return [range(dim * block // count, dim * (block + 1) // count) for block in range(count)]


def boxes(table: Table, placement: Placement, world_size: int) -> dict[int, Box]:
    """The shard of each rank that holds one, for a table in memory."""
    ranks = holders(placement, world_size)
    rows, columns = [range(rows_of(table))] * len(ranks), [range(table.dim)] * len(ranks)
    if isinstance(placement, RowWise):
        size = -(-rows_of(table) // len(ranks))  # as the bucketize op has it
        rows = [
            range(rows_of(table))[block * size : (block + 1) * size] for block in range(len(ranks))
        ]
    if isinstance(placement, ColumnWise):
        columns = column_blocks(table.dim, len(ranks))
    return {rank: Box(r, c) for rank, r, c in zip(ranks, rows, columns, strict=True) if r}


def overlap(left: range, right: range) -> range:
    return range(max(left.start, right.start), min(left.stop, right.stop))


def within(part: range, whole: range) -> slice:
    """Where ``part`` lies in a tensor that holds ``whole``."""
    return slice(part.start - whole.start, part.stop - whole.start)
