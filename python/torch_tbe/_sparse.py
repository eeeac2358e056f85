"""The sparse gradients that ``OptimType.NONE`` leaves on the weight buffers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._layout import Quantity
from ._specs import TableSpec


def coalesced_matrix(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """In torch 2.11, ``torch.sparse_coo_tensor`` warns of skipped checks even when told to skip."""
    matrix: Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        1,
        1,
        shape,
        rows,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=True,
    )
    return matrix


class RowGradients(NamedTuple):
    """The gradient of one buffer, table after table."""

    rows: Tensor  # ascending within a table
    row_counts: list[int]  # per table
    values: Tensor  # flat


class GradientLayout:
    """How the entries of one weight buffer's gradient map to the rows of its tables."""

    def __init__(self, specs: Sequence[TableSpec], weights: Quantity, name: str) -> None:
        offsets = weights.split(specs).offsets
        self.name = name
        self.tables = [t for t, spec in enumerate(specs) if weights.buffer_name(spec) == name]
        self._places = torch.tensor(
            [[offsets[t] for t in self.tables], [specs[t].dim for t in self.tables]], device="cpu"
        )

    def read(self, parameter: Tensor) -> RowGradients:
        entries, values = _entries(self.name, parameter)
        first_entries, entries_per_row = self._places.to(entries.device) // parameter.shape[1]
        starts = torch.searchsorted(entries, first_entries)
        counts = starts.diff(append=starts.new_tensor([len(entries)])) // entries_per_row
        # Only the first entry of each row is read, so narrow entries cost no more than wide ones.
        row_counts = counts.tolist()
        tables = torch.repeat_interleave(counts, output_size=sum(row_counts))
        ranks = (
            torch.arange(len(tables), device=entries.device) - (counts.cumsum(0) - counts)[tables]
        )
        lengths = entries_per_row[tables]
        rows = (entries[starts[tables] + ranks * lengths] - first_entries[tables]) // lengths
        return RowGradients(rows, row_counts, values.reshape(-1))


def split_gradients(
    specs: Sequence[TableSpec], weights: Quantity, parameters: Mapping[str, Tensor]
) -> list[Tensor]:
    """Each table's sparse part of the gradients of ``parameters``; empty where there is none."""
    result = {}
    for name, parameter in parameters.items():
        layout = GradientLayout(specs, weights, name)
        all_rows, counts, values = layout.read(parameter)
        begin = 0
        for table, rows in zip(layout.tables, all_rows.split(counts), strict=True):
            spec = specs[table]
            end = begin + len(rows) * spec.dim
            result[table] = coalesced_matrix(
                rows[None],
                values[begin:end].view(len(rows), spec.dim),
                weights.shape(spec),
            )
            begin = end
    return [result[table] for table in range(len(specs))]


def _entries(name: str, parameter: Tensor) -> tuple[Tensor, Tensor]:
    if parameter.grad is None:
        no_values = parameter.new_empty((0, parameter.shape[1]), dtype=torch.float32)
        return parameter.new_empty(0, dtype=torch.int64), no_values
    if not parameter.grad.is_sparse:
        raise ValueError(f"the gradient of {name} is dense; only its lookups may add to it")
    gradient = parameter.grad.coalesce()
    return gradient.indices()[0], gradient.values()
