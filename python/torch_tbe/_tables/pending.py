"""The gradient that backward passes leave for the optimizer's step.

It goes by id, since a row may leave the cache before the step. A single pass is kept as it came:
if nothing asks for its sums, the step is then the very update that backward would have made.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _ops
from .._ops import Batch, RowGradients
from .._torch_internals import copy_when_written, uncompiled
from .gradient import OutputGradient
from .gradient_values import GradientValues, OtherShards
from .lookup import Lookup
from .row_sums import sum_by_row

# Generous for accumulation, yet soon enough for a loop that never trains the tables.
MAX_PASSES_WITHOUT_OPTIMIZER = 32

_HOW_TO_TRAIN = (
    "step the tables' fused_optimizer, or torch_tbe.optimizer(model, dense_optimizer); or give "
    'them update_on="backward", or freeze() them'
)
_LEFT_BEHIND = (
    "the model's dense optimizer has stepped, but it cannot train the tables, and nothing has "
    f"applied their gradient; {_HOW_TO_TRAIN}"
)


class OtherReplicas(Protocol):
    """The ranks that have copies of the same tables."""

    def wants_mean(self) -> bool:
        """Whether the backward pass that is ending is to average the gradient."""

    def has_synchronised(self) -> bool:
        """Whether the last forward call was one after which all gradients are averaged."""

    def shares_of_mean(self, own: RowGradients) -> RowGradients | None:
        """Each rank's sums divided by their number, rank after rank. ``None`` on one rank."""


