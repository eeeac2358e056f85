"""The row cache. It turns a batch's ids into slots, on which the same ops then run."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._config import checks
from .._config.cache_size import OVERFLOW_BYTES
from .._config.enums import BoundsCheckMode, CacheAlgorithm
from .._config.row_layout import RowLayout
from .._ops import Batch, TableLayout, runs_cuda_source
from .._torch_internals import is_exporting, profiler_label, write_count
from .pools import CacheOptions
from .slots import CacheSlots, StoreSlots
from .tracker import Tracker

_IGNORE = BoundsCheckMode.IGNORE.value
LABEL = "tbe::cache"
MAX_PREFETCHES = 8


@dataclass(frozen=True)
class CacheStats:
    """What ``cache_stats()`` returns: counts since the cache was made, and its present state.

    Args:
        lookups: The ids that were looked up.
        misses: The rows that were brought in, by a prefetch too.
        evictions: The rows that made room for others.
        rows_read, bytes_read, rows_written, bytes_written: The traffic with what lies behind the
            cache. A new row is not read.
        cached_rows, pinned_rows, capacity: The rows in the cache, those that await a backward, and
            how many it keeps.

    Example:
        >>> from torch_tbe import pack_bags
        >>> from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
        >>> tbe = SSDTableBatchedEmbeddingBags([(1000, 16)], backend_type=BackendType.DRAM)
        >>> output = tbe(*pack_bags([[7, 7, 7, 7]]))
        >>> tbe.cache_stats().hit_rate
        0.75
    """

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
        """The share of lookups that brought in no row."""
        return max(1 - self.misses / self.lookups, 0.0) if self.lookups else 0.0


def require_real_tensors(step: Tensor) -> None:
    if type(step) is not Tensor or is_exporting():
        raise RuntimeError("tables behind a cache cannot be exported or traced")


def require_own_process(process: int) -> None:
    if os.getpid() != process:
        raise RuntimeError("a forked process cannot use its parent's cached or stored tables")


class _PrefetchedIds(NamedTuple):
    """A batch's ids on the host, so that its lookup need not wait for them again."""

    given: tuple[Tensor, Tensor]
    write_counts: list[int]
    on_host: tuple[Tensor, Tensor]


