"""Lazy views of stored tables."""

from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from .._config import checks
from .._config.ids import ids_of, keys_of, signed, tensor_of
from .._config.quantity import COUNT, STAMP, WEIGHTS, Quantity
from .._ops import allocate
from .store import CachedStore

_HOST = torch.device("cpu")


class RowsView:
    """The weights, or one state, of a stored table. It is read and written like a tensor.

    An index is an id, a slice, or a list or tensor of ids, perhaps followed by an index of columns.
    Reading gives a copy on the host, and creates no row. Writing creates rows, and ``del`` deletes
    them with their states. The module's ``split_embedding_weights()`` and
    ``split_optimizer_states()`` make these views.

    Shape:
        ``shape`` is that of the whole table: ``[rows, dim]``, or ``[rows]`` for a per-row state.
        A hashed table claims 2⁶³ - 1 rows there, and takes no slice of ids.

    Example:
        >>> from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
        >>> tbe = SSDTableBatchedEmbeddingBags([(2**63 - 1, 2)], backend_type=BackendType.DRAM)
        >>> (weights,) = tbe.split_embedding_weights()
        >>> weights[2**40] = 0.5
        >>> list(weights.items())
        [(tensor([1099511627776]), tensor([[0.5000, 0.5000]]))]
    """

    def __init__(
        self,
        store: CachedStore,
        table: int,
        label: str,
        quantity: Quantity,
        holds: Callable[[int, Tensor], Tensor] | None,
        owner: object,
    ) -> None:
        self._store = store
        self._table = table
        self._label = label
        self._quantity = quantity
        self._holds = holds
        self._owner = owner  # which closes the store when it is dropped
        self._layout = store.cache.row_layout(table)
        self.shape = torch.Size(quantity.shape(store.cache.options.specs[table]))
        self.dtype = quantity.dtype
        self._is_hashed = self._layout.has_usage

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"RowsView({self._quantity.name} of {self._label}, {list(self.shape)}, {self.dtype})"

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("a RowsView is not iterable; ids() and items() give the rows that exist")

    # Without these, torch and NumPy would take the view for a list, and read it row by row.

    def __dlpack__(self, **options: Any) -> Any:
        return self.full_tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return torch.empty(0, device=_HOST).__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError(f"an array of {self} is always a copy")
        return self.full_tensor().__array__(dtype)

    def __getitem__(self, index: Any) -> Tensor:
        ids, columns = self._split(index)
        values = allocate(repr(self), [ids.numel(), *self.shape[1:]], self.dtype, _HOST)
        for some, target in zip(self._chunks(ids.view(-1)), self._chunks(values), strict=True):
            packed = self._store.read(self._table, some)
            target.copy_(self._layout.unpack(packed, self._quantity))
            if self._quantity.name == WEIGHTS and self._table in self._store.cache.options.counters:
                target[self._await_admission(some, packed)] = 0
        return values.view(ids.shape + self.shape[1:])[(slice(None),) * ids.dim() + columns]

    def _await_admission(self, ids: Tensor, packed: Tensor) -> Tensor:
        options = self._store.cache.options
        counters = options.counters[self._table]
        counts = options.layout_of(counters).unpack(self._store.read(counters, ids), COUNT)
        has_no_row = self._layout.unpack(packed, STAMP) == 0
        return has_no_row & (counts < options.retentions[self._table].admit_after)

    def __setitem__(self, index: Any, values: Any) -> None:
        """Creates the rows. Their other quantities keep their values, or get their first."""
        ids, columns = self._split(index)
        row = torch.empty(self.shape[1:], device=_HOST)[columns].shape
        if isinstance(values, Tensor):
            given = checks.dense_tensor(values, "the value").detach()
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
        with self._store.cache:
            for some, new in zip(self._chunks(ids.view(-1)), self._chunks(given), strict=True):
                packed = self._store.read(self._table, some)
                whole = self._layout.unpack(packed, self._quantity)
                whole[(slice(None), *columns)] = new
                self._layout.pack(packed, self._quantity, whole)
                self._store.write(self._table, some, packed)

    def __delitem__(self, index: Any) -> None:
        """Deletes whole rows, weights and states. They read as new ones afterwards."""
        if isinstance(index, tuple):
            raise IndexError("only whole rows can be deleted")
        if index is Ellipsis:
            index = slice(None)
        if not isinstance(index, slice):
            self._store.erase(self._table, self._own(self._ids_of(index)).view(-1))
            return
        if self._is_hashed and index == slice(None):
            for table in self._store.cache.options.with_counters(self._table):
                for ids in self._store.ids(table):
                    self._store.erase(table, ids)
            return
        span = self._range(index)  # It may span 2^63 ids, so only those that exist are listed.
        for ids in self._store.ids(self._table):
            is_inside = (ids >= span.start) & (ids < span.stop)
            self._store.erase(self._table, ids[is_inside & ((ids - span.start) % span.step == 0)])

    def ids(self) -> Iterator[Tensor]:
        """The ids of the rows that exist, some at a time and in no promised order."""
        holds, chunks = self._holds, self._store.ids(self._table)
        return (ids_of(ids if holds is None else ids[holds(self._table, ids)]) for ids in chunks)

    def items(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The same ids, with their values."""
        return ((ids, self[ids]) for ids in self.ids())

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """A copy of a range of rows, whether they exist or not.

        Args:
            dim: Must be 0.
            start, length: The first id, and the number of rows.
        """
        checks.integer(dim, "dim", 0, 0)
        start = checks.integer(start, "start", 0, len(self))
        return self[start : start + checks.integer(length, "length", 0, len(self) - start)]

    def full_tensor(self) -> Tensor:
        """A copy of all rows, whether they exist or not."""
        return self[:]

    def _chunks(self, values: Tensor) -> tuple[Tensor, ...]:
        return torch.split(values, self._store.rows_at_once(self._table))

    def _split(self, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
        rows, *columns = index if isinstance(index, tuple) and index else (index,)
        if len(columns) >= len(self.shape):
            raise IndexError(f"too many indices for {self}")
        if columns and not isinstance(columns[0], int | slice | EllipsisType):
            raise IndexError(f"the columns are {columns[0]!r}; allowed are an integer and a slice")
        return self._own(self._ids_of(rows)), tuple(columns)

    def _own(self, ids: Tensor) -> Tensor:
        """Refuses the ids of other ranks, which would read as rows that were never trained."""
        if self._holds is not None:
            flat = ids.view(-1)
            for id in ids_of(flat[~self._holds(self._table, flat)][:1]).tolist():
                raise IndexError(
                    f"id {id} of {self._label} belongs to another rank; ids() and items() give "
                    "this rank's rows, and a lookup gives any"
                )
        return ids

    def _range(self, index: slice) -> range:
        if self._is_hashed:
            raise IndexError(
                f"{self._label} is hashed, so its ids form no range; give a list of ids, or use "
                "items()"
            )
        span = range(len(self))[index]
        if span.step < 0:
            raise IndexError("the step of a slice must be positive")
        return span

    def _ids_of(self, index: Any) -> Tensor:
        if index is Ellipsis or isinstance(index, slice):
            span = self._range(slice(None) if index is Ellipsis else index)
            ids = allocate(f"that slice of {self}", [len(span)], torch.int64, _HOST)
            return torch.arange(len(span), out=ids).mul_(span.step).add_(span.start)
        if isinstance(index, int) and not self._is_hashed and not 0 <= index < len(self):
            raise IndexError(f"id {index} is outside the range [0, {len(self)}) of {self._label}")
        if index is None or isinstance(index, Tensor):
            checks.dense_tensor(index, "the index")
        ids = signed(index if isinstance(index, Tensor) else tensor_of(index, _HOST))
        if ids.numel() > 0 and ids.dtype not in (torch.int32, torch.int64):
            raise IndexError(f"ids must be int32 or int64, not {ids.dtype}")
        ids = allocate(f"that index of {self}", ids.shape, torch.int64, _HOST).copy_(ids)
        if self._is_hashed:
            return keys_of(ids)
        for position in ((ids < 0) | (ids >= len(self))).view(-1).nonzero()[:1, 0].tolist():
            raise IndexError(
                f"id {int(ids.view(-1)[position])} at position {position} is outside the range "
                f"[0, {len(self)}) of {self._label}"
            )
        return ids
