"""The tables and options that a forward call used, kept for its backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._config.enums import BoundsCheckMode, WeightDecayMode
from .._config.optimizer import RuleArguments
from .._ops import Batch, TableLayout
from .._storage.cache import CacheLease
from .._storage.device_cache import DeviceLease, Rows
from .._torch_internals import profiler_label

_DECOUPLE_GLOBAL = WeightDecayMode.DECOUPLE_GLOBAL.value
_IGNORE = BoundsCheckMode.IGNORE.value
_RAISE = BoundsCheckMode.RAISE.value


class Lookup(NamedTuple):
    """Its tensors stay out of ``save_for_backward``, where a hook could copy a whole table."""

    buffers: list[Tensor]
    layout: TableLayout
    lease: CacheLease | None  # Set only when the host picks the slots of a cache.
    output_dtype: torch.dtype
    bounds_check_mode: int
    bounds_check_warning: Tensor | None
    rule: RuleArguments
    learning_rate: Tensor
    step: Tensor
    seed: Tensor | None
    max_gradient: float | None
    refusal: str  # Why its backward must not update the tables; empty if it may.
    non_finite_rows: Tensor | None = None  # Set only if the update is to skip such rows.
    is_for_step: bool = False  # Whether its gradient waits for the optimizer's step.
    device_lease: DeviceLease | None = None  # Set only when the device picks them.

    def pool(self, batch: Batch) -> Tensor:
        if self.lease is None and self.device_lease is None:
            return self._pool(batch, self.bounds_check_mode)
        mode, counter = self.bounds_check_mode, self.bounds_check_warning
        if self.lease is not None:
            return self.lease.look_up(batch, mode, counter, self._pool)
        assert self.device_lease is not None
        cache, rows = self.device_lease.cache, Rows(self.buffers, self.layout, batch)
        with cache.look_up(self.device_lease, rows, mode, counter) as in_slots:
            return self._of(in_slots).pool(in_slots.batch)

    @contextmanager
    def in_device_slots(self, batch: Batch, updates: bool) -> Iterator[tuple["Lookup", Batch]]:
        """For a backward: a lookup without a ``device_lease``, and its batch."""
        assert self.device_lease is not None
        cache, rows = self.device_lease.cache, Rows(self.buffers, self.layout, batch)
        with cache.go_back(self.device_lease, rows, updates, self.raises_late()) as in_slots:
            yield (
                self._of(in_slots)._replace(bounds_check_mode=self.bounds_check_mode),
                in_slots.batch,
            )

    def _of(self, in_slots: Rows) -> "Lookup":
        buffers, layout, _ = in_slots
        return self._replace(
            buffers=buffers, layout=layout, device_lease=None, bounds_check_mode=_IGNORE
        )

    def _pool(self, batch: Batch, bounds_check_mode: int) -> Tensor:
        return _ops.lookup(
            self.buffers,
            self.layout,
            batch,
            output_dtype=self.output_dtype,
            bounds_check_mode=bounds_check_mode,
            bounds_check_warning=self.bounds_check_warning,
            decay=self.pending_decay() if self.rule.weight_decay_mode == _DECOUPLE_GLOBAL else None,
        )

    def pool_and_group(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For a lookup without a lease, since a cache may give its backward other slots."""
        with profiler_label("tbe::lookup"):  # the name of the op that it stands for
            return _ops.lookup_and_group(
                self.buffers,
                self.layout,
                batch,
                output_dtype=self.output_dtype,
                bounds_check_mode=self.bounds_check_mode,
                bounds_check_warning=self.bounds_check_warning,
                rule=self.rule,
                learning_rate=self.learning_rate,
                step=self.step,
            )

    def with_features(self, feature_tables: Tensor, output_dtype: torch.dtype) -> "Lookup":
        """For a batch of other features than the layout's. It takes over the lease."""
        if self.lease is not None:
            self.lease.feature_tables = feature_tables.tolist()
        layout = self.layout._replace(feature_tables=feature_tables)
        return self._replace(layout=layout, output_dtype=output_dtype)

    def pending_decay(self) -> _ops.PendingDecay | None:
        rule = self.rule
        if rule.weight_decay_mode != _DECOUPLE_GLOBAL:
            return None
        return _ops.PendingDecay(
            self.learning_rate, self.step, rule.weight_decay, rule.start_iter, rule.lower_bound
        )

    def raises_late(self) -> bool:
        """Whether a bad batch has not raised in forward, so that its update must be skipped."""
        is_checked_on_gpu = self.lease is None and _ops.runs_cuda_source(self.step)
        return is_checked_on_gpu and self.bounds_check_mode == _RAISE

    def remember_learning_rate(self) -> Tensor | list[float]:
        """The rate may change before the backward, which must use this one."""
        rate = self.learning_rate
        # A clone would be a tenth of a small step on the CPU.
        return rate.tolist() if rate.is_cpu and type(rate) is Tensor else rate.clone()

    def with_learning_rate(self, remembered: Tensor | list[float]) -> "Lookup":
        if not isinstance(remembered, list):
            return self._replace(learning_rate=remembered)
        rate = self.learning_rate
        if rate.tolist() == remembered:
            return self
        return self._replace(learning_rate=rate.new_tensor(remembered))
