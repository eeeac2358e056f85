"""Flat buffers of which the MANAGED_CACHING tables are reached through the row cache."""

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native, _ops
from .._config import checks
from .._config.cache_size import MAX_SIZE, ROWS_PER_SET, CacheSize
from .._config.enums import CacheAlgorithm, EmbeddingLocation, as_member
from .._config.optim_type import OptimType
from .._config.options import Options
from .._config.quantity import buffer_names, is_managed
from .._config.specs import TableSpec
from .._torch_internals import as_plain_tensors
from .cache import CacheStats, RowCache, require_real_tensors
from .clock import STEP
from .device_cache import DeviceCache, DeviceLease, Rows
from .flat import FlatStorage
from .module_tensors import ModuleTensors
from .pools import CacheOptions
from .protocol import LeasedRows
from .watched import Watched, owner_of, plain

_MAKING_A_CACHE = threading.Lock()  # a lock of the storage's own could not be copied with it


def cached_tables(specs: Sequence[TableSpec]) -> set[int]:
    return {t for t, s in enumerate(specs) if s.location == EmbeddingLocation.MANAGED_CACHING}


def _read_cache_size(specs: Sequence[TableSpec], load_factor: Any, sets: Any) -> CacheSize:
    sets = checks.integer(sets, "cache_sets", 0, MAX_SIZE)
    if sets == 0:
        rows = sum(specs[table].rows for table in cached_tables(specs))
        share = min(checks.non_negative(load_factor, "cache_load_factor"), 1)
        sets = math.ceil(share * rows / ROWS_PER_SET)
    return CacheSize("cache_sets", sets)


class CachedStorage(FlatStorage):
    has_cache = True

    def __init__(
        self,
        specs: list[TableSpec],
        options: Options,
        tensors: ModuleTensors,
        device: torch.device,
        size: CacheSize,
        algorithm: CacheAlgorithm,
    ) -> None:
        super().__init__(specs, options, tensors, device)
        self._options = CacheOptions(
            specs, cached_tables(specs), options.feature_table_map, self.quantities, size, algorithm
        )
        self._cache: _BufferCache | DeviceCache | None = None  # until a lookup needs it

    def _row_cache(self) -> "_BufferCache | DeviceCache":
        if self._cache is None:
            with _MAKING_A_CACHE:
                if self._cache is None and _ops.runs_cuda_source(step := self.tensors[STEP]):
                    self._cache = DeviceCache(self._options, step.device)
                elif self._cache is None:
                    self._cache = _BufferCache(self._options, self.tensors)
        return self._cache

    def lease(
        self, tensors: Mapping[str, Any], layout: _ops.TableLayout, pins: bool, writes: bool
    ) -> LeasedRows:
        buffers, _, _ = in_place = super().lease(tensors, layout, pins, writes)
        weights, step = tensors["weights_uvm"], tensors[STEP]
        if step.is_meta:
            return in_place
        if (owner := owner_of(weights)) is not None and owner() is not self:
            self.empty_cache()
            return in_place  # functional_call has put in another module's buffers, with their cache
        # Torch calls every CUDA tensor shared.
        if type(step) is Tensor and weights.is_cpu and weights.is_shared():
            checks.warn("MANAGED_CACHING acts as MANAGED: other processes cannot see a cache")
            self.empty_cache()
            return in_place
        require_real_tensors(step)
        if isinstance(cache := self._row_cache(), DeviceCache):
            # Nothing would flush the cache when someone uses a buffer that is not this module's.
            owners = [owner_of(tensors[name]) for name in self._used_names if is_managed(name)]
            if any(owner is None or owner() is not self for owner in owners):
                cache.empty()
                return list(map(plain, buffers)), layout, None
            return list(map(plain, buffers)), layout, DeviceLease(cache, self, pins, writes)
        return cache.lease(buffers, layout, pins, writes, self)

    def prefetch(self, layout: _ops.TableLayout, batch: _ops.Batch, forward_stream: Any) -> None:
        buffers, _, lease = self.lease(self.tensors.buffers, layout, pins=False, writes=False)
        if isinstance(lease, DeviceLease):
            lease.cache.prefetch(Rows(buffers, layout, batch), forward_stream)
        elif lease is not None:
            lease.cache.prefetch(batch)

    def empty_cache(self) -> None:
        if self._cache is not None:
            self._cache.empty()

    def empty_cache_for_host(self) -> None:
        if isinstance(self._cache, DeviceCache):
            self._cache.wait_until_empty()
        else:
            self.empty_cache()

    def watched(self, buffer_name: str, part: Tensor) -> Tensor:
        return Watched.of(part, weakref.ref(self)) if is_managed(buffer_name) else part

    def cache_stats(self) -> CacheStats:
        return CacheStats() if self.tensors[STEP].is_meta else self._row_cache().stats()

    def adopt_buffers(self) -> None:
        super().adopt_buffers()
        if self._cache is not None and self._cache.device != self.tensors[STEP].device:
            self._cache.retire()
            self._cache = None

    def __getstate__(self) -> dict[str, Any]:
        self.empty_cache()
        return vars(self) | {"_cache": None}


