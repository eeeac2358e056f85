"""The gradient of a lookup's output, and several of them as the gradient of one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._enums import BoundsCheckMode, PoolingMode
from ._lookup import Lookup

_PADDING, _BAD_INDEX = -1, -2
_DIM, TRAINABLE = 1, 2  # columns of the ops' ``tables``


class OutputGradient(NamedTuple):
    """A batch, and the gradient of its output. ``lookup`` has the rate of its forward call."""

    lookup: Lookup
    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    values: Tensor
    grouping: Tensor | None = None


def merge(gradients: Sequence[OutputGradient]) -> OutputGradient:
    """One batch with the features of all, so that a row which several have read is updated once.

    It has the options of the first, which in a backward pass is the latest lookup.

    The offsets are joined whole, which puts one more bag between each two batches. That bag is a
    feature of its own, of table 0 and with a gradient of zero. It is empty, unless bad offsets have
    left indices outside all bags.
    """
    first = gradients[0]
    if len(gradients) == 1:
        return first
    lookup, own_features = _common_tables([each.lookup for each in gradients])
    is_sequence = lookup.pooling_mode == PoolingMode.NONE
    is_weighted = any(each.sample_weights is not None for each in gradients)
    features: list[int] = []
    bags: list[int] = []
    indices, offsets, weights, values = [], [], [], []
    start = 0
    for each, its_features in zip(gradients, own_features, strict=True):
        if features and not is_sequence:
            bags.append(1)
            values.append(each.values.new_zeros(int(lookup.tables[0, _DIM])))
        features += [0, *its_features] if features else its_features

        own_indices, own_offsets = _within_bags(each)
        if is_sequence:  # only the bounds of features matter, so each becomes one bag
            count = len(its_features)
            own_bags = (len(own_offsets) - 1) // count
            own_offsets = own_offsets[::own_bags] if own_bags else own_offsets.expand(count + 1)
            values.append(each.values)
        else:
            bags_per_feature, blocks = _by_feature(each)
            bags += bags_per_feature
            values += blocks
        indices.append(own_indices)
        offsets.append(own_offsets + start)
        start += len(own_indices)
        if is_weighted:
            given = each.sample_weights
            weights.append(each.values.new_ones(len(own_indices)) if given is None else given)

    return OutputGradient(
        lookup._replace(feature_tables=torch.tensor(features, device="cpu"), batch_sizes=bags),
        torch.cat(indices),
        torch.cat(offsets),
        torch.cat(weights) if is_weighted else None,
        torch.cat(values),
    )


def _common_tables(lookups: Sequence[Lookup]) -> tuple[Lookup, list[list[int]]]:
    """The first lookup with tables that serve all, and each lookup's features among those.

    A table may have been frozen for only some. So all are listed twice: trainable, and frozen.
    """
    first = lookups[0]
    if all(each.tables is first.tables for each in lookups):
        return first, [each.feature_tables.tolist() for each in lookups]
    count, tables = len(first.tables), first.tables.repeat(2, 1)
    tables[:, TRAINABLE] = torch.arange(2 * count, device="cpu") < count
    features = [
        each.feature_tables + count * (1 - each.tables[each.feature_tables, TRAINABLE])
        for each in lookups
    ]
    row_ids = None if first.row_ids is None else first.row_ids.repeat(2, 1)
    return first._replace(tables=tables, row_ids=row_ids), [each.tolist() for each in features]


def _within_bags(gradient: OutputGradient) -> tuple[Tensor, Tensor]:
    """Indices and offsets that train the same rows when other batches lie before and after them.

    Where a bad batch is to update nothing, it stays bad.
    """
    indices, offsets = gradient.indices, gradient.offsets.long()
    stays_bad = gradient.lookup.bounds_check_mode == BoundsCheckMode.RAISE
    if not stays_bad:
        offsets = offsets.clamp(0, len(indices)).cummax(0).values
    positions = torch.arange(len(indices), device=indices.device)
    is_outside = (positions < offsets[0]) | (positions >= offsets[-1])
    if stays_bad:
        is_outside |= (offsets.diff() < 0).any()
    return indices.masked_fill(is_outside, _BAD_INDEX if stays_bad else _PADDING), offsets


def _by_feature(gradient: OutputGradient) -> tuple[list[int], list[Tensor]]:
    """Each feature's number of bags, and the gradient as flat blocks in the order of the bags."""
    lookup, values = gradient.lookup, gradient.values
    dims = lookup.tables[lookup.feature_tables, _DIM].tolist()
    if not lookup.batch_sizes:
        return [len(values)] * len(dims), [block.flatten() for block in values.split(dims, 1)]
    features, ranks = range(len(dims)), len(lookup.batch_sizes) // len(dims)
    bags = [lookup.batch_sizes[f * ranks : (f + 1) * ranks] for f in features]
    blocks = values.split([bags[f][rank] * dims[f] for rank in range(ranks) for f in features])
    return list(map(sum, bags)), [block for f in features for block in blocks[f :: len(dims)]]
