"""The sums by row that replicas and accumulation need."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _library
from .._gradient import OutputGradient
from .._lookup import Lookup
from ._ranks import Ranks


class RowSums(NamedTuple):
    rows: Tensor  # ascending and distinct
    values: Tensor


def of_tables(
    gradient: OutputGradient, tables: Iterable[int], weights: Sequence[Tensor]
) -> dict[int, RowSums]:
    """The op sums into one buffer, so each table gets a call in which the others have no rows."""
    lookup = gradient.lookup
    described = lookup.tables[:, :6].clone()
    described[:, 3] = 0  # the buffer
    others = described * described.new_tensor([0, 1, 0, 1, 1, 1])
    result = {}
    for table in tables:
        alone = others.clone()
        alone[table] = described[table]
        rows, values = _library.sparse_gradient(
            [weights[table]],
            alone,
            lookup.feature_tables,
            gradient.indices,
            gradient.offsets,
            gradient.sample_weights,
            lookup.batch_sizes,
            lookup.pooling_mode,
            gradient.values,
            None,
            weights[table].shape[1],
        )
        result[table] = RowSums(rows[0], values)
    return result


def gather(lookup: Lookup, sums: Mapping[int, RowSums], ranks: Ranks) -> OutputGradient:
    """All ranks' sums, in the same order on each, so that replicas stay equal to the bit."""
    counts = ranks.gather_counts([len(each.rows) for each in sums.values()])
    dims = counts.new_tensor([each.values.shape[1] for each in sums.values()])
    rows, values = _join(sums.values())
    return _bags_of_one(
        lookup,
        counts.new_tensor(list(sums) * ranks.size),
        counts.flatten().tolist(),
        ranks.gather(rows, counts.sum(1).tolist()),
        ranks.gather(values, (counts @ dims).tolist()),
    )


def of_sums(lookup: Lookup, sums: Sequence[RowSums]) -> OutputGradient:
    """``sums`` has an entry for each table."""
    tables = torch.arange(len(sums), device="cpu")
    return _bags_of_one(lookup, tables, [len(each.rows) for each in sums], *_join(sums))


def _join(sums: Iterable[RowSums]) -> tuple[Tensor, Tensor]:
    rows, values = zip(*sums, strict=True)
    return torch.cat(rows), torch.cat([each.flatten() for each in values])


def _bags_of_one(
    lookup: Lookup, tables: Tensor, counts: list[int], rows: Tensor, values: Tensor
) -> OutputGradient:
    offsets = torch.arange(len(rows) + 1, device=rows.device)
    lookup = lookup._replace(feature_tables=tables, batch_sizes=counts)
    return OutputGradient(lookup, rows, offsets, None, values)
