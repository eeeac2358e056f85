"""Reads the sparse gradient of a weight buffer as the gradients of its tables' rows."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._config.quantity import Quantity
from .._config.specs import TableSpec
from .._ops import RowGradients
from .._torch_internals import sparse_matrix


class GradientLayout:
    """The buffer of that name is a matrix, of which each row of a table takes one or more rows."""

    def __init__(self, specs: Sequence[TableSpec], weights: Quantity, name: str) -> None:
        offsets = weights.split(specs).offsets
        self.name = name
        self.tables = [t for t, spec in enumerate(specs) if weights.buffer_name(spec) == name]
        self._places = torch.tensor(
            [[offsets[t] for t in self.tables], [specs[t].dim for t in self.tables]], device="cpu"
        )

    def read(self, parameter: Tensor, gradient: Tensor | None) -> RowGradients:
        """The result has a count for each of ``tables``."""
        if gradient is None:
            entries = parameter.new_empty(0, dtype=torch.int64)
            return RowGradients(entries, entries.float(), [0] * len(self.tables))
        if not gradient.is_sparse:
            raise ValueError(
                f"the gradient of {self.name} is dense; only its lookups may add to it"
            )
        gradient = gradient.coalesce()
        entries = gradient.indices()[0]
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
        return RowGradients(rows, gradient.values().reshape(-1), row_counts)


def split_gradients(
    specs: Sequence[TableSpec], weights: Quantity, parameters: Mapping[str, Tensor]
) -> list[Tensor]:
    """Each table's sparse part of the gradients of ``parameters``; empty where there is none."""
    result = {}
    for name, parameter in parameters.items():
        layout = GradientLayout(specs, weights, name)
        parts = layout.read(parameter, parameter.grad).split([specs[t].dim for t in layout.tables])
        for table, (rows, values) in zip(layout.tables, parts, strict=True):
            result[table] = sparse_matrix(rows[None], values, weights.shape(specs[table]))
    return [result[table] for table in range(len(specs))]
