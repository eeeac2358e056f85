"""Makes a module's fused update: one for each backward pass, at its end."""

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from . import _library
from ._backward_pass import leave_for_the_end
from ._enums import BoundsCheckMode
from ._gradient import TRAINABLE, OutputGradient, merge
from ._layout import description

_RAISE = BoundsCheckMode.RAISE.value

_by_key: "weakref.WeakValueDictionary[int, Updater]" = weakref.WeakValueDictionary()
_keys = itertools.count()

IN_EVAL_MODE = (
    "this backward would update tables that were looked up in eval mode; call train() on the "
    "model to train them, or freeze() on the tables to leave them as they are"
)
UNDER_FLOAT16_AUTOCAST = (
    "this backward would update tables that were looked up under float16 autocast, where a "
    "GradScaler scales the gradient and a fused update cannot undo that; use dtype=torch.bfloat16 "
    "without a scaler, or optimizer=OptimType.NONE with a SparseOptimizer"
)


def why_no_update(is_training: bool) -> str:
    """Why the backward of a lookup made now must raise. Empty if it may update."""
    if not is_training:
        return IN_EVAL_MODE
    if torch._C._is_any_autocast_enabled():
        for device in ("cpu", "cuda"):
            is_enabled = torch.is_autocast_enabled(device)
            if is_enabled and torch.get_autocast_dtype(device) == torch.float16:
                return UNDER_FLOAT16_AUTOCAST
    return ""


class Updater:
    """What a backward needs of its module as it is now. It does not keep the module alive."""

    def __init__(
        self, frozen: Collection[int] = (), require_no_replicas: Callable[[], None] | None = None
    ) -> None:
        self.set_frozen(frozen)
        self.require_no_replicas = require_no_replicas  # set once the module has some
        self.guard: Callable[[], AbstractContextManager[Any]] | None = None  # round cached updates
        self._lock = threading.Lock()
        self._last_stream: Any = None
        key = next(_keys)
        self.key = description([key])  # stands for this object in a compiled graph
        _by_key[key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, (self._frozen, self.require_no_replicas)

    @classmethod
    def with_key(cls, key: Tensor) -> "Updater | None":
        return _by_key.get(int(key))

    def set_frozen(self, tables: Collection[int]) -> None:
        self._frozen = sorted(tables)
        self._last_result: tuple[Tensor | None, Tensor | None] = None, None

    def still_trainable(self, tables: Tensor) -> Tensor | None:
        """The ops' ``tables`` with those frozen that are frozen now. ``None`` if that is all."""
        if not self._frozen:
            return tables
        given, result = self._last_result
        if given is not tables:
            result = tables.clone()
            result[self._frozen, TRAINABLE] = 0
            result = result if result[:, TRAINABLE].any() else None
            self._last_result = tables, result
        return result

    def accepts(self, gradient: OutputGradient) -> bool:
        """Whether the gradient trains anything. Raises if it would, but must not."""
        if self._frozen and self.still_trainable(gradient.lookup.tables) is None:
            return False
        if gradient.lookup.refusal:
            raise RuntimeError(gradient.lookup.refusal)
        if self.require_no_replicas is not None:
            self.require_no_replicas()
        return True

    def add(self, gradient: OutputGradient) -> bool:
        """Has the running backward pass end with an update. Returns whether it will."""
        if not self.accepts(gradient):
            return False
        values = gradient.values
        is_on_gpu = values.is_cuda and type(values) is Tensor
        stream = torch.cuda.current_stream(values.device) if is_on_gpu else None
        # Under functional_call, the lookups of one module may read different buffers.
        stay = gradient.lookup.stay
        key = self, id(gradient.lookup.buffers[0] if stay is None else stay.cache)
        leave_for_the_end(key, self._finish, (gradient, stream))
        return True

    def _finish(self, items: list[tuple[OutputGradient, Any]]) -> None:
        with self._lock:
            gradient, stream = items[0]
            if len(items) == 1 and stream is None and gradient.lookup.stay is None:
                self.update(gradient)  # as below, without calls that would show in a small step
                return
            gradients, streams = zip(*items, strict=True)
            if stream is None:
                self._update_through_cache(gradients)
                return
            # Autograd ran each backward on the stream of its forward, and this on its caller's.
            current = torch.cuda.current_stream(streams[0].device)
            others = set(streams) - {current}
            has_changed = self._last_stream is not None and self._last_stream != current
            if has_changed and not torch.cuda.is_current_stream_capturing():
                current.wait_stream(self._last_stream)  # another thread's update
            self._last_stream = current
            for stream in others:
                current.wait_stream(stream)
            self._update_through_cache(gradients)
            for stream in others:  # which will reuse the gradient's memory
                stream.wait_stream(current)

    def _update_through_cache(self, gradients: Sequence[OutputGradient]) -> None:
        if (stay := gradients[0].lookup.stay) is None:
            self.update(merge(gradients))
            return
        stays: list[Any] = [each.lookup.stay for each in gradients]
        with nullcontext() if self.guard is None else self.guard(), stay.cache:
            in_slots = [
                each._replace(indices=own.slots(each.indices, each.offsets, updates=True))
                for each, own in zip(gradients, stays, strict=True)
            ]
            self.update(merge(in_slots))
        for own in stays:
            own.release()

    def update(self, gradient: OutputGradient) -> None:
        """Applies the rule at once."""
        lookup = gradient.lookup
        if (tables := self.still_trainable(lookup.tables)) is None:
            return
        rule = lookup.rule
        _library.update._op(  # the op without its Python wrapper, which only a tracer needs
            lookup.buffers,
            tables,
            lookup.feature_tables,
            gradient.indices,
            gradient.offsets,
            gradient.sample_weights,
            lookup.batch_sizes,
            lookup.pooling_mode,
            gradient.values,
            lookup.max_gradient,
            rule.optimizer,
            rule.parameters,
            lookup.learning_rate,
            lookup.step,
            lookup.seed,
            *rule[2:],
            lookup.row_ids,
            gradient.grouping,
            lookup.bounds_check_mode == _RAISE and _library.runs_cuda_source(lookup.step),
        )
