"""A store behind the row cache, and access to its rows outside a lookup."""

import contextlib
import gc
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from .. import _native
from .._cache import CacheOptions, RowCache

_BYTES_AT_ONCE = 16 << 20

_OPEN: "weakref.WeakSet[StoredRows]" = weakref.WeakSet()


def open_store(directory: str | None) -> _native.Store:
    if directory is None:
        return _native.Store.in_memory()
    if any(rows.directory == directory for rows in _OPEN):
        gc.collect()  # its last user may be unreachable already
    return _native.Store.on_disk(os.fsencode(directory), False)


@contextlib.contextmanager
def open_snapshot(directory: str) -> Iterator[_native.Store]:
    with contextlib.closing(_native.Store.on_disk(os.fsencode(directory), True)) as snapshot:
        yield snapshot


class StoredRows(RowCache):
    """Ids are int64, contiguous, on the host and inside their table; rows are packed, as uint8."""

    is_closed = True  # until it is made

    def __init__(
        self,
        options: CacheOptions,
        store: _native.Store,
        directory: str | None,
        initializers: list[_native.Initializer],
        device: torch.device,
    ) -> None:
        super().__init__(options, store, initializers, device)
        self.directory = directory
        self.is_closed = False
        self.is_being_loaded = False  # from a sharded checkpoint, which brings its own step
        self.is_incomplete = False  # a load has deleted rows, and not yet brought all new ones
        self.edits = 0
        self.encode_record: Callable[[int], str] | None = None  # for so many edits
        self.commits_when_dropped = False
        self._record_at_opening = self._stored_record = self._committed_record = ""
        # Set for a rank's shards: which of these ids of this table the rank holds.
        self.holds: Callable[[int, Tensor], Tensor] | None = None
        self._store = store
        self._row_bytes = [self.layout(table).bytes for table in range(len(options.specs))]
        _OPEN.add(self)
        _close_all_at_exit(os.getpid())

    def _prepare(self) -> None:
        if self.is_closed:
            raise ValueError("the tables are closed")

    def __reduce__(self) -> str:
        raise TypeError("stored tables cannot be pickled or copied; use snapshot()")

    def rows_at_once(self, table: int) -> int:
        return max(_BYTES_AT_ONCE // self._row_bytes[table], 1)

    def read(self, table: int, ids: Tensor) -> Tensor:
        packed = ids.new_empty((len(ids), self._row_bytes[table]), dtype=torch.uint8)
        with self:
            self.native.read(table, *self._span(table, ids), packed.data_ptr())
        return packed

    def write(self, table: int, ids: Tensor, packed: Tensor, is_edit: bool = True) -> None:
        if (packed.dtype, *packed.shape) != (torch.uint8, len(ids), self._row_bytes[table]):
            raise ValueError(f"rows of table {table} have {self._row_bytes[table]} bytes")
        packed = packed.cpu().contiguous()
        with self:
            self.native.write(table, *self._span(table, ids), packed.data_ptr())
            self.edits += is_edit

    def erase(self, table: int, ids: Tensor) -> None:
        with self:
            self.native.erase(table, *self._span(table, ids), self._store)
            self.edits += 1

    def _span(self, table: int, ids: Tensor) -> tuple[int, int]:
        is_plain = ids.dtype == torch.int64 and ids.is_cpu and ids.dim() == 1
        if not (is_plain and ids.is_contiguous()) or bool((ids < 0).any()):
            raise ValueError(f"ids of table {table} must be contiguous int64 from 0, on the host")
        return ids.data_ptr(), len(ids)

    def ids(self, table: int) -> Iterator[Tensor]:
        """The ids of the rows that exist, some at a time."""
        with self:
            self.native.write_back()
        cursor = 0
        while True:
            ids = torch.empty(self.rows_at_once(table), dtype=torch.int64, device="cpu")
            with self:
                self.native.wait()
                count, cursor = self._store.list_ids(table, cursor, ids.data_ptr(), len(ids))
            if count == 0:
                return
            yield ids if count == len(ids) else ids[:count].clone()

    def require_complete(self) -> None:
        if self.is_incomplete:
            raise RuntimeError(
                "a failed load left the tables incomplete, so they are not saved; load again, "
                "or close(flush=False) and reopen them as of the last flush"
            )

    def _record(self) -> str:
        """A module that was opened with another rate, but only read, leaves the stored schedule."""
        assert self.encode_record is not None
        record = self.encode_record(self.edits)
        return self._stored_record if record == self._record_at_opening else record

    def note_opening(self, stored_record: str) -> None:
        self._record_at_opening = self._record()
        self._stored_record = self._committed_record = stored_record

    def commit(self) -> None:
        with self:
            self.require_complete()
            self.native.commit(self._store, record := self._record())
            self._committed_record = record

    def save_to(self, directory: str) -> None:
        if directory == self.directory:
            raise ValueError(f"{directory} is the module's own directory; flush() saves there")
        self.require_complete()
        with self, contextlib.closing(open_store(directory)) as target:
            if target.metadata() is not None:
                raise FileExistsError(f"there is a store or snapshot in {directory} already")
            self.commit()
            target.replace_with(self._store, self._row_bytes)
            target.commit(self._record())

    def replace_with(self, snapshot: _native.Store) -> None:
        with self:
            self.native.wait()
            self._store.replace_with(snapshot, self._row_bytes)
            self._record_at_opening = ""
            self.is_incomplete = True  # until the caller has set the step of these rows
            self.native.discard_all()

    def set_initializers(self, initializers: list[_native.Initializer]) -> None:
        """For an empty cache."""
        with self:
            self._initializers = initializers
            self._open(self._device)
            self.moves += 1

    def __del__(self) -> None:
        self.commit_and_close()

    def commit_and_close(self) -> None:
        """Like a file, it keeps what was written to it, and does not touch what was only read."""
        if self.is_closed or os.getpid() != self._process:
            return
        try:
            may_commit = self.commits_when_dropped and not self.is_incomplete
            if may_commit and self._record() != self._committed_record:
                self.commit()
        finally:
            self.close()

    def close(self) -> None:
        """Commits nothing."""
        if self.is_closed or os.getpid() != self._process:
            return
        with self:
            self.is_closed = True
            with contextlib.suppress(OSError):  # what failed is dropped with the rest
                self.native.wait()
            del self.native, self.slots
            self._store.close()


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
        for rows in list(_OPEN):
            even_if_one_fails.callback(rows.close if has_failed else rows.commit_and_close)
