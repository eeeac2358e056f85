"""The gradient of a lookup's output, and several of them as the gradient of one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._config.enums import PoolingMode
from .._ops import Batch, RowGradients, TableLayout
from .lookup import Lookup

_BAD_INDEX = -2


class OutputGradient(NamedTuple):
    lookup: Lookup  # with the learning rate of its forward call
    batch: Batch
    values: Tensor
    grouping: Tensor | None = None

    @classmethod
    def of_rows(cls, lookup: Lookup, tables: Sequence[int], sums: RowGradients) -> "OutputGradient":
        """What gives an update these sums. ``tables`` has an entry for each of their counts."""
        lookup = lookup._replace(layout=lookup.layout.with_features(tables), max_gradient=None)
        return cls(lookup, sums.as_batch(), sums.values)

    def fetch_rows(self) -> None:
        """Brings rows back that have left the cache. That can fail, which the update must not."""
        if (lease := self.lookup.lease) is not None:
            with lease.cache:
                lease.in_slots(self.batch, updates=True)

    def unadmitted_ids(self) -> Tensor | None:
        """Under admission, a flag for each id that trains no row. It may have to read the store."""
        if (lease := self.lookup.lease) is None or not lease.cache.options.counters:
            return None
        with lease.cache:
            return lease.in_slots(self.batch, updates=False).indices < 0

    def of_sample_weights(self, feature_requires_grad: Tensor | None = None) -> Tensor:
        lookup, batch = self.lookup, self.batch
        assert batch.sample_weights is not None
        if lookup.device_lease is not None:
            with lookup.in_device_slots(batch, updates=False) as on_device:
                gradient = OutputGradient(*on_device, self.values)
                return gradient.of_sample_weights(feature_requires_grad)
        if lookup.lease is None:
            result = self._multiply_with_rows(batch, feature_requires_grad)
        else:
            with lookup.lease.cache:
                in_slots = lookup.lease.in_slots(batch, updates=False)
                result = self._multiply_with_rows(in_slots, feature_requires_grad)
        return result.to(batch.sample_weights.dtype)

    def _multiply_with_rows(self, batch: Batch, feature_requires_grad: Tensor | None) -> Tensor:
        lookup = self.lookup
        return _ops.per_sample_weights_gradient(
            lookup.buffers,
            lookup.layout,
            batch,
            self.values,
            max_gradient=lookup.max_gradient,
            feature_requires_grad=feature_requires_grad,
            decay=lookup.pending_decay(),
            grouping=self.grouping,
        )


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
    layout, own_features = _common_layout([each.lookup.layout for each in gradients])
    is_sequence = first.batch.pooling_mode == PoolingMode.NONE
    is_weighted = any(each.batch.sample_weights is not None for each in gradients)
    features: list[int] = []
    bags: list[int] = []
    indices, offsets, weights, values = [], [], [], []
    start = 0
    for each, its_features in zip(gradients, own_features, strict=True):
        if features and not is_sequence:
            bags.append(1)
            values.append(each.values.new_zeros(layout.dims()[0]))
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
            given = each.batch.sample_weights
            weights.append(each.values.new_ones(len(own_indices)) if given is None else given)
    batch = Batch(
        torch.cat(indices),
        torch.cat(offsets),
        torch.cat(weights) if is_weighted else None,
        bags,
        first.batch.pooling_mode,
    )
    lookup = first.lookup._replace(layout=layout.with_features(features))
    return OutputGradient(lookup, batch, torch.cat(values))


def _common_layout(layouts: Sequence[TableLayout]) -> tuple[TableLayout, list[list[int]]]:
    """A layout that serves all, and each one's features in it.

    A table may have been frozen for only some of the lookups. Then it is listed twice.
    """
    first = layouts[0]
    features = [each.feature_tables.tolist() for each in layouts]
    if all(each.tables is first.tables for each in layouts):
        return first, features
    for own, each in zip(features, layouts, strict=True):
        trainable = each.trainable()
        own[:] = [table if trainable[table] else len(trainable) + table for table in own]
    return first.trainable_and_frozen(), features


def _within_bags(gradient: OutputGradient) -> tuple[Tensor, Tensor]:
    """Indices and offsets that train the same rows when other batches lie before and after them."""
    lookup, batch = gradient.lookup, gradient.batch
    indices, offsets, *_ = _ops.repair_batch(
        batch.indices,
        batch.offsets,
        feature_rows=lookup.layout.feature_rows(),
        batch_sizes=batch.batch_sizes,
        report_faults=False,
    )
    if not lookup.raises_late():
        return indices, offsets
    # The update must still see that the batch is bad. Among others, bad offsets could look good.
    is_bad = (offsets != batch.offsets).any() | (offsets[0] != 0) | (offsets[-1] != len(indices))
    return batch.indices.masked_fill(is_bad, _BAD_INDEX), batch.offsets.long()


def _by_feature(gradient: OutputGradient) -> tuple[list[int], list[Tensor]]:
    """Each feature's number of bags, and the gradient as flat blocks in the order of the bags."""
    sizes, values = gradient.batch.batch_sizes, gradient.values
    dims = gradient.lookup.layout.feature_dims()
    if not sizes:
        return [len(values)] * len(dims), [block.flatten() for block in values.split(dims, 1)]
    ranks = len(sizes) // len(dims)
    bags = [sizes[first : first + ranks] for first in range(0, len(sizes), ranks)]
    blocks = [block for own in _ops.split_by_feature(values, bags, dims) for block in own]
    return list(map(sum, bags)), blocks
