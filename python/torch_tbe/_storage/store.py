"""Packed rows of a store, reached through the cache in front of it."""

import os
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _native
from .cache import RowCache
from .protocol import BYTES_AT_ONCE


def open_store(directory: str | None, read_only: bool = False) -> _native.Store:
    if directory is None:
        return _native.Store.in_memory()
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
    """Ids are int64, contiguous, on the host and inside their table. Rows are packed, as uint8."""

    def __init__(self, cache: RowCache, store: _native.Store) -> None:
        self.cache = cache
        self.edits = 0  # the number of changes to rows outside a step
        self.row_bytes = [cache.row_layout(t).bytes for t in range(len(cache.options.specs))]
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
            self.cache.native.read(table, *_address_and_count(table, ids), packed.data_ptr())
        return packed

    def write(self, table: int, ids: Tensor, packed: Tensor, is_edit: bool = True) -> None:
        packed = _checked_rows(table, ids, packed, self.row_bytes[table])
        with self.cache:
            self.edits += is_edit  # first, since a write that fails now is made later
            self.cache.native.write(table, *_address_and_count(table, ids), packed.data_ptr())

    def erase(self, table: int, ids: Tensor) -> None:
        with self.cache:
            self.edits += 1
            self.cache.native.erase(table, *_address_and_count(table, ids), self._store)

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
    if not (is_plain and ids.is_contiguous()) or bool((ids < 0).any()):
        raise ValueError(f"ids of table {table} must be contiguous int64 from 0, on the host")
    return ids.data_ptr(), len(ids)
