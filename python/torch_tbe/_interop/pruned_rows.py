"""Reads the arguments of FBGEMM's ``reset_embedding_weight_momentum``."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _native
from .._config import checks


def _require_integers(values: Tensor, name: str) -> None:
    checks.dense_tensor(values, name)
    if values.dim() != 1 or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be a 1-D tensor of int32 or int64")
    checks.integer(len(values), f"the length of {name}", 0, _native.MAX_IDS)


def pruned_rows(
    indices: Tensor,
    offsets: Tensor,
    features: Tensor,
    groups: Tensor,
    feature_table_map: Sequence[int],
    table_rows: Sequence[int],
) -> Iterator[tuple[int, Tensor]]:
    """The tables and rows that the arguments of ``reset_embedding_weight_momentum`` name."""
    _require_integers(indices, "pruned_indices")
    _require_integers(offsets, "pruned_indices_offsets")
    _require_integers(features, "logical_table_ids")
    _require_integers(groups, "buffer_ids")
    if features.shape != groups.shape:
        raise ValueError("logical_table_ids and buffer_ids must be of the same length")
    bounds = offsets.tolist()
    for i, (feature, group) in enumerate(zip(features.tolist(), groups.tolist(), strict=True)):
        checks.integer(feature, f"logical_table_ids[{i}]", 0, len(feature_table_map) - 1)
        checks.integer(group, f"buffer_ids[{i}]", 0, len(bounds) - 2)
        begin = checks.integer(bounds[group], f"pruned_indices_offsets[{group}]", 0, len(indices))
        name = f"pruned_indices_offsets[{group + 1}]"
        rows = indices[begin : checks.integer(bounds[group + 1], name, begin, len(indices))]
        table = feature_table_map[feature]
        for position in ((rows < 0) | (rows >= table_rows[table])).nonzero()[:1, 0].tolist():
            name = f"pruned_indices[{begin + position}], for table {table},"
            checks.integer(int(rows[position]), name, 0, table_rows[table] - 1)
        yield table, rows
