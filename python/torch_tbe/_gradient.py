"""The gradient of a lookup's output, and several of them as the gradient of one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._enums import BoundsCheckMode, PoolingMode
from ._lookup import Lookup

_PADDING, _BAD_INDEX = -1, -2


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

    It has the options of the first, which in a backward pass is the latest lookup. A bag lies
    between each two batches, and holds the indices that bad offsets have left outside all bags.
    """
    first = gradients[0]
    if len(gradients) == 1:
        return first
    is_sequence = first.lookup.pooling_mode == PoolingMode.NONE
    is_weighted = any(each.sample_weights is not None for each in gradients)
    between = first.values.new_zeros(int(first.lookup.tables[0, 1]))
    features, bags, indices, offsets, weights, values = [], [], [], [], [], []
    start = 0
    for each in gradients:
        own_indices, own_offsets = _within_bags(each)
        if is_sequence:  # only the bounds of features matter, so each becomes one bag
            count = len(each.lookup.feature_tables)
            own_bags = (len(own_offsets) - 1) // count
            own_offsets = own_offsets[::own_bags] if own_bags else own_offsets.expand(count + 1)
            values.append(each.values)
        else:
            own_bags_per_feature, blocks = _by_feature(each)
            bags += [*own_bags_per_feature, 1]
            values += [*blocks, between]
        features += [*each.lookup.feature_tables.tolist(), 0]
        indices.append(own_indices)
        offsets.append(own_offsets + start)
        start += len(own_indices)
        if is_weighted:
            given = each.sample_weights
            weights.append(between.new_ones(len(own_indices)) if given is None else given)

    feature_tables = torch.tensor(features[:-1], device="cpu")
    return OutputGradient(
        first.lookup._replace(feature_tables=feature_tables, batch_sizes=bags[:-1]),
        torch.cat(indices),
        torch.cat(offsets),
        torch.cat(weights) if is_weighted else None,
        torch.cat(values if is_sequence else values[:-1]),
    )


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
    return indices.masked_fill(is_outside, _BAD_INDEX if stays_bad else _PADDING), offsets


def _by_feature(gradient: OutputGradient) -> tuple[list[int], list[Tensor]]:
    """Each feature's number of bags, and the gradient as flat blocks in the order of the bags."""
    lookup, values = gradient.lookup, gradient.values
    dims = lookup.tables[lookup.feature_tables, 1].tolist()
    if not lookup.batch_sizes:
        return [len(values)] * len(dims), [block.flatten() for block in values.split(dims, 1)]
    features, ranks = range(len(dims)), len(lookup.batch_sizes) // len(dims)
    bags = [lookup.batch_sizes[f * ranks : (f + 1) * ranks] for f in features]
    blocks = values.split([bags[f][rank] * dims[f] for rank in range(ranks) for f in features])
    return list(map(sum, bags)), [block for f in features for block in blocks[f :: len(dims)]]
