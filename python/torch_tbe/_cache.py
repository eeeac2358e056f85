"""The row cache: turns a batch's ids into slots, on which the same ops then run."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _native
from ._cache_size import OVERFLOW_BYTES, CacheSize, Demand
from ._enums import BoundsCheckMode, CacheAlgorithm
from ._layout import Quantity, format_bytes
from ._lookup import Lookup
from ._row_layout import RowLayout
from ._slots import NOT_CACHED, Slots, slot_bytes
from ._specs import TableSpec

_IGNORE = BoundsCheckMode.IGNORE.value


@dataclass(frozen=True)
class CacheStats:
    """Counts since the cache was made. docs/large-tables.md explains each."""

    lookups: int = 0
    misses: int = 0
    evictions: int = 0
    rows_read: int = 0
    bytes_read: int = 0
    rows_written: int = 0
    bytes_written: int = 0
    cached_rows: int = 0
    pinned_rows: int = 0
    capacity: int = 0

    @property
    def hit_rate(self) -> float:
        return max(1 - self.misses / self.lookups, 0.0) if self.lookups else 0.0


class CacheOptions(NamedTuple):
    specs: Sequence[TableSpec]
    cached_tables: Collection[int]
    feature_table_map: Sequence[int]
    quantities: Sequence[Quantity]
    size: CacheSize
    algorithm: CacheAlgorithm


class RowCache:
    """Use it within ``with``, which admits one thread at a time."""

    def __init__(
        self,
        options: CacheOptions,
        source: _native.RowSource,
        initializers: list[_native.Initializer],
        device: torch.device,
    ) -> None:
        specs, cached = options.specs, options.cached_tables
        dims = sorted({specs[table].dim for table in cached}, reverse=True)
        self.options = options
        self._source = source
        self._initializers = initializers
        self._layouts = [RowLayout(dim, options.quantities) for dim in dims]
        self._table_pools = [
            dims.index(spec.dim) if table in cached else NOT_CACHED
            for table, spec in enumerate(specs)
        ]
        features = Counter(self._table_pools[table] for table in options.feature_table_map)
        self._demands = [
            Demand(
                sum(specs[table].rows for table in cached if specs[table].dim == layout.dim),
                max(features[pool], 1),
                slot_bytes(layout),
            )
            for pool, layout in enumerate(self._layouts)
        ]
        self._capacities = options.size.capacities(self._demands)
        self._limits = options.size.limits(self._demands)
        self._lock = threading.RLock()
        self._process = os.getpid()
        self.moves = 0  # of the slots or of what lies behind them
        self._open(device)

    def _open(self, device: torch.device) -> None:
        options = self.options
        # Slots made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            slots = Slots(self._layouts, self._limits, device)
        self.native = _native.RowCache(
            [spec.rows for spec in options.specs],
            self._table_pools,
            list(options.feature_table_map),
            [
                _native.Pool(self._capacities[i], self._limits[i], layout.bytes, *slots.memory(i))
                for i, layout in enumerate(self._layouts)
            ],
            options.algorithm == CacheAlgorithm.LFU,
            self._initializers,
            self._source,
        )
        self.slots, self._device = slots, device
        self._described: tuple[Any, ...] = (None,)

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a forked process cannot use its parent's cached or stored tables")
        self._lock.acquire()
        try:
            self._prepare()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _prepare(self) -> None:
        """Makes sure that the source can be used."""

    def layout(self, table: int) -> RowLayout:
        return self._layouts[self._table_pools[table]]

    def redirect(self, lookup: Lookup, pins: bool, writes: bool) -> Lookup:
        """The same lookup through the cache, which then also checks its bounds."""
        with self:
            if self._described[0] is not lookup.tables:
                places = self.slots.describe(lookup.tables, self._table_pools, len(lookup.buffers))
                self._described = (lookup.tables, *places, bytes(lookup.tables[:, 2].tolist()))
            _, tables, row_ids, trainable = self._described
            return lookup._replace(
                buffers=lookup.buffers + self.slots.buffers,
                tables=tables,
                bounds_check_mode=_IGNORE,
                row_ids=row_ids,
                stay=Stay(self, lookup, trainable, pins, writes),
            )

    def acquire(
        self, indices: Tensor, offsets: Tensor, batch_sizes: list[int], bounds_check_mode: int
    ) -> _native.Lease:
        indices, offsets = self._on_host("indices", indices), self._on_host("offsets", offsets)
        try:
            return self.native.acquire(
                _integers(indices), _integers(offsets), batch_sizes, bounds_check_mode
            )
        except _native.CacheFull as error:
            raise torch.OutOfMemoryError(self._explain_shortage(*error.args)) from None

    def prefetch(self, indices: Tensor, offsets: Tensor, batch_sizes: list[int]) -> None:
        indices, offsets = self._on_host("indices", indices), self._on_host("offsets", offsets)
        with self:
            self.native.prefetch(_integers(indices), _integers(offsets), batch_sizes)

    def _on_host(self, name: str, values: Tensor) -> Tensor:
        if _checks.dense_tensor(values, name).device != self._device:
            raise ValueError(f"{name} must be on {self._device}, not {values.device}")
        if values.dim() != 1:
            raise ValueError(f"{name} must be 1-D, not of shape {list(values.shape)}")
        if values.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be int32 or int64, not {values.dtype}")
        if (count := values.numel()) > _native.MAX_IDS:
            raise ValueError(f"{name} has {count} entries; allowed are at most {_native.MAX_IDS}")
        values = (values if values.is_cpu else values.cpu()).resolve_neg().contiguous()
        if values.data_ptr() % values.itemsize:
            raise ValueError(f"{name} is not aligned to its elements")
        return values

    def _explain_shortage(self, pool: int, slots: int) -> str:
        size = self.options.size
        enough = size.enough_for(self._demands, pool, slots)
        return (
            f"this batch and those that await a backward need {slots} rows of dim "
            f"{self._layouts[pool].dim} at once, but with {size.argument}={size.value} and "
            f"{format_bytes(OVERFLOW_BYTES)} of overflow the cache holds {self._limits[pool]}; "
            f"they need {enough.argument}={enough.value} or more"
        )

    def empty(self) -> None:
        """Sends all changed rows to the source, and forgets all rows."""
        with self:
            self.native.write_back()
            self.native.discard_all()

    def move_to(self, device: torch.device) -> None:
        if device != self._device:
            with self:
                self.empty()
                self._open(device)
                self.moves += 1

    def stats(self) -> CacheStats:
        with self:
            return CacheStats(**self.native.stats(), capacity=sum(self._capacities))


class Stay:
    """The time that one batch's rows spend in the cache. Dropping it releases them."""

    def __init__(
        self, cache: RowCache, lookup: Lookup, trainable: bytes, pins: bool, writes: bool
    ) -> None:
        self.cache = cache
        self._moves = cache.moves
        self._lookup = lookup
        self._trainable = trainable
        self._pins = pins
        self._writes = writes
        self._held: tuple[_native.Lease, Tensor] | None = None

    def forward(self, indices: Tensor, offsets: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        with self.cache:
            self.cache.slots.follow_current_stream()
            hold, slots = self._acquire(indices, offsets, self._lookup.bounds_check_mode)
            output = run(slots)
            self.cache.native.use(hold, self._trainable if self._writes else b"")
        if self._pins:
            self._held = hold, slots
        if hold.faults > 0:
            counter = self._lookup.bounds_check_warning
            assert counter is not None
            if int(counter.add_(hold.faults)) == hold.faults:
                _checks.warn(hold.warning)
        return output

    def require_same_tables(self) -> None:
        if self._moves != self.cache.moves:
            raise RuntimeError("the tables have moved, or were replaced, since this lookup")

    def slots(self, indices: Tensor, offsets: Tensor, updates: bool) -> Tensor:
        """For a backward, within the cache's ``with``. They are held until ``release()``.

        Rows that are not held, as after a flush or in a second backward, are brought back.
        """
        self.require_same_tables()
        self.cache.slots.follow_current_stream()
        native, held = self.cache.native, self._held
        if held is None or not native.is_current(held[0]) or (updates and not self._writes):
            self._held = None
            held = self._held = self._acquire(indices, offsets, _IGNORE)
            native.use(held[0], self._trainable if updates else b"")
            self._writes = updates
        return held[1]

    def release(self) -> None:
        self._held = None

    def _acquire(self, indices: Tensor, offsets: Tensor, mode: int) -> tuple[_native.Lease, Tensor]:
        hold = self.cache.acquire(indices, offsets, self._lookup.batch_sizes, mode)
        if indices.numel() == 0:
            return hold, indices
        slots = torch.frombuffer(hold, dtype=torch.int64)
        return hold, slots if indices.is_cpu else slots.to(indices.device)


def _integers(values: Tensor) -> tuple[int, int, bool]:
    return values.data_ptr(), values.numel(), values.dtype == torch.int64
