"""Tells the ops where each table lies. Only this file knows the columns that docs/ops.md lists."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._config.quantity import Quantity
from .._config.specs import TableSpec
from .._torch_internals import static_integers

_ROWS, _DIM, _TRAINABLE = range(3)


class Place(NamedTuple):
    """Row ``r`` of a quantity starts at element ``offset + r * stride`` of that buffer."""

    buffer: int
    offset: int
    stride: int


_NO_PLACE = Place(-1, 0, 0)


class TablePlace(NamedTuple):
    rows: int
    dim: int
    quantities: Sequence[Place]  # the weights, and then the states
    row_ids: Place | None = None  # Set if the rows are not numbered as in their table.


def places_in_flat_buffers(
    specs: Sequence[TableSpec], quantities: Sequence[Quantity], buffer_names: Sequence[str]
) -> list[TablePlace]:
    """For tables that lie end to end, in buffers that are passed in the order of the names."""
    offsets = {each: each.split(specs).offsets for each in quantities}

    def place(quantity: Quantity, table: int) -> Place:
        spec = specs[table]
        buffer = buffer_names.index(quantity.buffer_name(spec))
        return Place(buffer, offsets[quantity][table], quantity.width(spec))

    return [
        TablePlace(spec.rows, spec.dim, [place(each, table) for each in quantities])
        for table, spec in enumerate(specs)
    ]


def places_in_own_tensors(tables: Iterable[Sequence[Tensor]]) -> list[TablePlace]:
    """For tables with a contiguous tensor for each quantity, all passed in this order."""
    places, buffer = [], 0
    for tensors in tables:
        rows, dim = tensors[0].shape
        own = [Place(buffer + i, 0, dim if t.dim() == 2 else 1) for i, t in enumerate(tensors)]
        places.append(TablePlace(rows, dim, own))
        buffer += len(tensors)
    return places


class TableLayout(NamedTuple):
    """The ops' arguments of these names. As tensors, they can change under a compiled graph."""

    tables: Tensor
    feature_tables: Tensor
    row_ids: Tensor | None = None

    @classmethod
    def of(
        cls,
        places: Sequence[TablePlace],
        features: Sequence[int] | Tensor,
        frozen: Collection[int] = (),
    ) -> "TableLayout":
        """``features`` has the table of each."""
        rows = [_row(place, table not in frozen) for table, place in enumerate(places)]
        return cls(static_integers(rows), static_integers(features), _row_ids(places))

    @classmethod
    def of_each_buffer(
        cls, places: Sequence[TablePlace], features: Sequence[int], frozen: Collection[int]
    ) -> list["TableLayout"]:
        """For each buffer of weights, a layout of that one alone. The other tables are empty."""
        layouts = []
        for buffer in sorted({place.quantities[0].buffer for place in places}):
            alone, others = [], set(frozen)
            for table, (rows, dim, (weights, *_), _) in enumerate(places):
                if weights.buffer != buffer:
                    rows, weights = 0, weights._replace(offset=0)
                    others.add(table)
                alone.append(TablePlace(rows, dim, [weights._replace(buffer=0)]))
            layouts.append(cls.of(alone, features, others))
        return layouts

    def with_places(self, places: Mapping[int, TablePlace]) -> "TableLayout":
        """The same with some tables moved, as they are into a cache's slots."""
        rows = self.tables.tolist()
        for table, place in places.items():
            rows[table] = _row(place, rows[table][_TRAINABLE])
        row_ids = _row_ids([places.get(table) for table in range(len(rows))])
        return TableLayout(static_integers(rows), self.feature_tables, row_ids)

    def with_features(self, features: Sequence[int] | Tensor) -> "TableLayout":
        return TableLayout(self.tables, torch.as_tensor(features, device="cpu"), self.row_ids)

    def with_frozen(self, frozen: Collection[int]) -> "TableLayout":
        tables = self.tables.clone()
        tables[list(frozen), _TRAINABLE] = 0
        return self._replace(tables=tables)

    def trainable_and_frozen(self) -> "TableLayout":
        """Every table twice: first all as trainable, and then all as frozen."""
        count, tables = len(self.tables), self.tables.repeat(2, 1)
        tables[:, _TRAINABLE] = torch.arange(2 * count, device="cpu") < count
        row_ids = None if self.row_ids is None else self.row_ids.repeat(2, 1)
        return TableLayout(tables, self.feature_tables, row_ids)

    def trainable(self) -> list[int]:
        """A flag for each table."""
        return self.tables[:, _TRAINABLE].tolist()

    def frozen(self) -> set[int]:
        return {table for table, flag in enumerate(self.trainable()) if not flag}

    def dims(self) -> list[int]:
        return self.tables[:, _DIM].tolist()

    def feature_dims(self) -> list[int]:
        return self.tables[self.feature_tables, _DIM].tolist()

    def feature_rows(self) -> list[int]:
        return self.tables[self.feature_tables, _ROWS].tolist()


def _row(place: TablePlace, is_trainable: int) -> list[int]:
    return [place.rows, place.dim, is_trainable, *(n for each in place.quantities for n in each)]


def _row_ids(places: Sequence[TablePlace | None]) -> Tensor | None:
    ids = [place and place.row_ids for place in places]
    return static_integers([each or _NO_PLACE for each in ids]) if any(ids) else None
