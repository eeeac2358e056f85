"""The ids that an op takes, and the gradients by row that one gives."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._config import checks
from .._config.enums import PoolingMode

BatchSizes = Sequence[Sequence[int]]  # per feature and rank

_SUM, _SEQUENCE = PoolingMode.SUM.value, PoolingMode.NONE.value
_MAX_BAGS = _native.MAX_IDS - 1


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    batch_sizes: list[int]  # bags at [feature * ranks + rank]; empty if all have equally many
    pooling_mode: int = _SUM
    output_shape: Sequence[int] = ()  # only a lookup needs it


def make_batch(
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    sizes: BatchSizes | None,
    mode: int,
    dims: Sequence[int],
    total_dim: int,
) -> Batch:
    """``dims`` has each feature's, and ``total_dim`` is their sum."""
    if sizes is None:
        if mode == _SEQUENCE:
            return Batch(indices, offsets, weights, [], mode, [indices.numel(), dims[0]])
        shape = [(offsets.numel() - 1) // len(dims), total_dim]
        return Batch(indices, offsets, weights, [], mode, shape)
    try:
        ranks, bags = list(map(len, sizes)), list(map(sum, sizes))
    except TypeError:
        raise TypeError(
            "batch_size_per_feature_per_rank must have a list of integers for each feature"
        ) from None
    if len(ranks) != len(dims) or not 0 < min(ranks) == max(ranks):
        raise ValueError(
            f"batch_size_per_feature_per_rank has lists of lengths {ranks}; "
            f"each of {len(dims)} features needs one size per rank"
        )
    flat = list(itertools.chain.from_iterable(sizes))
    return Batch(indices, offsets, weights, flat, mode, [sum(map(operator.mul, bags, dims))])


def count_bags(offset_count: int, features: int, sizes: Sequence[int] | None) -> list[int]:
    """Each feature's, given ``batch_size_per_feature`` or ``None``."""
    if sizes is None:
        if offset_count == 0 or (offset_count - 1) % features:
            raise ValueError(
                f"offsets has {offset_count} entries; with {features} features it must have "
                f"{features} * batch size + 1"
            )
        return [(offset_count - 1) // features] * features
    name = "batch_size_per_feature"
    counts = [checks.integer(n, f"{name}[{f}]", 0, _MAX_BAGS) for f, n in enumerate(sizes)]
    if len(counts) != features or sum(counts) != offset_count - 1:
        raise ValueError(
            f"{name} is {counts}; it needs {features} sizes that add up to "
            f"{offset_count - 1}, one less than the entries of offsets"
        )
    return counts


def split_by_feature(
    output: Tensor, batch_sizes: Sequence[Sequence[int]], dims: Sequence[int]
) -> list[Sequence[Tensor]]:
    """Each feature's blocks, one per rank, of the flat output of a batch with variable sizes."""
    features, ranks = range(len(dims)), range(len(batch_sizes[0]))
    blocks = output.split([batch_sizes[f][rank] * dims[f] for rank in ranks for f in features])
    return [blocks[feature :: len(dims)] for feature in features]


class RowGradients(NamedTuple):
    """The summed gradient of each distinct row, table after table."""

    rows: Tensor  # ascending within a table
    values: Tensor  # flat, in FP32
    counts: list[int]  # the rows of each table

    @classmethod
    def join(cls, parts: Iterable["RowGradients"]) -> "RowGradients":
        first, *others = parts = list(parts)
        if not others:
            return first
        rows, values, counts = zip(*parts, strict=True)
        return cls(torch.cat(rows), torch.cat(values), [n for each in counts for n in each])

    def split(self, dims: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """Each table's rows, and their gradients as a matrix."""
        shapes = list(zip(self.counts, dims, strict=True))
        values = self.values.split([count * dim for count, dim in shapes])
        matrices = [each.view(shape) for each, shape in zip(values, shapes, strict=True)]
        return list(zip(self.rows.split(self.counts), matrices, strict=True))

    def as_batch(self) -> Batch:
        """A bag for each row and a feature for each table, so that ``values`` is its gradient."""
        offsets = torch.arange(len(self.rows) + 1, device=self.rows.device)
        return Batch(self.rows, offsets, None, self.counts)
