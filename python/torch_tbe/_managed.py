"""MANAGED and MANAGED_CACHING tables: in host memory, which a GPU addresses directly."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _native, _pinned
from ._cache import CacheOptions, RowCache
from ._cache_size import MAX_SIZE, ROWS_PER_SET, CacheSize
from ._enums import EmbeddingLocation
from ._layout import buffer_names
from ._specs import TableSpec

MAKING_A_CACHE = threading.Lock()  # a lock on the module could not be copied with it


def is_managed(buffer_name: str) -> bool:
    return buffer_name.endswith("_uvm")


def cached_tables(specs: Sequence[TableSpec]) -> set[int]:
    return {t for t, s in enumerate(specs) if s.location == EmbeddingLocation.MANAGED_CACHING}


def read_cache_size(specs: Sequence[TableSpec], load_factor: Any, sets: Any) -> CacheSize:
    sets = _checks.integer(sets, "cache_sets", 0, MAX_SIZE)
    if sets == 0:
        rows = sum(specs[table].rows for table in cached_tables(specs))
        share = min(_checks.non_negative(load_factor, "cache_load_factor"), 1)
        sets = math.ceil(share * rows / ROWS_PER_SET)
    return CacheSize("cache_sets", sets)


class ManagedCache(RowCache):
    """The row cache in front of a module's ``buffers``, which it finds by name at every use."""

    def __init__(
        self, options: CacheOptions, buffers: Mapping[str, Any], device: torch.device
    ) -> None:
        self._was_emptied = True
        self._store = _native.ArrayStore()
        super().__init__(options, self._store, [], device)
        self._buffers = buffers
        self._names = buffer_names(
            options.quantities, [options.specs[table] for table in options.cached_tables]
        )
        self._bound: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._guards: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        """The buffers are Watched, and would empty the cache whenever it used them."""
        as_plain_tensors = torch._C.DisableTorchFunctionSubclass()
        with contextlib.ExitStack() as unless_entered:
            unless_entered.enter_context(as_plain_tensors)
            super().__enter__()
            self._guards.append(unless_entered.pop_all())

    def __exit__(self, *error: object) -> None:
        with self._guards.pop():
            super().__exit__(*error)

    def __del__(self) -> None:
        """Views of the buffers may outlive their module."""
        if not self._was_emptied and os.getpid() == self._process and not sys.is_finalizing():
            self.empty()

    def empty(self) -> None:
        if not self._was_emptied:
            with self:
                super().empty()
                self._was_emptied = True

    def _prepare(self) -> None:
        if self._was_emptied and self._device.type == "cuda":
            # Kernels on any stream may since be writing to the rows that the host will read.
            torch.cuda.synchronize(self._device)
        self._was_emptied = False
        addresses = [self._buffers[name].data_ptr() for name in self._names]
        if addresses == self._addresses:
            return
        if self._bound:  # the cached rows belong to those, whose memory may have moved
            self._bind(self._bound)
            self.native.write_back()
            self.native.discard_all()
            self.moves += 1
        self._bind(self._buffers)

    def _bind(self, buffers: Mapping[str, Tensor]) -> None:
        specs, cached = self.options.specs, self.options.cached_tables
        on_host = {name: _pinned.host_view(buffers[name]) for name in self._names}
        for name, quantity in zip(self._names, self.options.quantities, strict=True):
            buffer, size = on_host[name], quantity.buffer_sizes(specs)[name]
            fits = (buffer.dtype, buffer.numel()) == (quantity.dtype, size)
            if not (fits and buffer.is_cpu and buffer.is_contiguous()):
                raise ValueError(f"{name} must be {size} contiguous {quantity.dtype} on the host")
            _checks.dense_tensor(buffer, name)
        bound = {name: buffers[name].detach() for name in self._names}
        find = {**self._buffers, **on_host}.__getitem__
        views = [quantity.views(specs, find) for quantity in self.options.quantities]
        columns = [
            self.layout(table).columns(arrays) if table in cached else []
            for table, arrays in enumerate(zip(*views, strict=True))
        ]
        self.native.wait()
        self._store.bind(columns, {name: view.detach() for name, view in on_host.items()})
        self._bound, self._addresses = bound, [buffer.data_ptr() for buffer in bound.values()]
