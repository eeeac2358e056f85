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
        with self.cache:
            self.cache.native.write_back()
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
        if (packed.dtype, *packed.shape) != (torch.uint8, len(ids), self.row_bytes[table]):
            raise ValueError(f"rows of table {table} have {self.row_bytes[table]} bytes")
        packed = packed.cpu().contiguous()
        with self.cache:
            self.cache.native.write(table, *_address_and_count(table, ids), packed.data_ptr())
            self.edits += is_edit

    def erase(self, table: int, ids: Tensor) -> None:
        with self.cache:
            self.cache.native.erase(table, *_address_and_count(table, ids), self._store)
            self.edits += 1

    def commit(self, record: str) -> None:
        with self.cache:
            self.cache.native.commit(self._store, record)

    def copy_to(self, target: _native.Store, record: str) -> None:
        """To be called right after a commit."""
        target.replace_with(self._store, self.row_bytes)
        target.commit(record)

    def replace_with(self, source: _native.Store) -> None:
        with self.cache:
            self.cache.native.wait()
            self._store.replace_with(source, self.row_bytes)
            self.cache.native.discard_all()

    def close(self) -> None:
        """Commits nothing."""
        self.cache.close()
        self._store.close()


def _address_and_count(table: int, ids: Tensor) -> tuple[int, int]:
    is_plain = ids.dtype == torch.int64 and ids.is_cpu and ids.dim() == 1
    if not (is_plain and ids.is_contiguous()) or bool((ids < 0).any()):
        raise ValueError(f"ids of table {table} must be contiguous int64 from 0, on the host")
    return ids.data_ptr(), len(ids)
