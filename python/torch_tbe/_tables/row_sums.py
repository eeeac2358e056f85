"""Sums gradients by row. That needs no row, so it reads no store and cannot fill a cache."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .. import _ops
from .._config.enums import BoundsCheckMode
from .._config.specs import TableSpec
from .._ops import Batch, Place, RowGradients, TableLayout, TablePlace
from .gradient import OutputGradient, merge


def sum_by_row(gradients: Sequence[OutputGradient]) -> RowGradients:
    """What an update would give to the rule. On a GPU, it waits to learn the number of rows."""
    tables = len(gradients[0].lookup.layout.tables)
    if (lease := gradients[0].lookup.lease) is None:
        lookup, batch, values, _ = merge(gradients)
        sums = _ops.row_gradients(
            lookup.buffers, lookup.layout, batch, values, max_gradient=lookup.max_gradient
        )
    else:
        specs = lease.cache.options.specs
        sums = _sum_any_ids(merge([_without_cache(each, specs) for each in gradients]))
    return sums._replace(counts=sums.counts[:tables])  # merge may list the tables twice


def _places(rows: Sequence[int], dims: Sequence[int]) -> list[TablePlace]:
    return [TablePlace(n, dim, [Place(0, 0, dim)]) for n, dim in zip(rows, dims, strict=True)]


def _without_cache(gradient: OutputGradient, specs: Sequence[TableSpec]) -> OutputGradient:
    """Its layout then has the tables' own sizes, and not those of the cache's pools."""
    places = _places([spec.rows for spec in specs], [spec.dim for spec in specs])
    layout = gradient.lookup.layout.with_places(dict(enumerate(places)))
    mode = BoundsCheckMode.IGNORE.value  # the cache has checked the batch
    lookup = gradient.lookup._replace(layout=layout, lease=None, bounds_check_mode=mode)
    return gradient._replace(lookup=lookup)


def _sum_any_ids(gradient: OutputGradient) -> RowGradients:
    """The op cannot sort ids of 64 bits, so each id is replaced by its rank in its table."""
    lookup, batch, values, _ = gradient
    layout, dims = lookup.layout, lookup.layout.dims()
    indices, offsets, *_ = _ops.repair_batch(
        *batch[:2],
        feature_rows=layout.feature_rows(),
        batch_sizes=batch.batch_sizes,
        report_faults=False,
    )
    batch = Batch._make([indices, offsets, *batch[2:]])
    ids = [_replace_by_ranks(parts, indices) for parts in _ids_by_table(batch, layout)]
    frozen = layout.frozen()
    ranked = TableLayout.of(_places(list(map(len, ids)), dims), layout.feature_tables, frozen)
    # The op checks that all rows lie in a buffer, although it reads none.
    size = max(len(own) * dim for own, dim in zip(ids, dims, strict=True))
    buffers = [values.new_empty(size, dtype=torch.float32)]
    sums = _ops.row_gradients(buffers, ranked, batch, values, max_gradient=lookup.max_gradient)
    return sums._replace(rows=torch.cat([i[:n] for i, n in zip(ids, sums.counts, strict=True)]))


def _ids_by_table(batch: Batch, layout: TableLayout) -> list[list[Tensor]]:
    """A view of the indices of each of a table's features."""
    features, sizes = layout.feature_tables.tolist(), batch.batch_sizes
    sizes = sizes or [(len(batch.offsets) - 1) // len(features)] * len(features)
    first_bags = [*accumulate(sizes, initial=0)][:: len(sizes) // len(features)]
    bounds = batch.offsets[first_bags].tolist()
    result: list[list[Tensor]] = [[] for _ in layout.tables]
    for feature, table in enumerate(features):
        result[table].append(batch.indices[bounds[feature] : bounds[feature + 1]])
    return result


def _replace_by_ranks(parts: list[Tensor], like: Tensor) -> Tensor:
    """Returns the distinct ids. Padding is not among them, and stays -1."""
    ids, ranks = torch.cat([like.new_full([1], -1), *parts]).unique(return_inverse=True)
    padding = ranks[0]
    ranks = (ranks - (ranks > padding).long()).masked_fill_(ranks == padding, -1)
    for part, own in zip(parts, ranks[1:].split(list(map(len, parts)) or [0]), strict=False):
        part.copy_(own)
    distinct: Tensor = ids[ids != -1]
    return distinct
