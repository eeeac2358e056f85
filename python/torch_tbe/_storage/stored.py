"""Tables in a key-value store, behind the row cache. Only the rows that were trained exist."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _native, _ops
from .._config import checks
from .._config.options import Options
from .._config.quantity import Quantity
from .._config.retention import Retention
from .._config.specs import TableSpec
from .._config.store_options import StoreOptions
from .._interrupts import uninterrupted
from .cache import require_real_tensors
from .clock import STEP, Clock
from .persistent import PersistentStore, require_storable
from .protocol import LeasedRows, Storage
from .rows_view import RowsView
from .store import open_store
from .store_group import Flush, StoreGroup
from .usage import Usage


class StoredStorage(Storage):
    """``store`` is one of ``group``, which stays open for as long as this object is in use.

    For one rank's shards, ``holds(table, ids)`` says which of these ids belong to that rank.
    """

    has_cache = True

    def __init__(
        self,
        store: PersistentStore,
        group: StoreGroup,
        holds: Callable[[int, Tensor], Tensor] | None = None,
    ) -> None:
        self.specs, self.quantities = store.specs, store.options.quantities
        self.store, self.group = store, group
        self.cache, self.rows = store.cache, store.rows
        self._holds = holds
        self.has_hashed_tables = self.cache.tracker is not None

    @classmethod
    def open(
        cls,
        specs: list[TableSpec],
        retentions: list[Retention],
        options: Options,
        store_options: StoreOptions,
        clock: Clock,
    ) -> "StoredStorage":
        """A store that stands alone, at its newest commit."""
        require_storable(options)
        with uninterrupted(), contextlib.ExitStack() as unless_opened:
            native, newest = None, None
            if store_options.directory is not None:
                native = open_store(store_options.directory)
                unless_opened.callback(native.close)
                newest = next(iter(native.commits()), None)
            store = PersistentStore(
                specs, retentions, options, store_options, clock, native, newest
            )
            if newest is None:
                flush = Flush([store])
                flush.write()
                flush.confirm()
            elif store.shard is None:  # only the ranks together know which commit of theirs counts
                store.keep_only(newest)
            unless_opened.pop_all()
            return cls(store, StoreGroup([store]))

    def places(self) -> list[_ops.TablePlace]:
        return [_ops.TablePlace(spec.rows, spec.dim, []) for spec in self.specs]

    def lease(
        self, tensors: Mapping[str, Any], layout: _ops.TableLayout, pins: bool, writes: bool
    ) -> LeasedRows:
        require_real_tensors(tensors[STEP])
        return self.cache.lease([], layout, pins, writes, self)

    def prefetch(self, layout: _ops.TableLayout, batch: _ops.Batch, forward_stream: Any) -> None:
        self.cache.prefetch(batch)

    def skip_to(self, step: int, frozen: Collection[int]) -> None:
        if self.has_hashed_tables:
            now = int(self.store.clock.step)  # Rows must not have been seen in the future.
            checks.integer(step, "the step of hashed tables", now, _native.MAX_HASHED_STEP)
            with self.cache:
                if step > now:
                    self.rows.tracker.native.skip_to(self.cache.native, step, list(frozen))

    def ids(self, table: int) -> Iterator[Tensor]:
        return self.rows.ids(table)

    def read(self, table: int, ids: Tensor, quantities: Sequence[Quantity]) -> list[Tensor]:
        packed, layout = self.rows.read(table, ids), self.cache.row_layout(table)
        return [layout.unpack(packed, quantity) for quantity in quantities]

    def write(
        self, table: int, ids: Tensor, values: Mapping[Quantity, Tensor], is_edit: bool = True
    ) -> None:
        with self.cache:
            packed, layout = self.rows.read(table, ids), self.cache.row_layout(table)
            for quantity, new in values.items():
                layout.pack(packed, quantity, new.to("cpu", quantity.dtype))
            self.rows.write(table, ids, packed, is_edit)

    def views(self, quantity: Quantity) -> list[RowsView]:
        return [self.view(table, quantity) for table in range(len(self.specs))]

    def view(self, table: int, quantity: Quantity) -> RowsView:
        label = self.store.options.label(table)
        return RowsView(self.rows, table, label, quantity, self._holds, self)

    def usage(self, table: int) -> Usage:
        return Usage(self.rows, table, self._holds)

    def __reduce__(self) -> str:
        return self.group.__reduce__()