class _BufferCache(RowCache):
    """The row cache in front of a module's buffers on the CPU. It follows them if replaced."""

    def __init__(self, options: CacheOptions, tensors: ModuleTensors) -> None:
        self._was_emptied = True
        self._store = _native.ArrayStore()
        super().__init__(options, self._store, [], tensors[STEP].device)
        self._buffers = tensors.buffers
        self._names = buffer_names(
            options.quantities, [options.specs[table] for table in options.cached_tables]
        )
        self._bound: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._guards: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        """The buffers are Watched, and would empty the cache whenever it used them."""
        with contextlib.ExitStack() as unless_entered:
            unless_entered.enter_context(as_plain_tensors())
            super().__enter__()
            self._guards.append(unless_entered.pop_all())

    def __exit__(self, *error: object) -> None:
        with self._guards.pop():
            super().__exit__(*error)

    def __del__(self) -> None:
        """Views of the buffers may outlive their module."""
        if not self._was_emptied and self.is_in_its_process and not sys.is_finalizing():
            self.empty()

    def empty(self) -> None:
        if not self._was_emptied:
            with self:
                super().empty()
                self._was_emptied = True

    def retire(self) -> None:
        self.empty()
        self.generation += 1

    def _prepare(self) -> None:
        super()._prepare()
        self._was_emptied = False
        addresses = [self._buffers[name].data_ptr() for name in self._names]
        if addresses == self._addresses:
            return
        if self._bound:  # The cached rows belong to the old buffers, whose memory may have moved.
            self._bind(self._bound)
            self.native.write_back()
            self.native.discard_all()
            self.generation += 1
        self._bind(self._buffers)

    def _bind(self, buffers: Mapping[str, Tensor]) -> None:
        specs, cached = self.options.specs, self.options.cached_tables
        for name, quantity in zip(self._names, self.options.quantities, strict=True):
            buffer, size = buffers[name], quantity.buffer_sizes(specs)[name]
            fits = (buffer.dtype, buffer.numel()) == (quantity.dtype, size)
            if not (fits and buffer.is_cpu and buffer.is_contiguous()):
                raise ValueError(f"{name} must be {size} contiguous {quantity.dtype} on the host")
            checks.dense_tensor(buffer, name)
        bound = {name: buffers[name].detach() for name in self._names}
        find = {**self._buffers, **bound}.__getitem__
        views = [quantity.views(specs, find) for quantity in self.options.quantities]
        columns = [
            self.row_layout(table).columns(arrays) if table in cached else []
            for table, arrays in enumerate(zip(*views, strict=True))
        ]
        self.native.wait()
        self._store.bind(columns, bound)
        self._bound, self._addresses = bound, [buffer.data_ptr() for buffer in bound.values()]


def make_storage(
    specs: list[TableSpec],
    options: Options,
    tensors: ModuleTensors,
    device: torch.device,
    *,
    cache_algorithm: object = CacheAlgorithm.LRU,
    cache_load_factor: object = 0.2,
    cache_sets: object = 0,
) -> FlatStorage:
    """Flat buffers, with a cache if a table asks for one."""
    size = _read_cache_size(specs, cache_load_factor, cache_sets)
    algorithm = as_member(CacheAlgorithm, cache_algorithm, "cache_algorithm")
    if cached_tables(specs):
        if options.config.type != OptimType.NONE:
            return CachedStorage(specs, options, tensors, device, size, algorithm)
        checks.warn("MANAGED_CACHING acts as MANAGED: optimizer NONE updates rows in place")
    return FlatStorage(specs, options, tensors, device)
