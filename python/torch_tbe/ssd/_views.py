"""Lazy views of stored tables."""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._layout import Quantity, allocate
from .._specs import TableSpec
from ._rows import StoredRows

_HOST = torch.device("cpu")


class RowsView:
    """The weights, or one state, of a stored table. It is read and written like a tensor.

    An index is an id, a slice, or a list or tensor of ids, perhaps followed by an index of columns.
    Reading gives a copy on the host, and creates no row.
    """

    def __init__(
        self, rows: StoredRows, table: int, label: str, spec: TableSpec, quantity: Quantity
    ) -> None:
        self._rows = rows
        self._table = table
        self._label = label
        self._quantity = quantity
        self._layout = rows.layout(table)
        self.shape = torch.Size(quantity.shape(spec))
        self.dtype = quantity.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"RowsView({self._quantity.name} of {self._label}, {list(self.shape)}, {self.dtype})"

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a RowsView is not iterable; ids() and items() give the rows that exist")

    def __getitem__(self, index: Any) -> Tensor:
        ids, columns = self._split(index)
        values = allocate(repr(self), [ids.numel(), *self.shape[1:]], self.dtype, _HOST)
        for some, target in zip(self._chunks(ids.view(-1)), self._chunks(values), strict=True):
            target.copy_(self._layout.unpack(self._rows.read(self._table, some), self._quantity))
        return values.view(ids.shape + self.shape[1:])[(slice(None),) * ids.dim() + columns]

    def __setitem__(self, index: Any, values: Any) -> None:
        """Creates the rows. Their other quantities keep their values, or get their first."""
        ids, columns = self._split(index)
        row = torch.empty(self.shape[1:], device=_HOST)[columns].shape
        if isinstance(values, Tensor):
            given = _checks.dense_tensor(values, "the value").detach()
        else:
            given = torch.as_tensor(values, dtype=self.dtype, device=_HOST)
        try:
            given = given.expand(ids.shape + row)
        except RuntimeError:
            raise ValueError(
                f"the values have shape {list(given.shape)}, but that part of {self} has "
                f"{list(ids.shape + row)}"
            ) from None
        given = given.to(_HOST, self.dtype).reshape(ids.numel(), *row)
        with self._rows:
            for some, new in zip(self._chunks(ids.view(-1)), self._chunks(given), strict=True):
                packed = self._rows.read(self._table, some)
                whole = self._layout.unpack(packed, self._quantity)
                whole[(slice(None), *columns)] = new
                self._layout.pack(packed, self._quantity, whole)
                self._rows.write(self._table, some, packed)

    def __delitem__(self, index: Any) -> None:
        """Deletes whole rows, weights and states. They read as new ones afterwards."""
        if isinstance(index, tuple):
            raise IndexError("only whole rows can be deleted")
        if index is Ellipsis:
            index = slice(None)
        if not isinstance(index, slice):
            self._rows.erase(self._table, self._own(self._ids_of(index)).view(-1))
            return
        span = self._range(index)  # perhaps of 2^63 ids, so it is the existing ones that are listed
        for ids in self._rows.ids(self._table):
            is_inside = (ids >= span.start) & (ids < span.stop)
            self._rows.erase(self._table, ids[is_inside & ((ids - span.start) % span.step == 0)])

    def ids(self) -> Iterator[Tensor]:
        """The ids of the rows that exist, some at a time and in no promised order."""
        holds, chunks = self._rows.holds, self._rows.ids(self._table)
        return chunks if holds is None else (ids[holds(self._table, ids)] for ids in chunks)

    def items(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The same ids, with their values."""
        return ((ids, self[ids]) for ids in self.ids())

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        _checks.integer(dim, "dim", 0, 0)
        start = _checks.integer(start, "start", 0, len(self))
        return self[start : start + _checks.integer(length, "length", 0, len(self) - start)]

    def full_tensor(self) -> Tensor:
        return self[:]

    def _chunks(self, values: Tensor) -> tuple[Tensor, ...]:
        return torch.split(values, self._rows.rows_at_once(self._table))

    def _split(self, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
        rows, *columns = index if isinstance(index, tuple) and index else (index,)
        if len(columns) >= len(self.shape):
            raise IndexError(f"too many indices for {self}")
        if columns and not isinstance(columns[0], int | slice | EllipsisType):
            raise IndexError(f"the columns are {columns[0]!r}; allowed are an integer and a slice")
        return self._own(self._ids_of(rows)), tuple(columns)

    def _own(self, ids: Tensor) -> Tensor:
        """Here, the row of another rank would read as one that was never trained."""
        if self._rows.holds is not None:
            flat = ids.view(-1)
            for id in flat[~self._rows.holds(self._table, flat)][:1].tolist():
                raise IndexError(
                    f"id {id} of {self._label} belongs to another rank; ids() and items() give "
                    "this rank's rows, and a lookup gives any"
                )
        return ids

    def _range(self, index: slice) -> range:
        span = range(len(self))[index]
        if span.step < 0:
            raise IndexError("the step of a slice must be positive")
        return span

    def _ids_of(self, index: Any) -> Tensor:
        if index is Ellipsis or isinstance(index, slice):
            span = self._range(slice(None) if index is Ellipsis else index)
            ids = allocate(f"that slice of {self}", [len(span)], torch.int64, _HOST)
            return torch.arange(len(span), out=ids).mul_(span.step).add_(span.start)
        if isinstance(index, int) and not 0 <= index < len(self):
            raise IndexError(f"id {index} is outside the range [0, {len(self)}) of {self._label}")
        if index is None or isinstance(index, Tensor):
            _checks.dense_tensor(index, "the index")
        ids = torch.as_tensor(index, device=_HOST)
        if ids.numel() > 0 and ids.dtype not in (torch.int32, torch.int64):
            raise IndexError(f"ids must be int32 or int64, not {ids.dtype}")
        ids = allocate(f"that index of {self}", ids.shape, torch.int64, _HOST).copy_(ids)
        for position in ((ids < 0) | (ids >= len(self))).view(-1).nonzero()[:1, 0].tolist():
            raise IndexError(
                f"id {int(ids.view(-1)[position])} at position {position} is outside the range "
                f"[0, {len(self)}) of {self._label}"
            )
        return ids
