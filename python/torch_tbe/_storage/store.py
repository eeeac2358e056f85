"""Packed rows of a store, reached through the cache in front of it."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _native
from .cache import RowCache
from .pools import NO_POOL
from .protocol import BYTES_AT_ONCE
from .tracker import Tracker


def open_store(directory: str, read_only: bool = False) -> _native.Store:
    return _native.Store.on_disk(os.fsencode(directory), read_only)


class DraftRows:
    """Rows that are to replace those of a store. They are written past the cache."""

    def __init__(self, native: _native.Store, row_bytes: list[int]) -> None:
        self.native = native
        self.row_bytes = row_bytes

    def write(self, table: int, ids: Tensor, packed: Tensor) -> None:
        size = self.row_bytes[table]
        packed = _checked_rows(table, ids, packed, size)
        self.native.write_rows(table, *_address_and_count(table, ids), packed.data_ptr(), size)

    def close(self) -> None:
        self.native.close()


class CachedStore:
    """Ids are int64, contiguous, on the host and inside their table. Rows are packed, as uint8.

    The tables of counters count as tables here.
    """

    def __init__(self, cache: RowCache, store: _native.Store, tracker: Tracker) -> None:
        self.cache, self.tracker = cache, tracker
        self.edits = 0  # the number of changes to rows outside a step
        layouts, pools = cache.options.layouts, cache.options.table_pools
        self.row_bytes = [0 if pool == NO_POOL else layouts[pool].bytes for pool in pools]
        self._store = store

    def rows_at_once(self, table: int) -> int:
        return max(BYTES_AT_ONCE // self.row_bytes[table], 1)

    def ids(self, table: int) -> Iterator[Tensor]:
        """The ids of the rows that exist, some at a time."""
        self.write_back()
        cursor = 0
        while True:
            ids = torch.empty(self.rows_at_once(table), dtype=torch.int64, device="cpu")
            with self.cache:
                self.cache.native.wait()
                count, cursor = self._store.list_ids(table, cursor, ids.data_ptr(), len(ids))
            if count == 0:
                return
            yield ids if count == len(ids) else ids[:count].clone()

    def read(self, table: int, ids: Tensor) -> Tensor:
        packed = ids.new_empty((len(ids), self.row_bytes[table]), dtype=torch.uint8)
        with self.cache:
            self.tracker.native.read(*self._rows(table, ids), packed.data_ptr())
        return packed

    def write(self, table: int, ids: Tensor, packed: Tensor, is_edit: bool = True) -> None:
        packed = _checked_rows(table, ids, packed, self.row_bytes[table])
        with self.cache:
            self.edits += is_edit  # first, since a write that fails now is made later
            self.tracker.native.write(*self._rows(table, ids), packed.data_ptr(), packed.shape[1])

    def erase(self, table: int, ids: Tensor) -> None:
        with self.cache:
            self.edits += 1
            for some in ids.split(self.rows_at_once(table)):
                self.tracker.native.erase(*self._rows(table, some))

    def _rows(self, table: int, ids: Tensor) -> tuple[_native.RowSlots, int, int, int]:
        return self.cache.native, table, *_address_and_count(table, ids)

    def write_back(self) -> None:
        """Afterwards the store has every change."""
        with self.cache:
            self.cache.native.write_back()
            self.cache.native.wait()

    def wait(self) -> None:
        with self.cache:
            self.cache.native.wait()

    def make_draft(self) -> DraftRows:
        return DraftRows(self._store.make_draft(), self.row_bytes)

    def swap(self, draft: DraftRows) -> None:
        with self.cache:
            self.cache.native.discard_all()
            self._store.swap_rows(draft.native)
            self.cache.follow_swapped_rows()

    def close(self) -> None:
        """Commits nothing."""
        self.cache.close()
        self._store.close()


def _checked_rows(table: int, ids: Tensor, packed: Tensor, row_bytes: int) -> Tensor:
    if (packed.dtype, *packed.shape) != (torch.uint8, len(ids), row_bytes):
        raise ValueError(f"rows of table {table} have {row_bytes} bytes")
    return packed.cpu().contiguous()


def _address_and_count(table: int, ids: Tensor) -> tuple[int, int]:
    is_plain = ids.dtype == torch.int64 and ids.is_cpu and ids.dim() == 1
    if not (is_plain and ids.is_contiguous()) or bool((ids == -1).any()):
        raise ValueError(f"ids of table {table} must be contiguous int64 but -1, on the host")
    return ids.data_ptr(), len(ids)
