"""The ids that an op takes, and the gradients by row that one gives."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._config.enums import PoolingMode

_SUM = PoolingMode.SUM.value


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    batch_sizes: list[int]  # bags at [feature * ranks + rank]; empty if all have equally many
    pooling_mode: int = _SUM
    output_shape: Sequence[int] = ()  # only a lookup needs it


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
