"""The cache of MANAGED_CACHING tables on a GPU. Its index lies there too, so no step waits."""

import contextlib
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._config.cache_size import ROWS_PER_SET
from .._config.enums import BoundsCheckMode, CacheAlgorithm
from .._ops import Batch, TableLayout
from .._ops.cache import CachedRows
from .._torch_internals import profiler_label
from .cache import LABEL, MAX_PREFETCHES, CacheStats, require_own_process
from .device_slots import DeviceSlots
from .pools import CacheOptions

_IGNORE = BoundsCheckMode.IGNORE.value
_OVERFLOW_HEADROOM = 1.125  # since it costs a flush to make the overflow larger
_COUNTS = ["clock", "lookups", "misses", "evictions", "rows_written", "bytes_read", "bytes_written"]
_COUNTS_OF_OVERFLOW = 2


class Rows(NamedTuple):
    """What an op works on."""

    buffers: list[Tensor]
    layout: TableLayout
    batch: Batch


class DeviceLease:
    """One lookup's use of the cache. Its rows stay in their slots until the next lookup.

    So a backward that comes after another lookup, or after a flush, brings its rows in again.
    """

    def __init__(self, cache: "DeviceCache", owner: object, pins: bool, writes: bool) -> None:
        require_own_process(cache.process)
        self._owner = owner  # through which views of the rows flush the cache
        self.cache, self.pins, self.writes = cache, pins, writes
        self.call = 0  # the number of the cache's call that has brought in its rows
        self.held: tuple[Batch, Batch] | None = None  # as it was given, and in slots


