"""The gradient of replicated tables. Each rank sums its own by row, and sends only those rows."""

import operator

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
        own.values.new_empty(sum(elements)),
        [count for each in counts for count in each],
    )
    per_row = own_rows.itemsize // dtype.itemsize  # the rows' bits travel among the values
    return OutputGradient.of_rows(own.lookup, tables * len(counts), sums), [
        Gathered(own_rows.view(dtype), [n * per_row for n in rows], sums.rows.view(dtype)),
        Gathered(own_values.to(dtype), elements, sums.values),
    ]
