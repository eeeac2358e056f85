"""Loads the ranks' state dicts when their rows were placed by another plan."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ..._config.quantity import Quantity
from ..._config.table import rows_of
from .._planning.placements import Box, boxes
from .._values import PIECE_BYTES, ShardedValues
from .arrays import ArrayShards, key_of
from .memory import MemoryShards
from .memory_move import MemoryMove, OldShards, TableMove


def in_own_plan(
    shards: ArrayShards, quantities: Sequence[Quantity], saved: Sequence[Mapping[str, Any]]
) -> list[dict[str, ShardedValues]]:
    """For each table, entries with this rank's rows, where the ``saved`` ones have others.

    ``saved`` has each table's entries by their quantity's key. A table is moved if its saved shards
    have whole rows, and the ranks together have each row once. Anything else is left for the load
    to take or refuse. All ranks call this.
    """
    ranks, result = shards.ranks, [dict[str, ShardedValues]() for _ in saved]
    if ranks.size == 1 or not quantities or not isinstance(shards, MemoryShards):
        return result
    with ranks.together():
        found = [_whole_rows(shards, t, quantities, entries) for t, entries in enumerate(saved)]
        spans = [_rows_of(entries[0]) if entries else None for entries in found]
        differs = any(span and range(*span) != shards.box(t).rows for t, span in enumerate(spans))
    if not any(ranks.gather_values(differs or None)):
        return result

    of_tables, moves = zip(*ranks.gather_values(spans), strict=True), []
    with ranks.together():
        for table, of_ranks in enumerate(of_tables):
            config, placement = shards.group.tables[table], shards.placements[table]
            if not (all(of_ranks) and _has_each_row_once(of_ranks, rows_of(config))):
                continue
            columns = range(config.dim)
            held = {r: Box(range(a, b), columns) for r, (a, b) in enumerate(of_ranks) if a < b}
            if held != boxes(config, placement, ranks.size):
                own = [each.local.to(ranks.device).contiguous() for each in found[table]]
                moves.append(TableMove(shards, table, placement, OldShards(held, quantities, own)))
        move = MemoryMove(moves, ranks, PIECE_BYTES)
    move.run()
    for moved in moves:
        table, box = moved.position, shards.box(moved.position)
        for quantity, entry, local in zip(quantities, found[table], moved.tensors, strict=True):
            corner = [box.rows.start, box.columns.start][: local.dim()]
            result[table][key_of(quantity)] = ShardedValues(entry.shape, local, corner)
    return result


def _whole_rows(
    shards: MemoryShards, table: int, quantities: Sequence[Quantity], saved: Mapping[str, Any]
) -> list[ShardedValues]:
    """The entry of each quantity. Empty unless all fit the table, and have the same whole rows."""
    own, result = shards.entries(table), []
    for quantity in quantities:
        like, entry = own[key_of(quantity)], saved.get(key_of(quantity))
        if not isinstance(entry, ShardedValues):
            return []
        fits = entry.shape == like.shape and entry.dtype == like.dtype
        is_by_column_shard = quantity.per_row and entry.dim() == 2
        if not fits or is_by_column_shard or entry.local.shape[1:] != entry.shape[1:]:
            return []
        result.append(entry)
    return result if len(set(map(_rows_of, result))) == 1 else []


def _rows_of(entry: ShardedValues) -> tuple[int, int]:
    return entry.corner[0], entry.corner[0] + len(entry.local)


def _has_each_row_once(spans: Sequence[Sequence[int]], rows: int) -> bool:
    held = sorted((start, stop) for start, stop in spans if start < stop)
    return all(before[1] == after[0] for before, after in pairwise([(0, 0), *held, (rows, rows)]))
