"""Loads vectors piece by piece, so that no rank holds a whole table."""

from typing import Any

import torch
from torch import Tensor

from .. import _values
from .shards import Shards


def check_vectors(shards: Shards, table: int, vectors: Any, ids: Tensor | None) -> None:
    config = shards.group.tables[table]
    if ids is None and config.rows is None:
        raise ValueError(f"table {config.name!r} is hashed, so the vectors need their ids")
    if ids is not None:
        if not (isinstance(ids, Tensor) and ids.dim() == 1 and ids.dtype == torch.int64):
            raise ValueError("ids must be a 1-D tensor of int64 or uint64")
        is_outside = ids[:0] if config.rows is None else (ids < 0) | (ids >= config.rows)
        for position in is_outside.nonzero()[:1, 0].tolist():
            raise ValueError(
                f"ids[{position}] is {int(ids[position])}, outside the valid range "
                f"[0, {config.rows}) of table {config.name!r}"
            )
        if len(ids.unique()) < len(ids):
            raise ValueError("ids names a row twice")
    wanted = [config.rows if ids is None else len(ids), config.dim]
    if (found := list(getattr(vectors, "shape", []))) != wanted:
        raise ValueError(f"vectors has shape {found}, but table {config.name!r} needs {wanted}")


def load_vectors(shards: Shards, table: int, vectors: Any, ids: Tensor | None) -> None:
    shard = shards.local_shard(table)
    if shard is None:
        return
    positions = shard.rows if ids is None else range(len(ids))
    size = max(_values.PIECE_BYTES // (shards.group.tables[table].dim * 8), 1)
    for first in positions[::size]:
        end = min(first + size, positions.stop)
        piece = vectors[first:end]
        # torch.tensor copies, since a mapped NumPy file is read-only.
        values = piece.detach() if isinstance(piece, Tensor) else torch.tensor(piece, device="cpu")
        rows = torch.arange(first, end, device="cpu") if ids is None else ids[first:end].cpu()
        shards.write_weights(table, rows, values.cpu())