class DeviceCache:
    """It follows the buffers that it is given: if they are others, it first flushes to the old."""

    def __init__(self, options: CacheOptions, device: torch.device) -> None:
        self.options, self.device = options, device
        self.is_retired = False
        specs, cached = options.specs, options.cached_tables
        self._is_cached = [int(table in cached) for table in range(len(specs))]
        self._rows = sum(specs[table].rows for table in cached)
        self._sets = max(min(options.size.value, -(-self._rows // ROWS_PER_SET)), 1)
        self._is_lfu = options.algorithm == CacheAlgorithm.LFU
        self._lock, self.process = threading.RLock(), os.getpid()
        self._slots: DeviceSlots | None = None
        self._counts: Tensor | None = None
        self._cached: CachedRows | None = None  # None while the cache is known to be empty
        self._addresses: list[int] = []
        self._last_layout: tuple[Tensor, TableLayout] | None = None
        self._calls = 0
        self._latest: weakref.ref[DeviceLease] | None = None
        self._prefetched: deque[int] = deque(maxlen=MAX_PREFETCHES)  # calls that await a lookup
        self._running: deque[Tensor] = deque(maxlen=MAX_PREFETCHES)
        self._stream: Any = None  # that has last worked on the slots
        self._prefetch_stream: Any = None  # that has started the running prefetches
        self._was_captured = False

    @contextlib.contextmanager
    def look_up(
        self, lease: DeviceLease, rows: Rows, mode: int, counter: Tensor | None
    ) -> Iterator[Rows]:
        """Gives the same batch in slots, where it needs no further check."""
        with self._turn():
            if self._prefetched:
                self._prefetched.popleft()
            stays_bad = mode == BoundsCheckMode.RAISE
            in_slots = self._acquire(lease, rows, stays_bad, mode, counter)
            lease.held = (rows.batch, in_slots) if lease.pins else None
            yield self._in_slots(rows, in_slots)

    @contextlib.contextmanager
    def go_back(
        self, lease: DeviceLease, rows: Rows, updates: bool, stays_bad: bool
    ) -> Iterator[Rows]:
        """The same for a backward. ``rows`` may have another batch than the lookup had."""
        with self._turn():
            if self.is_retired:
                raise RuntimeError("the tables have moved, or were replaced, since this lookup")
            if not self._holds(lease, rows.batch) or (updates and not lease.writes):
                lease.writes = lease.writes or updates
                lease.held = rows.batch, self._acquire(lease, rows, stays_bad, _IGNORE, None)
            assert lease.held is not None
            yield self._in_slots(rows, lease.held[1])
            if updates:
                lease.held = None

    def prefetch(self, rows: Rows, forward_stream: Any) -> None:
        """Runs beside the current stream. It follows earlier work on the slots and on that one."""
        require_own_process(self.process)
        with self._lock, profiler_label(LABEL):
            if self._needs_flush(rows):
                self.empty()
            if (current := self._current_stream()) is not None:
                if self._prefetch_stream != current:
                    self._await_prefetches()
                self._wait_for(self._stream, forward_stream)
                self._prefetch_stream = current
            cached, pins = self._bind(rows), self._pinned_calls(with_lookup=True)
            work = cached.prefetch(rows.batch, evicts_by_frequency=self._is_lfu, pinned_calls=pins)
            self._calls += 1
            self._running.append(work)
            self._prefetched.append(self._calls)
            if self._was_captured and not self._is_capturing():  # a replay would not wait for it
                del work
                self._await_prefetches()
                for stream in {self._stream, forward_stream} - {None, current}:
                    stream.wait_stream(current)

    def empty(self) -> None:
        """Sends all changed rows to host memory, in order with the current stream's work."""
        if self._cached is None:
            if os.getpid() == self.process:
                self._wait_for(self._stream)  # on which the last flush may still run
            return
        with self._turn():
            self._await_prefetches()
            if self._cached is not None:
                self._cached.flush()
            if self._is_capturing():
                self._was_captured = True  # The flush has only been recorded.
            elif self._stream is not None and self._slots is not None:
                for tensor in self._slots.tensors:  # which may be freed next
                    tensor.record_stream(self._stream)
            self._latest = None
            self._prefetched.clear()
            if not self._was_captured:  # or any replay may fill it again
                self._cached = None

    def wait_until_empty(self) -> None:
        """For the host, before it uses the rows."""
        self.empty()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def retire(self) -> None:
        self.empty()
        self.is_retired = True

    def stats(self) -> CacheStats:
        """Waits for the device."""
        capacity = min(self._sets * ROWS_PER_SET, self._rows)
        with self._turn():
            self._await_prefetches()
            if self._slots is None or self._counts is None:
                return CacheStats(capacity=capacity)
            *values, _, overflow_rows = self._counts.tolist()
            counts = dict(zip(_COUNTS, values, strict=True))
            pinned = self._slots.rows_used_since(counts.pop("clock"), self._pinned_calls(True))
            pinned += overflow_rows if self._holding_lease() else 0
            present = {"cached_rows": self._slots.rows(), "pinned_rows": pinned}
            return CacheStats(**counts, **present, rows_read=counts["misses"], capacity=capacity)

    def __del__(self) -> None:
        """Views of the buffers may outlive their module."""
        if os.getpid() == self.process and not sys.is_finalizing():
            self.empty()

    # Leases.

    def _acquire(
        self, lease: DeviceLease, rows: Rows, stays_bad: bool, mode: int, counter: Tensor | None
    ) -> Batch:
        with profiler_label(LABEL):
            if self._needs_flush(rows):
                self.empty()
            self._await_prefetches()
            self._latest = None
            in_slots = self._bind(rows).acquire(
                rows.batch,
                evicts_by_frequency=self._is_lfu,
                pinned_calls=self._pinned_calls(with_lookup=False),
                writes=lease.writes,
                stays_bad=stays_bad,
                bounds_check_mode=mode,
                bounds_check_warning=counter,
            )
            lease.call = self._calls = self._calls + 1
            self._latest = weakref.ref(lease)
            return in_slots

    def _holding_lease(self) -> DeviceLease | None:
        lease = None if self._latest is None else self._latest()
        return lease if lease is not None and lease.held is not None else None

    def _holds(self, lease: DeviceLease, batch: Batch) -> bool:
        if self._holding_lease() is not lease or lease.held is None:
            return False
        if self._was_captured and not self._is_capturing():  # a replay may have come between
            return False
        return lease.held[0].indices is batch.indices and lease.held[0].offsets is batch.offsets

    def _pinned_calls(self, with_lookup: bool) -> int:
        """How many calls back, from the next, the oldest lies whose rows must stay."""
        oldest = self._prefetched[0] if self._prefetched else self._calls + 1
        if with_lookup and (lease := self._holding_lease()) is not None:
            oldest = min(oldest, lease.call)
        return self._calls + 1 - oldest

    def _in_slots(self, rows: Rows, in_slots: Batch) -> Rows:
        slots, (buffers, layout, batch) = self._slots, rows
        assert slots is not None
        if self._last_layout is None or self._last_layout[0] is not layout.tables:
            is_cached = self._is_cached * (len(layout.tables) // len(self._is_cached))
            dims = {table: dim for table, dim in enumerate(layout.dims()) if is_cached[table]}
            places = {table: slots.place(dim, len(buffers)) for table, dim in dims.items()}
            self._last_layout = layout.tables, layout.with_places(places)
        layout = self._last_layout[1]._replace(feature_tables=layout.feature_tables)
        return Rows(buffers + slots.buffers, layout, Batch(in_slots[0], in_slots[1], *batch[2:]))

    # Memory.

    def _needs_flush(self, rows: Rows) -> bool:
        if self._has_room_for(rows.batch):
            return self._addresses != _addresses(rows.buffers)
        if self._was_captured or self._is_capturing():
            raise RuntimeError(
                f"the cache has no room for a batch of {rows.batch.indices.numel()} ids, and a "
                "CUDA graph needs it to stay where it is; before the capture, look up a batch "
                "as large as any later one"
            )
        return True

    def _has_room_for(self, batch: Batch) -> bool:
        needed = min(batch.indices.numel(), self._rows)
        return self._slots is not None and needed <= self._slots.overflow

    def _bind(self, rows: Rows) -> CachedRows:
        """If ``_needs_flush``, the cache must be empty."""
        if not self._has_room_for(rows.batch):
            self._allocate(rows.batch.indices.numel())
        assert self._slots is not None
        self._was_captured = self._was_captured or self._is_capturing()
        self._addresses = _addresses(rows.buffers)
        self._cached = CachedRows(*rows[:2], self._is_cached, self._slots.tensors, self._sets)
        return self._cached

    @torch.inference_mode(False)  # or the slots could not be written outside it
    def _allocate(self, ids: int) -> None:
        if self._counts is None:
            size = len(_COUNTS) + _COUNTS_OF_OVERFLOW
            self._counts = torch.zeros(size, dtype=torch.int64, device=self.device)
        self._slots = self._last_layout = None  # first, so that both need not fit at once
        self._counts[-_COUNTS_OF_OVERFLOW:] = 0
        dims = {self.options.specs[table].dim for table in self.options.cached_tables}
        overflow = min(int(ids * _OVERFLOW_HEADROOM), self._rows)
        self._slots = DeviceSlots(self.options.quantities, dims, self._sets, overflow, self._counts)

    # Threads and streams.

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One thread at a time works on the slots, and its stream follows the one before."""
        require_own_process(self.process)
        with self._lock:
            self._wait_for(self._stream)
            self._stream = self._current_stream()
            yield

    def _await_prefetches(self) -> None:
        self._running.clear()
        self._wait_for(self._prefetch_stream)
        self._prefetch_stream = None

    def _current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _wait_for(self, *streams: Any) -> None:
        """A capture begins after all earlier work, on which it may not depend."""
        current = self._current_stream()
        for stream in set(streams) - {None, current}:
            with torch.cuda.stream(stream):
                is_captured = self._is_capturing()
            if is_captured == self._is_capturing():
                current.wait_stream(stream)


def _addresses(buffers: list[Tensor]) -> list[int]:
    return [buffer.data_ptr() for buffer in buffers]
