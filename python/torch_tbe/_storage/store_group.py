"""The stores of one module, which commit and close together."""

import contextlib
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from .._interrupts import uninterrupted
from .persistent import Commit, Draft, PersistentStore

_OPEN: "weakref.WeakSet[StoreGroup]" = weakref.WeakSet()


class Flush:
    """A commit of each store, in two phases: all are written before any is confirmed.

    ``shards`` has what sharded tables add to each store's record. The caller may add ``drafts``.
    """

    def __init__(
        self,
        stores: Sequence[PersistentStore],
        shards: Mapping[PersistentStore, dict[str, Any]] | None = None,
    ) -> None:
        self.stores = stores
        self.drafts: dict[PersistentStore, Draft] = {}
        self._shards = shards or {}
        self._written: dict[PersistentStore, Commit] = {}

    def write(self) -> None:
        for store in self.stores:
            shard, draft = self._shards.get(store), self.drafts.get(store)
            if shard is not None or draft is not None or store.needs_commit():
                self._written[store] = store.write_commit(shard, draft)

    def confirm(self) -> None:
        for store, commit in self._written.items():
            store.confirm(commit)

    def withdraw(self) -> None:
        for store, commit in self._written.items():
            store.withdraw(commit)


class StoreGroup:
    """Like a file, it commits when it is dropped, and when the program ends normally."""

    def __init__(self, stores: Sequence[PersistentStore]) -> None:
        self.stores = stores
        self._is_open = True
        _OPEN.add(self)
        _close_all_at_exit(os.getpid())

    def close(self, flush: bool, *, is_dropped: bool = False) -> None:
        """It closes the stores even if the flush fails."""
        if not self._is_open:
            return
        with uninterrupted(), contextlib.ExitStack() as locks:
            for store in self.stores:
                locks.enter_context(store.cache)
                locks.callback(store.rows.close)
            self._is_open = False
            if flush:
                self._flush_before_closing(is_dropped)

    def _flush_before_closing(self, is_dropped: bool) -> None:
        flush = Flush(self.stores)
        flush.write()
        flush.confirm()

    def _may_have_changed(self) -> bool:
        return any(store.was_written_to() for store in self.stores)

    def close_as_if_dropped(self) -> None:
        """Keeps what was written, and does not touch stores that were only read."""
        if self._is_open and all(store.cache.is_in_its_process for store in self.stores):
            is_on_disk = any(store.store_options.directory is not None for store in self.stores)
            self.close(flush=is_on_disk and self._may_have_changed(), is_dropped=True)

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
        for stores in list(_OPEN):
            if has_failed:
                even_if_one_fails.callback(stores.close, flush=False)
            else:
                even_if_one_fails.callback(stores.close_as_if_dropped)
