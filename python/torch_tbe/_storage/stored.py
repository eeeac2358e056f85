"""Tables in a key-value store, behind the row cache. Only the rows that were trained exist."""

import contextlib
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from .. import _native, _ops
from .._config.optim_type import OptimType
from .._config.options import Options
from .._config.quantity import Quantity
from .._config.specs import TableSpec
from .._config.store_options import StoreOptions
from .cache import CacheOptions, RowCache, require_real_tensors
from .clock import STEP, Clock
from .protocol import LeasedRows, Storage
from .record import Initializer, Record, describe_layout
from .rows_view import RowsView
from .store import CachedStore, open_store

_OPEN: "weakref.WeakSet[StoredStorage]" = weakref.WeakSet()


class Snapshot(NamedTuple):
    """An open store that has been checked against the tables that are to load it."""

    store: _native.Store
    initializer: Initializer
    record: Record


class StoredStorage(Storage):
    """Opens a store and resumes ``clock`` from it. A commit saves the rows and the clock as one.

    Like a file, it commits when it is dropped, unless ``commits_when_dropped`` is false.
    For one rank's shards, ``holds(table, ids)`` says which of these ids belong to that rank.
    """

    has_cache = True
    _is_open = False

    def __init__(
        self,
        specs: list[TableSpec],
        options: Options,
        store_options: StoreOptions,
        clock: Clock,
        *,
        commits_when_dropped: bool = True,
        holds: Callable[[int, Tensor], Tensor] | None = None,
    ) -> None:
        names = options.table_names
        if options.config.type == OptimType.NONE:
            raise ValueError("optimizer NONE is not supported: a stored table is no parameter")
        if names is not None and len({n for n in names if isinstance(n, str)}) < len(names):
            raise ValueError(f"table_names is {names}; stored tables need distinct strings")
        self.specs, self.quantities = specs, options.quantities
        self.store_options = store_options
        self._options, self._clock, self._holds = options, clock, holds
        self._commits_when_dropped = commits_when_dropped and store_options.directory is not None
        self._is_incomplete = False  # a load has deleted rows, and not yet brought all new ones
        self._snapshot_moment: tuple[int, int] | None = None
        self.stored_starting_rate: float | None = None  # as last opened, loaded or snapshot

        # First weights go by a table's name. Without names, only the seed sets two modules apart.
        if (seed := store_options.init_seed) is None:
            seed = int(clock.first_seed) if names is None else 0
        self._initializer = Initializer(seed, store_options.init_lower, store_options.init_upper)
        self._open()

    def _open(self) -> None:
        specs, directory = self.specs, self.store_options.directory
        cache_options = CacheOptions(
            specs,
            range(len(specs)),
            self._options.feature_table_map,
            self.quantities,
            self.store_options.cache_size,
            self.store_options.cache_algorithm,
        )
        with contextlib.ExitStack() as unless_opened:
            store = unless_opened.enter_context(contextlib.closing(open_store(directory)))
            found = None if store.metadata() is None else self._check(store, str(directory))
            if found is not None:
                self._initializer = found.initializer
            initializers = self._initializer.for_tables(specs, self._options)
            self.cache = RowCache(cache_options, store, initializers, self._clock.step.device)
            self.store = CachedStore(self.cache, store)
            unless_opened.callback(self.cache.close)
            self._unchanged: tuple[Record, Record] | None = None
            if found is None:
                self.flush()
            else:
                self._resume(found.record)
                self._unchanged, self._committed = (self._record(), found.record), found.record
            unless_opened.pop_all()
        self._is_open = True
        _OPEN.add(self)
        _close_all_at_exit(os.getpid())

    def _check(self, store: _native.Store, directory: str) -> Snapshot:
        record, initializer = Record.decode(str(store.metadata()), directory), self._initializer
        if self.store_options.init_seed is None and self._options.table_names is None:
            initializer = initializer._replace(seed=record.layout["ssd_init_seed"])
        record.require_layout(describe_layout(self.specs, self._options, initializer), directory)
        return Snapshot(store, initializer, record)

    def _resume(self, record: Record) -> None:
        self._clock.resume(record.progress)
        self.stored_starting_rate = record.progress.starting_rate
        self.store.edits = record.edits

    def describe_layout(self) -> dict[str, Any]:
        return describe_layout(self.specs, self._options, self._initializer)

    def _record(self) -> Record:
        """Tables that were opened with another rate, but only read, keep the stored rate."""
        record = Record(self.describe_layout(), self._clock.progress(), self.store.edits)
        if self._unchanged is not None and record == self._unchanged[0]:
            return self._unchanged[1]
        return record

    def places(self) -> list[_ops.TablePlace]:
        return [_ops.TablePlace(spec.rows, spec.dim, []) for spec in self.specs]

    def lease(
        self, tensors: Mapping[str, Any], layout: _ops.TableLayout, pins: bool, writes: bool
    ) -> LeasedRows:
        require_real_tensors(tensors[STEP])
        return self.cache.lease([], layout, pins, writes, self)

    def prefetch(self, batch: _ops.Batch) -> None:
        self.cache.prefetch(batch)

    def ids(self, table: int) -> Iterator[Tensor]:
        return self.store.ids(table)

    def read(self, table: int, ids: Tensor, quantities: Sequence[Quantity]) -> list[Tensor]:
        packed, layout = self.store.read(table, ids), self.cache.row_layout(table)
        return [layout.unpack(packed, quantity) for quantity in quantities]

    def write(
        self, table: int, ids: Tensor, values: Mapping[Quantity, Tensor], is_edit: bool = True
    ) -> None:
        with self.cache:
            packed, layout = self.store.read(table, ids), self.cache.row_layout(table)
            for quantity, new in values.items():
                layout.pack(packed, quantity, new.to("cpu", quantity.dtype))
            self.store.write(table, ids, packed, is_edit)

    def views(self, quantity: Quantity) -> list[RowsView]:
        return [
            RowsView(self.store, table, self._options.label(table), quantity, self._holds, self)
            for table in range(len(self.specs))
        ]

    def flush(self) -> None:
        with self.cache:
            self.require_complete()
            self.store.commit((record := self._record()).encode())
            self._committed = record

    def moment(self) -> tuple[int, int]:
        """Differs whenever the rows do: it is the step and the number of edits."""
        return int(self._clock.step), self.store.edits

    def has_snapshot_of(self, moment: tuple[int, int]) -> bool:
        return moment == self._snapshot_moment

    def save_snapshot(self, directory: str) -> None:
        if directory == self.store_options.directory:
            raise ValueError(f"{directory} is the module's own directory; flush() saves there")
        self.require_complete()
        with self.cache, contextlib.closing(open_store(directory)) as target:
            if target.metadata() is not None:
                raise FileExistsError(f"there is a store or snapshot in {directory} already")
            self.flush()
            self.store.copy_to(target, self._committed.encode())
            self._snapshot_moment = self.moment()
            self.stored_starting_rate = self._clock.starting_rate

    @contextlib.contextmanager
    def open_snapshot(self, directory: str) -> Iterator[Snapshot]:
        """Checks all of it, and changes nothing."""
        with contextlib.closing(open_store(directory, read_only=True)) as store:
            yield self._check(store, directory)

    def load_snapshot(self, snapshot: Snapshot) -> None:
        """Takes its rows and clock, but does not commit."""
        with self.cache:
            self.store.replace_with(snapshot.store)
            self._is_incomplete, self._unchanged = True, None
            if snapshot.initializer != self._initializer:
                self._initializer = snapshot.initializer
                self.cache.set_initializers(self._initializer.for_tables(self.specs, self._options))
            self._resume(snapshot.record)
            self._is_incomplete = False
            self._snapshot_moment = self.moment()

    def start_replacing(self, table: int) -> None:
        """Deletes a table's rows. Until ``finish_replacing``, nothing can be committed or saved."""
        self._is_incomplete = True
        for ids in self.store.ids(table):
            self.store.erase(table, ids)

    def finish_replacing(self) -> None:
        self._is_incomplete = False
        self.flush()

    def require_complete(self) -> None:
        if self._is_incomplete:
            raise RuntimeError(
                "a failed load left the tables incomplete, so they are not saved; load again, "
                "or close(flush=False) and reopen them as of the last flush"
            )

    def close(self, flush: bool) -> None:
        if not self._is_open:
            return
        try:
            if flush:
                self.flush()
        finally:
            if self.cache.is_in_its_process:
                self._is_open = False
                self.store.close()

    def close_as_if_dropped(self) -> None:
        """Keeps what was written, and does not touch a store that was only read."""
        if self._is_open and self.cache.is_in_its_process:
            may_commit = self._commits_when_dropped and not self._is_incomplete
            self.close(flush=may_commit and self._record() != self._committed)

    def __del__(self) -> None:
        self.close_as_if_dropped()

    def __reduce__(self) -> str:
        raise TypeError("stored tables cannot be pickled or copied; use snapshot()")


@cache
def _close_all_at_exit(process: int) -> None:
    """Unlike a function given to atexit, this one also runs in a child of multiprocessing."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    """RocksDB's threads must end before its library does."""
    error = sys.exc_info()[1]  # Before Python 3.13, this is the exception that ends a child.
    if error is None and not hasattr(sys, "ps1"):  # At a prompt, an error ends nothing.
        error = getattr(sys, "last_value", None)
    has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
    with contextlib.ExitStack() as even_if_one_fails:
        for storage in list(_OPEN):
            if has_failed:
                even_if_one_fails.callback(storage.close, flush=False)
            else:
                even_if_one_fails.callback(storage.close_as_if_dropped)
