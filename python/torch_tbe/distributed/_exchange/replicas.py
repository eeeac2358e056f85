"""The gradient of replicated tables. Each rank sums its own by row, and sends only those rows."""

import operator

from torch import Tensor

from ..._ops import RowGradients, row_gradients_of_size
from ..._tables.gradient import OutputGradient
from .output_dist import Gathered


def gather_by_row(
    own: OutputGradient, replicas: dict[int, int], distinct_rows: list[list[int]], rank: int
) -> tuple[OutputGradient, list[Gathered]]:
    """The gradient of all ranks, and the arrays that must be gathered to fill it.

    Every rank adds the same sums in the same order, so the replicas stay equal to the bit.
    ``replicas`` has each table's position in a rank's ``distinct_rows``.
    """
    layout, dtype = own.lookup.layout, own.values.dtype
    dims, trainable = layout.dims(), layout.trainable()
    tables = [table for table in replicas if trainable[table]] or [next(iter(replicas))]
    counts = [[each[replicas[t]] * trainable[t] for t in tables] for each in distinct_rows]
    rows = list(map(sum, counts))
    elements = [sum(map(operator.mul, each, (dims[t] for t in tables))) for each in counts]
    own_rows, own_values = row_gradients_of_size(
        own.lookup.buffers, layout, own.batch, own.values, [rows[rank], elements[rank]]
    )
    sums = RowGradients(
        own_rows.new_empty(sum(rows)),
        own_values.new_empty(sum(elements)),
        [count for each in counts for count in each],
    )

    def as_bits(mine: Tensor, sizes: list[int], of_all: Tensor) -> Gathered:
        """In the message's dtype, but not rounded: a hot row's sum could overflow FP16."""
        scale = mine.itemsize // dtype.itemsize
        return Gathered(mine.view(dtype), [size * scale for size in sizes], of_all.view(dtype))

    arrays = [as_bits(own_rows, rows, sums.rows), as_bits(own_values, elements, sums.values)]
    return OutputGradient.of_rows(own.lookup, tables * len(counts), sums), arrays
