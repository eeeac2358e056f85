"""The backward ops on shards in memory, and the sums by row that replicas and accumulation need."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _library
from .._autograd import Lookup
from .._enums import PoolingMode
from .._sparse import coalesced_matrix
from ._ranks import Ranks

_SUM = PoolingMode.SUM.value


class Bags(NamedTuple):
    """Bags and the flat gradient of their sums. The first five are arguments of the ops."""

    feature_tables: Tensor
    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    batch_sizes: list[int]
    gradient: Tensor


class RowSums(NamedTuple):
    rows: Tensor  # ascending and distinct
    values: Tensor


def update(lookup: Lookup, bags: Bags) -> None:
    rule = lookup.rule
    clock = (lookup.learning_rate, lookup.step, lookup.seed)
    batch = (lookup.buffers, lookup.tables, *bags[:5], _SUM, bags.gradient, None)
    _library.update(*batch, rule.optimizer, rule.parameters, *clock, *rule[2:])


def of_sample_weights(lookup: Lookup, bags: Bags) -> Tensor:
    batch = (lookup.buffers, lookup.tables, *bags[:3], bags.batch_sizes, _SUM, bags.gradient, None)
    decay = lookup.global_decay(lookup.learning_rate)
    result: Tensor = _library.per_sample_weights_gradient(*batch, None, *decay)
    return result


def of_tables(
    lookup: Lookup, bags: Bags, tables: Iterable[int], weights: Sequence[Tensor]
) -> dict[int, RowSums]:
    """The op sums into one buffer, so each table gets a call in which the others have no rows."""
    described = lookup.tables[:, :6].clone()
    described[:, 3] = 0  # the buffer
    others = described * described.new_tensor([0, 1, 0, 1, 1, 1])
    result = {}
    for table in tables:
        alone = others.clone()
        alone[table] = described[table]
        rows, values = _library.sparse_gradient(
            [weights[table]], alone, *bags[:5], _SUM, bags.gradient, None, weights[table].shape[1]
        )
        result[table] = RowSums(rows[0], values)
    return result


def gather(sums: Mapping[int, RowSums], ranks: Ranks) -> Bags:
    """All ranks' sums, in the same order on each, so that replicas stay equal to the bit."""
    counts = ranks.gather_counts([len(each.rows) for each in sums.values()])
    dims = counts.new_tensor([each.values.shape[1] for each in sums.values()])
    rows, values = _join(sums.values())
    return _bags_of_one(
        counts.new_tensor(list(sums) * ranks.size),
        counts.flatten().tolist(),
        ranks.gather(rows, counts.sum(1).tolist()),
        ranks.gather(values, (counts @ dims).tolist()),
    )


def accumulate(weights: Tensor, sums: RowSums) -> None:
    if len(sums.rows) > 0:
        gradient = coalesced_matrix(sums.rows[None], sums.values, weights.shape)
        weights.grad_dtype = torch.float32
        weights.grad = gradient if weights.grad is None else (weights.grad + gradient).coalesce()


def accumulated(weights: Sequence[Tensor]) -> Bags:
    sums = []
    for each in weights:
        if each.grad is None:
            nothing = each.new_empty(0, dtype=torch.float32)
            sums.append(RowSums(nothing.long(), nothing))
        else:
            gradient = each.grad.coalesce()
            sums.append(RowSums(gradient.indices()[0], gradient.values()))
    tables = torch.arange(len(weights), device="cpu")
    return _bags_of_one(tables, [len(each.rows) for each in sums], *_join(sums))


def _join(sums: Iterable[RowSums]) -> tuple[Tensor, Tensor]:
    rows, values = zip(*sums, strict=True)
    return torch.cat(rows), torch.cat([each.flatten() for each in values])


def _bags_of_one(tables: Tensor, counts: list[int], rows: Tensor, values: Tensor) -> Bags:
    return Bags(tables, rows, torch.arange(len(rows) + 1, device=rows.device), None, counts, values)
