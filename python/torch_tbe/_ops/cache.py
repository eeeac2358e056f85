"""The ops of the cache whose index lies on the device. src/ops/cache_ops.cpp describes them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .batch import Batch
from .layout import TableLayout
from .library import find_op

_ACQUIRE = find_op("_tbe::cache_acquire")
_PREFETCH = find_op("_tbe::cache_prefetch")
_FLUSH = find_op("_tbe::cache_flush")


class CachedRows(NamedTuple):
    """The tables, and the cache in front of them."""

    buffers: list[Tensor]
    layout: TableLayout
    is_cached: Sequence[int]
    slots: list[Tensor]
    sets: int

    def acquire(
        self,
        batch: Batch,
        *,
        evicts_by_frequency: bool,
        pinned_calls: int,
        writes: bool,
        stays_bad: bool,
        bounds_check_mode: int,
        bounds_check_warning: Tensor | None,
    ) -> Batch:
        """Brings the rows in, and returns the batch with their slots."""
        indices, offsets = _ACQUIRE(
            *self._with(batch),
            evicts_by_frequency,
            pinned_calls,
            writes,
            stays_bad,
            bounds_check_mode,
            bounds_check_warning,
        )
        return Batch(indices, offsets, *batch[2:])

    def prefetch(self, batch: Batch, *, evicts_by_frequency: bool, pinned_calls: int) -> Tensor:
        """When the result is dropped, the current stream of this call waits for the prefetch."""
        work: Tensor = _PREFETCH(*self._with(batch), evicts_by_frequency, pinned_calls)
        return work

    def flush(self) -> None:
        _FLUSH(*self._arguments())

    def _arguments(self) -> tuple[object, ...]:
        return self.buffers, self.layout.tables, self.is_cached, self.slots, self.sets

    def _with(self, batch: Batch) -> tuple[object, ...]:
        ids = self.layout.feature_tables, batch.indices, batch.offsets, batch.batch_sizes
        return *self._arguments(), *ids
