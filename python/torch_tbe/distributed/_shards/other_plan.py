"""Loads the ranks' state dicts when their rows were placed by another plan."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from .._planning.placements import Box, boxes
from .._ranks import Ranks
from .._values import PIECE_BYTES, ShardedValues
from .memory import MemoryShards, key_of
from .memory_move import MemoryMove, OldShards, TableMove
from .state_dict import TABLES_KEY


def in_own_plan(
    groups: Sequence[MemoryShards], state_dict: dict[str, Any], ranks: Ranks
) -> dict[str, Any]:
    """The dict with this rank's rows in place of the saved ones, where the two differ.

    A table is moved if its saved shards have whole rows, and the ranks together have each row once.
    Anything else is left as it is, for the load to take or refuse.
    """
    if ranks.size == 1:
        return state_dict
    tables = [(shards, table) for shards in groups for table in range(len(shards.placements))]
    with ranks.together():
        saved = [_saved_entries(*each, state_dict) for each in tables]
        spans = [entries and _rows_of(next(iter(entries.values()))) for entries in saved]
        pairs = zip(spans, tables, strict=True)
        differs = any(span and range(*span) != s.box(table).rows for span, (s, table) in pairs)
    if not any(ranks.gather_values(differs or None)):
        return state_dict

    of_tables = zip(*ranks.gather_values(spans), strict=True)
    with ranks.together():
        moves = []
        for (shards, table), entries, of_ranks in zip(tables, saved, of_tables, strict=True):
            config = shards.group.tables[table]
            if not (all(of_ranks) and _has_each_row_once(of_ranks, config.rows)):
                continue
            columns = range(config.dim)
            held = {r: Box(range(a, b), columns) for r, (a, b) in enumerate(of_ranks) if a < b}
            if held != boxes(config, shards.placements[table], ranks.size):
                own = [each.local.to(ranks.device).contiguous() for each in entries.values()]
                old = OldShards(held, own)
                moves.append((entries, TableMove(shards, table, shards.placements[table], old)))
        move = MemoryMove([table for _, table in moves], ranks, PIECE_BYTES)
    move.run()
    result = dict(state_dict)
    for entries, moved in moves:
        box = moved.shards.box(moved.position)
        for (key, entry), local in zip(entries.items(), moved.tensors, strict=True):
            corner = [box.rows.start, box.columns.start][: local.dim()]
            result[key] = ShardedValues(entry.shape, local, corner)
    return result


def _saved_entries(
    shards: MemoryShards, table: int, state_dict: Mapping[str, Any]
) -> dict[str, ShardedValues]:
    """The table's weights and states by key. Empty unless they fit it, and have whole rows."""
    prefix, own = f"{TABLES_KEY}.{shards.group.tables[table].name}.", shards.entries(table)
    result = {}
    for quantity in shards.storage.quantities:
        like, key = own[key_of(quantity)], prefix + key_of(quantity)
        saved = state_dict.get(key)
        if not isinstance(saved, ShardedValues) or (saved.shape, saved.dtype) != (
            like.shape,
            like.dtype,
        ):
            return {}
        if saved.local.shape[1:] != saved.shape[1:] or saved.dim() != (
            1 if quantity.per_row else 2
        ):
            return {}
        result[key] = saved
    return result if len(set(map(_rows_of, result.values()))) == 1 else {}


def _rows_of(entry: ShardedValues) -> tuple[int, int]:
    return entry.corner[0], entry.corner[0] + len(entry.local)


def _has_each_row_once(spans: Sequence[Sequence[int]], rows: int) -> bool:
    ordered = [
        (0, 0),
        *sorted((start, stop) for start, stop in spans if start < stop),
        (rows, rows),
    ]
    return all(before[1] == after[0] for before, after in pairwise(ordered))
