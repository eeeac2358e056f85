"""One batch, from the arrival of its ids to its backward."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._tables import backward_pass
from ..._tables.gradient import OutputGradient
from ..._torch_internals import keeps_graph, never_compile, profiler_label
from .._exchange.batch import LocalBatch
from .._exchange.input_dist import InputDist
from .._exchange.output_dist import OutputDist
from .._exchange.replicas import gather_by_row
from .shards import BackwardNeeds, Shards

EXCHANGE = "tbe::exchange"


class StepOptions(NamedTuple):
    shards: Sequence[Shards]  # of each lookup
    comm_dtype: torch.dtype
    gradient_factor: float
    require_same_plan: Callable[[], None]


class Step:
    """Making it looks up the ids that this rank has received, and starts to send the sums."""

    def __init__(
        self,
        options: StepOptions,
        input_dist: InputDist,
        batch: LocalBatch,
        needs: BackwardNeeds,
        is_training: bool,
    ) -> None:
        self._options, self._input_dist, self._batch = options, input_dist, batch
        self._needs = needs
        self._trained = [
            number
            for number, shards in enumerate(options.shards)
            if needs.update and shards.table_set.is_any_trainable
        ]
        with profiler_label(EXCHANGE):
            batches = input_dist.receive()
        self._lookups, sums = [], []
        with self._failing_together(range(len(batches))):
            for number, (shards, received) in enumerate(zip(options.shards, batches, strict=True)):
                lookup = shards.begin_lookup(
                    received,
                    sum(input_dist.traffic.sums_made[number]),
                    is_weighted=input_dist.is_weighted,
                    dtype=options.comm_dtype,
                    needs=needs._replace(update=number in self._trained),
                    is_training=is_training,
                )
                sums.append(lookup.pool())
                self._lookups.append(lookup)
        with profiler_label(EXCHANGE):
            self._output_dist = OutputDist(input_dist, sums)

    def _failing_together(self, lookups: Iterable[int]) -> AbstractContextManager[None]:
        """A store can fail on one rank alone. To agree on that costs a collective."""
        may_fail = any(self._options.shards[number].group.on_ssd for number in lookups)
        return self._input_dist.routes.ranks.together() if may_fail else nullcontext()

    def finish(self, anchor: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        """The pooled output, and then each sequence."""
        # An update counts as needed even if all tables are frozen, since DDP awaits the anchor.
        if not any(self._needs):
            return self.receive(dtype)
        if not self._needs.update:  # If only another rank needs it, this one must still take part.
            anchor = anchor.new_empty(0).requires_grad_()
        outputs: Sequence[Tensor] = _ShardedFunction.apply(
            self, dtype, self._batch.sample_weights, anchor
        )
        return outputs

    def receive(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        with profiler_label(EXCHANGE):
            return tuple(self._output_dist.receive(dtype))

    def backward(self, output_gradients: Sequence[Tensor], trains: bool) -> Tensor | None:
        """Returns the gradient of the per-sample weights, if it is needed.

        Without that, the gradient travels during the rest of the pass, until the update.
        """
        options, needs_weights = self._options, self._needs.sample_weights_gradient
        trained = self._trained if trains else []
        if not (trained or needs_weights):
            return None
        options.require_same_plan()
        numbers = range(len(self._lookups)) if needs_weights else trained
        with profiler_label(EXCHANGE):
            dist = self._output_dist.pack_gradients(
                output_gradients, options.gradient_factor, set(numbers)
            )
            gradients = {n: self._lookups[n].gradient(dist.of_sums[n]) for n in numbers}
            updates = {n: gradients[n] for n in trained if options.shards[n].accepts(gradients[n])}
            lookups, gathered = self._input_dist.routes.lookups, []
            for number in [n for n in updates if lookups[n].replicas]:
                updates[number], arrays = gather_by_row(
                    updates[number],
                    lookups[number].replicas,
                    self._input_dist.header.distinct_rows,
                    self._input_dist.routes.ranks.rank,
                )
                gathered += arrays
            wait = partial(_labelled, dist.send(gathered))

        result = self._of_sample_weights(gradients, wait) if needs_weights else None
        with self._failing_together(updates):
            for number, gradient in updates.items():
                options.shards[number].table_set.updater.fetch_rows(gradient)
        backward_pass.wait_at_the_end(wait)
        for number, gradient in updates.items():
            options.shards[number].defer_update(gradient, bool(lookups[number].replicas))
        return result

    def _of_sample_weights(
        self, gradients: dict[int, OutputGradient], wait: Callable[[], None]
    ) -> Tensor | None:
        wait()
        with self._failing_together(gradients):
            of_received = [gradient.of_sample_weights() for gradient in gradients.values()]
        with profiler_label(EXCHANGE):
            wanted = self._batch.feature_requires_grad
            result = self._input_dist.return_gradients(of_received, wanted)
        # It flows on to the dense part, which DDP divides.
        return None if result is None else result.div_(self._options.gradient_factor)


def _labelled(wait: Callable[[], None]) -> None:
    with profiler_label(EXCHANGE):
        wait()


class _ShardedFunction(torch.autograd.Function):
    """All collectives of a backward lie in it, so that their order is the same on every rank."""

    @staticmethod
    def forward(
        ctx: Any, step: Step, dtype: torch.dtype, sample_weights: Tensor | None, anchor: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.step, ctx.anchor = step, anchor
        return step.receive(dtype)

    @staticmethod
    @never_compile
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        backward_pass.refuse_create_graph(ctx.needs_input_grad[2])
        return _gradients(ctx, *gradients)


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    step = ctx.step
    if step is None:
        raise RuntimeError("a second backward through a lookup needs retain_graph=True")
    if not keeps_graph():
        ctx.step = None  # as autograd frees saved tensors; SSD rows are released with it
    trains = backward_pass.trains(ctx.anchor, ctx.next_functions[-1][0])
    weights_gradient = step.backward(gradients, trains)
    return None, None, weights_gradient if ctx.needs_input_grad[2] else None, None
