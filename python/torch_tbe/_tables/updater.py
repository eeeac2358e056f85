"""Makes the fused update of a ``TableSet``: one for each backward pass, at its end.

In step mode, that gradient is left pending, and the update waits for the optimizer's step.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._interrupts import uninterrupted
from .._ops import TableLayout
from .._torch_internals import is_any_autocast_enabled, static_integers
from .backward_pass import leave_for_the_end
from .gradient import OutputGradient, merge
from .pending import PendingGradient, PendingUpdate

_by_key: "weakref.WeakValueDictionary[int, Updater]" = weakref.WeakValueDictionary()
_keys = itertools.count()

IN_EVAL_MODE = (
    "this backward would update tables that were looked up in eval mode; call train() on the "
    "model to train them, or freeze() on the tables to leave them as they are"
)
UNDER_FLOAT16_AUTOCAST = (
    "this backward would update tables that were looked up under float16 autocast, where a "
    "GradScaler scales the gradient and a fused update cannot undo that; use dtype=torch.bfloat16 "
    'without a scaler, or update_on="step"'
)


def why_no_update(is_training: bool) -> str:
    """Why the backward of a lookup made now must raise. Empty if it may update."""
    if not is_training:
        return IN_EVAL_MODE
    if is_any_autocast_enabled():
        for device in ("cpu", "cuda"):
            is_enabled = torch.is_autocast_enabled(device)
            if is_enabled and torch.get_autocast_dtype(device) == torch.float16:
                return UNDER_FLOAT16_AUTOCAST
    return ""


class Updater:
    """What a backward needs to know of its tables as they are now.

    It refers to no rows, so a loss that is kept does not keep them alive.
    """

    def __init__(
        self,
        frozen: frozenset[int] = frozenset(),
        require_no_replicas: Callable[[], None] | None = None,
        pending: PendingGradient | None = None,
        refusal: str = "",
    ) -> None:
        self.set_frozen(frozen)
        self.pending = pending  # Set if the updates wait for the optimizer's step.
        self.refusal = refusal  # Why no backward may train the tables; empty if one may.
        self.require_no_replicas = require_no_replicas  # Set once DDP or FSDP has the module.
        self._lock = threading.RLock()
        self._last_stream: Any = None
        key = next(_keys)
        self.key = static_integers([key])  # stands for this object in a compiled graph
        _by_key[key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, (self.frozen, self.require_no_replicas, self.pending, self.refusal)

    @classmethod
    def with_key(cls, key: Tensor) -> "Updater | None":
        return _by_key.get(int(key))

    def set_frozen(self, tables: frozenset[int]) -> None:
        self.frozen = tables
        self._last_tables: tuple[Tensor | None, Tensor | None] = None, None

    def still_trainable(self, layout: TableLayout) -> TableLayout | None:
        """``layout`` less the tables that have been frozen since. ``None`` if that leaves none."""
        if not self.frozen:
            return layout
        given, tables = self._last_tables
        if given is not layout.tables:
            result = layout.with_frozen(self.frozen)
            tables = result.tables if any(result.trainable()) else None
            self._last_tables = layout.tables, tables
        return None if tables is None else layout._replace(tables=tables)

    def accepts(self, gradient: OutputGradient) -> bool:
        """Whether the gradient trains anything. Raises if it would, but must not."""
        lookup = gradient.lookup
        if self.frozen and self.still_trainable(lookup.layout) is None:
            return False
        if lookup.refusal or self.refusal:
            raise RuntimeError(lookup.refusal or self.refusal)
        if self.pending is not None:
            self.pending.require_optimizer()
        if self.require_no_replicas is not None:
            self.require_no_replicas()
        return True

    def add(self, gradient: OutputGradient) -> bool:
        """Has the running backward pass end with an update. Returns whether it will."""
        if not self.accepts(gradient):
            return False
        if gradient.lookup.lease is not None:
            self.fetch_rows(gradient)
        self.defer_update(gradient)
        return True

    def fetch_rows(self, gradient: OutputGradient) -> None:
        """For the update of this backward pass. A pending gradient needs them only at its step."""
        if self.pending is None:
            gradient.fetch_rows()
        else:
            gradient.unadmitted_ids()

    def defer_update(self, gradient: OutputGradient) -> None:
        # Under functional_call, the lookups of one module may read different buffers.
        lookup = gradient.lookup
        key: Hashable = id(lookup.buffers[0] if lookup.lease is None else lookup.lease.cache)
        if lookup.device_lease is not None:  # Each such lookup has views of its own.
            key = tuple(map(Tensor.data_ptr, lookup.buffers))
        self.defer(gradient, key, self.update if self.pending is None else self.leave_pending)

    def defer(
        self, gradient: OutputGradient, key: Hashable, use: Callable[[list[OutputGradient]], None]
    ) -> None:
        """When the backward pass has succeeded, ``use`` gets all the gradients with that key."""
        values = gradient.values
        is_on_gpu = values.is_cuda and type(values) is Tensor
        stream = torch.cuda.current_stream(values.device) if is_on_gpu else None
        leave_for_the_end((self, key), partial(self._finish, use), (gradient, stream))

    def _finish(
        self, use: Callable[[list[OutputGradient]], None], items: list[tuple[OutputGradient, Any]]
    ) -> None:
        gradients = [gradient for gradient, _ in items]
        with self._lock:
            if items[0][1] is None:
                use(gradients)
                return
            # Autograd ran each backward on the stream of its forward, and this on its caller's.
            current = torch.cuda.current_stream(items[0][1].device)
            others = {stream for _, stream in items} - {current}
            has_changed = self._last_stream is not None and self._last_stream != current
            if has_changed and not torch.cuda.is_current_stream_capturing():
                current.wait_stream(self._last_stream)  # another thread's update
            self._last_stream = current
            for stream in others:
                current.wait_stream(stream)
            use(gradients)
            for stream in others:  # which will reuse the gradient's memory
                stream.wait_stream(current)

    def leave_pending(self, gradients: Sequence[OutputGradient]) -> None:
        assert self.pending is not None
        self.pending.add(gradients, self.frozen)

    def prepare_step(self) -> PendingUpdate:
        """The pending gradient, whose rows stay at hand for as long as the result is kept."""
        with self._lock:
            update = PendingUpdate([], []) if self.pending is None else self.pending.for_update()
            for gradient in itertools.chain(*update):
                gradient.fetch_rows()
            return update

    def step(self, preparing: AbstractContextManager[None]) -> None:
        """Applies the pending gradient and uses it up. All that can fail is in ``preparing``."""
        with self._lock:
            with preparing:
                update = self.prepare_step()
            if update.gradients and self.pending is not None:
                self.pending.drop()
                self.update(*update)

    def update(
        self, gradients: Sequence[OutputGradient], lookups: Sequence[OutputGradient] = ()
    ) -> None:
        """Applies the rule once, to the sum of these gradients of the same rows.

        Hashed tables count the ids of ``lookups`` as seen; by default, those of the gradients.
        """
        if (first := gradients[0].lookup.lease) is None:
            self._apply(gradients[0] if len(gradients) == 1 else merge(gradients))
            return
        cache, both = first.cache, [*gradients, *lookups]
        leases: list[Any] = [each.lookup.lease for each in both]
        with cache:
            in_slots = [
                OutputGradient(each.lookup, lease.in_slots(each.batch, updates=True), each.values)
                for each, lease in zip(both, leases, strict=True)
            ]
            merged = merge(in_slots[: len(gradients)])
            if cache.tracker is None:
                self._apply(merged)
            elif self.still_trainable(merged.lookup.layout) is not None:
                seen = list(map(self._as_seen, lookups or gradients))
                with uninterrupted():
                    self._apply(merged)
                    cache.tracker.count_step(cache.native, seen, self.frozen)
        for lease in leases:
            lease.release()

    def _as_seen(self, gradient: OutputGradient) -> tuple[Any, list[int]]:
        lease, layout = gradient.lookup.lease, self.still_trainable(gradient.lookup.layout)
        assert lease is not None
        return lease.native(), [] if layout is None else layout.trainable()

    def _apply(self, gradient: OutputGradient) -> None:
        lookup, batch, values, grouping = gradient
        if (layout := self.still_trainable(lookup.layout)) is None:
            return
        if lookup.device_lease is not None:
            with lookup.in_device_slots(batch, updates=True) as in_slots:
                self._apply(OutputGradient(*in_slots, values))
            return
        _ops.update(
            lookup.buffers,
            layout,
            batch,
            values,
            rule=lookup.rule,
            learning_rate=lookup.learning_rate,
            step=lookup.step,
            seed=lookup.seed,
            max_gradient=lookup.max_gradient,
            grouping=grouping,
            skip_bad_batch=lookup.raises_late(),
            non_finite_rows=lookup.non_finite_rows,
        )