class _PendingBatch(NamedTuple):
    """An ``OutputGradient`` without its rows, which may move before the step."""

    features: Tensor
    batch: Batch
    values: Tensor
    max_gradient: float | None = None
    frozen: Collection[int] = ()
    unadmitted_ids: Tensor | None = None

    @classmethod
    def of(cls, gradient: OutputGradient, frozen: Collection[int]) -> "_PendingBatch":
        """It has copies, since the caller may refill its tensors before the step."""
        lookup, batch, values, _ = gradient
        weights = None if batch.sample_weights is None else batch.sample_weights.detach().clone()
        return cls(
            lookup.layout.feature_tables,
            Batch(batch.indices.clone(), batch.offsets.clone(), weights, *batch[3:]),
            copy_when_written(values.detach()),
            lookup.max_gradient,
            lookup.layout.frozen().union(frozen),
            gradient.unadmitted_ids(),
        )

    def only_admitted(self) -> "_PendingBatch":
        """An id that has read zeros has no gradient, so it must not count in a norm."""
        if self.unadmitted_ids is None:
            return self
        indices = self.batch.indices.masked_fill(self.unadmitted_ids.to(self.values.device), -1)
        return self._replace(batch=self.batch._replace(indices=indices))

    def only_ids(self) -> "_PendingBatch":
        batch = self.batch._replace(sample_weights=None)
        return _PendingBatch(self.features, batch, self.values.new_empty(0), None, self.frozen)

    @classmethod
    def of_sums(cls, sums: RowGradients, copies: int = 1) -> "_PendingBatch":
        """``sums`` lists all tables that many times."""
        tables = torch.arange(len(sums.counts) // copies, device="cpu")
        return cls(tables.repeat(copies), sums.as_batch(), sums.values)

    def on(self, lookup: Lookup) -> OutputGradient:
        lookup = lookup.with_features(self.features, lookup.output_dtype)
        layout = lookup.layout.with_frozen(self.frozen) if self.frozen else lookup.layout
        batch, values, device = self.batch, self.values, lookup.step.device
        if values.device != device:
            moved = [None if each is None else each.to(device) for each in batch[:3]]
            batch, values = Batch._make([*moved, *batch[3:]]), values.to(device)
        lookup = lookup._replace(layout=layout, max_gradient=self.max_gradient)
        return OutputGradient(lookup, batch, values)


class PendingUpdate(NamedTuple):
    gradients: list[OutputGradient]
    # Sums do not say how often an id was seen, so hashed tables also keep each lookup's ids.
    lookups: list[OutputGradient]


class PendingGradient:
    """Of one ``TableSet``. As with a parameter, a copy of it has no gradient."""

    def __init__(self) -> None:
        self.has_optimizer = False
        self.shards: OtherShards | None = None
        self.replicas: OtherReplicas | None = None
        self._passes = 0
        self.drop()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("has_optimizer", "shards", "replicas")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PendingGradient.__init__(self)
        vars(self).update(state)

    def attach(self, begin_update: Callable[[], Lookup]) -> None:
        """That method gives the rows and options as they are when it is called."""
        self._begin_update = weakref.WeakMethod(begin_update)

    def drop(self) -> None:
        self._batches: list[_PendingBatch] = []  # of one pass, until they are summed
        self._seen: list[_PendingBatch] = []  # of all passes, if tables are hashed
        self._sums: RowGradients | None = None
        self._values: GradientValues | None = None
        self._needs_mean = False  # whether the replicas have not yet averaged all of it
        self._missed_a_step = False  # whether the model's dense optimizer has stepped since

    def exists(self) -> bool:
        self.follow_changes()
        return bool(self._batches) or self._sums is not None

    def follow_changes(self) -> None:
        """Takes over what has been done to ``values()``, beyond changing them in place."""
        if (values := self._values) is not None and self._sums is not None:
            if values.was_zeroed:
                self.discard()
            elif values.data_ptr() != self._sums.values.data_ptr():  # its ``data`` was assigned
                values.data = self._sums.values.copy_(values)

    def note_dense_step(self) -> None:
        """The model's dense optimizer has stepped. The tables' step must come before its next."""
        exists = self.exists()
        if exists and self._missed_a_step:
            raise RuntimeError(_LEFT_BEHIND)
        self._missed_a_step = exists

    def require_optimizer(self) -> None:
        if not self.has_optimizer and self._passes >= MAX_PASSES_WITHOUT_OPTIMIZER:
            raise RuntimeError(
                f"these tables have had the gradients of {self._passes} backward passes, but no "
                f"optimizer to apply them; {_HOW_TO_TRAIN}"
            )

    def discard(self) -> None:
        """For ``zero_grad``. Raises if the rest of the model has been trained without them."""
        missed_a_step = self._missed_a_step
        self.drop()
        if missed_a_step:
            raise RuntimeError(_LEFT_BEHIND)

    def add(self, gradients: Sequence[OutputGradient], frozen: Collection[int]) -> None:
        """Takes the gradients of one backward pass."""
        batches = [_PendingBatch.of(each, frozen) for each in gradients]
        for lease in filter(None, (each.lookup.lease for each in gradients)):
            lease.release()
        if self._begin_update() is None:
            return
        self._passes += 1
        old = self.sums()
        if (first := gradients[0].lookup.lease) is not None and first.cache.tracker is not None:
            self._seen += [each.only_ids() for each in batches]
        if old is None:
            self._batches = batches
        else:
            both = RowGradients.join([old, self._sum(batches)])
            self._set_sums(self._sum([_PendingBatch.of_sums(both, 2)]))
        self._needs_mean = self.replicas is not None
        if self.replicas is not None and self.replicas.wants_mean():
            self._take_mean()

    def _take_mean(self) -> None:
        """Tables that only passes under ``no_sync()`` have read get here late, at their step."""
        if self._needs_mean and self.replicas is not None and (own := self.sums()):
            self._needs_mean = False
            if (shares := self.replicas.shares_of_mean(own)) is None:
                return
            ranks = len(shares.counts) // len(own.counts)
            self._set_sums(self._sum([_PendingBatch.of_sums(shares, ranks)]))

    def sums(self) -> RowGradients | None:
        if self.exists() and self._sums is None:
            self._set_sums(self._sum(self._batches))
        return self._sums

    def _set_sums(self, sums: RowGradients) -> None:
        self._batches, self._sums, self._values = [], sums, None

    def _lookup(self) -> Lookup:
        begin_update = self._begin_update()
        if begin_update is None:
            raise RuntimeError("the tables of this gradient are gone")
        return begin_update()

    def _sum(self, batches: Sequence[_PendingBatch]) -> RowGradients:
        gradients = [each.only_admitted().on(self._lookup()) for each in batches]
        if gradients[0].lookup.raises_late() and any(map(_is_bad, gradients)):
            nothing = gradients[0].values.new_empty(0, dtype=torch.float32)
            return RowGradients(nothing.long(), nothing, [0] * len(self._lookup().layout.tables))
        return sum_by_row(gradients)

    @uncompiled
    def values(self) -> Tensor | None:
        """The sums of all rows in one flat tensor, which may be changed in place."""
        if self.replicas is not None and self.replicas.has_synchronised():
            self._take_mean()
        if (sums := self.sums()) is not None and self._values is None:
            self._values = GradientValues.of(sums, self._lookup().layout.dims(), self.shards)
        return self._values

    def for_update(self) -> PendingUpdate:
        """With the rate and hyper-parameters as they are now. Empty if there is no gradient."""
        if not self.exists():
            return PendingUpdate([], [])
        self._take_mean()
        if self._sums is None:
            return PendingUpdate([each.on(self._lookup()) for each in self._batches], [])
        sums = _PendingBatch.of_sums(self._sums).on(self._lookup())
        return PendingUpdate([sums], [each.on(self._lookup()) for each in self._seen])


def _is_bad(gradient: OutputGradient) -> bool:
    """A GPU reports a bad batch at a later call. Until then, it must train nothing."""
    batch, rows = gradient.batch, gradient.lookup.layout.feature_rows()
    repaired = _ops.repair_batch(
        *batch[:2], feature_rows=rows, batch_sizes=batch.batch_sizes, report_faults=True
    )
    return repaired.fault_count > 0