class RowCache:
    """The native cache with its slots. Use ``native`` within ``with``, which admits one thread.

    Over a store in memory, the slots may be the store's own. ``tracker`` serves hashed tables.
    """

    def __init__(
        self,
        options: CacheOptions,
        source: _native.RowSource,
        initializers: list[_native.Initializer],
        device: torch.device,
        tracker: Tracker | None = None,
    ) -> None:
        self.options = options
        self.tracker = tracker
        self.is_closed = False
        self.generation = 0  # rises whenever the slots, or what lies behind them, are replaced
        self._source = source
        self._prefetched: deque[_PrefetchedIds] = deque(maxlen=MAX_PREFETCHES)
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._open(device, initializers)

    def _open(self, device: torch.device, initializers: list[_native.Initializer]) -> None:
        options, source, size = self.options, self._source, self.options.size
        slots: StoreSlots | CacheSlots
        with torch.inference_mode(False):  # or the slots could not be written outside it
            if device.type == "cpu" and not options.needs_cache:
                assert isinstance(source, _native.MemoryStore)
                capacities = limits = options.limits_in_memory()
                slots = StoreSlots(options.layouts, limits, source)
                native = _native.RowSlots.of_store(source, initializers, list(options.counters))
            else:
                capacities, limits = size.capacities(options.demands), size.limits(options.demands)
                slots = CacheSlots(options.layouts, limits, device)
                pools, is_lfu = (
                    slots.native_pools(capacities),
                    options.algorithm == CacheAlgorithm.LFU,
                )
                native = _native.RowSlots.of_cache(
                    options.native_tables(), pools, is_lfu, initializers, source
                )
        self.native, self._slots, self._capacities, self._limits = native, slots, capacities, limits
        self.device, self._initializers = device, initializers
        self._last_layout: tuple[TableLayout, TableLayout, bytes] | None = None
        self.generation += 1

    @property
    def is_in_its_process(self) -> bool:
        """False in a forked child, which has none of the cache's threads."""
        return os.getpid() == self._process

    def __enter__(self) -> None:
        require_own_process(self._process)
        self._lock.acquire()
        try:
            self._prepare()
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _prepare(self) -> None:
        if self.is_closed:
            raise ValueError("the tables are closed")
        self._slots.follow_current_stream()

    def row_layout(self, table: int) -> RowLayout:
        return self.options.layout_of(table)

    def lease(
        self, buffers: list[Tensor], layout: TableLayout, pins: bool, writes: bool, owner: object
    ) -> tuple[list[Tensor], TableLayout, "CacheLease"]:
        """As ``Storage.lease``, with each cached table replaced by its pool of slots."""
        with self:
            if self._last_layout is None or self._last_layout[0] is not layout:
                options, pools = self.options, self._slots.places(len(buffers))
                moved = {t: pools[options.table_pools[t]] for t in options.cached_tables}
                # The rows of a hashed table count as changed only once a step has counted them.
                pairs = zip(layout.trainable(), options.specs, strict=True)
                written = bytes(flag and not spec.is_hashed for flag, spec in pairs)
                self._last_layout = layout, layout.with_places(moved), written
            _, in_slots, trainable = self._last_layout
            lease = CacheLease(self, owner, trainable, pins, writes)
            return buffers + self._slots.buffers, in_slots, lease

    def acquire(
        self, batch: Batch, feature_tables: Sequence[int], bounds_check_mode: int
    ) -> _native.Lease:
        try:
            with profiler_label(LABEL):
                indices, offsets = self._take_prefetched(batch) or self._on_host(batch)
                ids = _integers(indices), _integers(offsets)
                lease = self.native.acquire(
                    *ids, feature_tables, batch.batch_sizes, bounds_check_mode
                )
                if self.tracker is not None:
                    self.tracker.native.admit(self.native, lease)
                return lease
        except _native.CacheFull as error:
            raise torch.OutOfMemoryError(self._explain_shortage(*error.args)) from None

    def prefetch(self, batch: Batch) -> None:
        with profiler_label(LABEL):
            on_host = self._on_host(batch)  # before this stream is made to wait for the slots
            given = batch.indices, batch.offsets
            with self:
                ids = _integers(on_host[0]), _integers(on_host[1])
                self.native.prefetch(*ids, self.options.feature_table_map, batch.batch_sizes)
                if runs_cuda_source(given[0]) and not any(map(Tensor.is_inference, given)):
                    self._prefetched.append(
                        _PrefetchedIds(given, [*map(write_count, given)], on_host)
                    )

    def _take_prefetched(self, batch: Batch) -> tuple[Tensor, Tensor] | None:
        for position, (given, write_counts, on_host) in enumerate(self._prefetched):
            if given[0] is batch.indices and given[1] is batch.offsets:
                del self._prefetched[position]
                return on_host if write_counts == [*map(write_count, given)] else None
        return None

    def _on_host(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._read_ids("indices", batch.indices), self._read_ids("offsets", batch.offsets)

    def _read_ids(self, name: str, values: Tensor) -> Tensor:
        if checks.dense_tensor(values, name).device != self.device:
            raise ValueError(f"{name} must be on {self.device}, not {values.device}")
        if values.dim() != 1:
            raise ValueError(f"{name} must be 1-D, not of shape {list(values.shape)}")
        if values.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be int32 or int64, not {values.dtype}")
        if (count := values.numel()) > _native.MAX_IDS:
            raise ValueError(f"{name} has {count} entries; allowed are at most {_native.MAX_IDS}")
        values = (values.cpu()).resolve_neg().contiguous()
        if values.data_ptr() % values.itemsize:
            raise ValueError(f"{name} is not aligned to its elements")
        return values

    def _explain_shortage(self, pool: int, slots: int) -> str:
        size, dim = self.options.size, self.options.layouts[pool].dim
        rows = f"{slots} rows of dim {dim}" if dim else f"{slots} counters"
        if isinstance(self._slots, StoreSlots):
            return (
                f"with this batch the tables need {rows}, but this machine's memory holds at most "
                f"{self._limits[pool]}; give them a directory or, if they are hashed, max_rows"
            )
        enough = size.enough_for(self.options.demands, pool, slots)
        return (
            f"this batch and those that await a backward need {rows} at once, but with "
            f"{size.argument}={size.value} and {checks.format_bytes(OVERFLOW_BYTES)} of overflow "
            f"the cache holds {self._limits[pool]}; they need {enough.argument}={enough.value} or "
            "more"
        )

    def empty(self) -> None:
        """Sends all changed rows to the source, and forgets all rows."""
        with self:
            self.native.write_back()
            self.native.discard_all()

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            with self:
                self.empty()
                self._open(device, self._initializers)

    def follow_swapped_rows(self) -> None:
        """The store has got other arrays. The cache must be empty."""
        if isinstance(self._slots, StoreSlots):
            self._open(self.device, self._initializers)

    def set_initializers(self, initializers: list[_native.Initializer]) -> None:
        """The cache must be empty."""
        with self:
            self.native.set_initializers(initializers)
            self._initializers = initializers
            self.generation += 1

    def close(self) -> None:
        """Frees the slots, with the changes that they hold."""
        with self:
            self.is_closed = True
            with contextlib.suppress(OSError):  # what failed to be written is dropped with the rest
                self.native.wait()
            del self.native, self._slots

    def stats(self) -> CacheStats:
        with self:
            return CacheStats(**self.native.stats(), capacity=sum(self._capacities))


class CacheLease:
    """Keeps one batch's rows in the cache from its forward to its backward, or until it is dropped.

    It also keeps ``owner`` alive, so that a store stays open for a backward that is still to come.
    """

    def __init__(
        self, cache: RowCache, owner: object, trainable: bytes, pins: bool, writes: bool
    ) -> None:
        self.cache = cache
        self.feature_tables = cache.options.feature_table_map
        self._owner = owner
        self._generation = cache.generation
        self._trainable = trainable  # a flag per table
        self._pins = pins
        self._writes = writes
        self._held: tuple[_native.Lease, Tensor] | None = None  # and the batch's slots

    def look_up(
        self,
        batch: Batch,
        bounds_check_mode: int,
        bounds_check_warning: Tensor | None,
        pool: Callable[[Batch, int], Tensor],
    ) -> Tensor:
        """Brings the rows in, and calls ``pool`` with their slots, which need no check."""
        with self.cache:
            lease, slots = self._acquire(batch, bounds_check_mode)
            output = pool(Batch(slots, *batch[1:]), _IGNORE)
            self.cache.native.use(lease, self._trainable if self._writes else b"")
        if self._pins:
            self._held = lease, slots
        if lease.faults > 0:
            assert bounds_check_warning is not None
            if int(bounds_check_warning.add_(lease.faults)) == lease.faults:
                checks.warn(lease.warning)
        return output

    def require_same_tables(self) -> None:
        if self._generation != self.cache.generation:
            raise RuntimeError("the tables have moved, or were replaced, since this lookup")

    def in_slots(self, batch: Batch, updates: bool) -> Batch:
        """The batch for a backward, within the cache's ``with``. It holds until ``release()``.

        Rows that are no longer held, as after a flush or in a second backward, are brought back.
        """
        self.require_same_tables()
        native, held = self.cache.native, self._held
        if held is None or not native.is_current(held[0]) or (updates and not self._writes):
            self._held = None
            held = self._held = self._acquire(batch, _IGNORE)
            native.use(held[0], self._trainable if updates else b"")
            self._writes = updates
        return Batch(held[1], *batch[1:])

    def native(self) -> _native.Lease:
        """To be called after ``in_slots``."""
        assert self._held is not None
        return self._held[0]

    def release(self) -> None:
        self._held = None

    def _acquire(self, batch: Batch, bounds_check_mode: int) -> tuple[_native.Lease, Tensor]:
        lease = self.cache.acquire(batch, self.feature_tables, bounds_check_mode)
        indices = batch.indices
        if indices.numel() == 0:
            return lease, indices
        slots = torch.frombuffer(lease, dtype=torch.int64)
        return lease, slots if indices.is_cpu else slots.pin_memory().to(
            indices.device, non_blocking=True
        )


def _integers(values: Tensor) -> tuple[int, int, bool]:
    return values.data_ptr(), values.numel(), values.dtype == torch.int64
