"""One lookup, and what its backward does."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import _library
from ._enums import WeightDecayMode
from ._optimizer import RuleArguments
from ._sparse import coalesced_matrix

if TYPE_CHECKING:
    from ._cache import Stay

_DECOUPLE_GLOBAL = WeightDecayMode.DECOUPLE_GLOBAL.value


class Lookup(NamedTuple):
    """All of a lookup but the ids, as it stood at the forward call.

    Its tensors stay out of ``save_for_backward``: the tables change between a forward and its
    backward, and hooks on saved tensors must never copy them.
    """

    buffers: list[Tensor]
    tables: Tensor
    feature_tables: Tensor
    batch_sizes: list[int]
    pooling_mode: int
    output_shape: list[int]
    output_dtype: torch.dtype
    bounds_check_mode: int
    bounds_check_warning: Tensor
    rule: RuleArguments
    learning_rate: Tensor
    step: Tensor
    seed: Tensor | None
    max_gradient: float | None
    row_ids: Tensor | None = None  # these two if some tables are behind a cache
    stay: "Stay | None" = None

    def run(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        if self.stay is None:
            return self._pool(indices, offsets, sample_weights)
        return self.stay.forward(
            indices, offsets, lambda slots: self._pool(slots, offsets, sample_weights)
        )

    def can_group_ahead(self) -> bool:
        """Whether forward can start to group the ids for backward, which only a GPU gains from.

        A compiled graph cannot carry a grouping, and a cache may give backward other slots.
        """
        if torch.compiler.is_compiling() or self.stay is not None:
            return False
        return self.step.is_cuda or (self.step.is_cpu and _library.emulates_cuda())

    def run_and_group(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, a copy of the learning rate, and the ops' ``grouping``."""
        rule = self.rule
        results: tuple[Tensor, Tensor, Tensor] = _library.lookup_and_group(
            self.buffers,
            self.tables,
            self.feature_tables,
            indices,
            offsets,
            sample_weights,
            self.batch_sizes,
            self.pooling_mode,
            self.output_shape,
            self.output_dtype,
            self.bounds_check_mode,
            self.bounds_check_warning,
            rule.optimizer,
            self.learning_rate,
            self.step,
            rule.weight_decay_mode,
            rule.weight_decay,
            rule.start_iter,
            rule.lower_bound,
        )
        return results

    def _pool(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        output: Tensor = _library.lookup(
            self.buffers,
            self.tables,
            self.feature_tables,
            indices,
            offsets,
            sample_weights,
            self.batch_sizes,
            self.pooling_mode,
            self.output_shape,
            self.output_dtype,
            self.bounds_check_mode,
            self.bounds_check_warning,
            *self.global_decay(self.learning_rate),
        )
        return output

    def with_constants(self) -> "Lookup":
        """For the compiler, which would make floats symbolic although the ops take no such."""
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        def constant(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(constant(each) for each in value)
            return guard_scalar(value) if isinstance(value, int | float) else value

        rule = RuleArguments(*constant(self.rule))
        return self._replace(rule=rule, max_gradient=constant(self.max_gradient))

    def remember_learning_rate(self) -> Tensor | list[float]:
        rate = self.learning_rate
        if torch.compiler.is_compiling():
            copy: Tensor = _library.snapshot(rate, self.bounds_check_warning)
            return copy
        # A clone would be a tenth of a small step on the CPU.
        return rate.tolist() if rate.is_cpu and type(rate) is Tensor else rate.clone()

    def recall_learning_rate(self, remembered: Tensor | list[float]) -> Tensor:
        if not isinstance(remembered, list):
            return remembered
        rate = self.learning_rate
        return rate if rate.tolist() == remembered else rate.new_tensor(remembered)

    def global_decay(self, learning_rate: Tensor) -> tuple[Any, ...]:
        """The trailing arguments of the ops that read rows."""
        rule = self.rule
        if rule.weight_decay_mode != _DECOUPLE_GLOBAL:
            return ()
        return learning_rate, self.step, rule.weight_decay, rule.start_iter, rule.lower_bound


def refuse_create_graph(sample_weights_need_gradient: bool) -> None:
    """For a backward, outside ``once_differentiable``, which turns gradients off."""
    if sample_weights_need_gradient and torch.is_grad_enabled():
        raise RuntimeError("create_graph=True is not supported with per_sample_weights")


def _sample_weights_gradient(
    ctx: Any,
    saved: tuple[Any, ...],
    gradient: Tensor,
    learning_rate: Tensor,
    grouping: Tensor | None = None,
) -> Tensor | None:
    """For the backward of either function below, whose first five inputs are the same."""
    if not ctx.needs_input_grad[3]:
        return None
    lookup: Lookup = ctx.lookup
    indices, offsets, sample_weights, feature_requires_grad = saved
    result: Tensor = _library.per_sample_weights_gradient(
        lookup.buffers,
        lookup.tables,
        lookup.feature_tables,
        indices,
        offsets,
        lookup.batch_sizes,
        lookup.pooling_mode,
        gradient,
        lookup.max_gradient,
        feature_requires_grad,
        *lookup.global_decay(learning_rate),
        grouping=grouping,
    )
    return result.to(sample_weights.dtype)


def _fused_backward(ctx: Any, saved: tuple[Any, ...], gradient: Tensor) -> Tensor | None:
    """Returns the gradient of the per-sample weights."""
    lookup: Lookup = ctx.lookup
    indices, offsets, sample_weights, _ = saved
    learning_rate = lookup.recall_learning_rate(ctx.learning_rate)
    grouping = ctx.grouping
    if grouping is not None:
        # A loss that is kept also keeps ctx. A second backward groups the ids again.
        ctx.grouping = None
    sample_weights_gradient = _sample_weights_gradient(
        ctx, saved, gradient, learning_rate, grouping
    )
    if ctx.needs_input_grad[5]:
        _library.update(
            lookup.buffers,
            lookup.tables,
            lookup.feature_tables,
            indices,
            offsets,
            sample_weights,
            lookup.batch_sizes,
            lookup.pooling_mode,
            gradient,
            lookup.max_gradient,
            lookup.rule.optimizer,
            lookup.rule.parameters,
            learning_rate,
            lookup.step,
            lookup.seed,
            *lookup.rule[2:],
            lookup.row_ids,
            grouping,
        )
    return sample_weights_gradient


class FusedLookup(torch.autograd.Function):
    """Its backward updates the tables if ``anchor``, an empty parameter, requires a gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        anchor: Tensor | None,
    ) -> Tensor:
        ctx.lookup = lookup
        ctx.save_for_backward(indices, offsets, sample_weights, feature_requires_grad)
        if lookup.can_group_ahead() and ctx.needs_input_grad[5]:
            output, ctx.learning_rate, ctx.grouping = lookup.run_and_group(
                indices, offsets, sample_weights
            )
            return output
        ctx.learning_rate, ctx.grouping = lookup.remember_learning_rate(), None
        return lookup.run(indices, offsets, sample_weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph(ctx.needs_input_grad[3])
        stay, saved = ctx.lookup.stay, ctx.saved_tensors
        if stay is None:
            sample_weights_gradient = _fused_backward(ctx, saved, gradient)
        else:
            sample_weights_gradient = stay.backward(
                *saved[:2],
                ctx.needs_input_grad[5],
                lambda slots: _fused_backward(ctx, (slots, *saved[1:]), gradient),
            )
        return None, None, None, sample_weights_gradient, None, None


class UnfusedLookup(torch.autograd.Function):
    """Its backward gives each of ``weights`` a sparse gradient.

    ``targets[i]`` describes the tables for ``weights`` rotated so that ``weights[i]`` is first,
    with only the tables in that buffer trainable.
    """

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        targets: list[Tensor],
        *weights: Tensor,
    ) -> Tensor:
        ctx.lookup = lookup
        ctx.targets = targets
        ctx.save_for_backward(indices, offsets, sample_weights, feature_requires_grad)
        return lookup.run(indices, offsets, sample_weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refuse_create_graph(ctx.needs_input_grad[3])
        return UnfusedLookup._gradients(ctx, gradient)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        indices, offsets, sample_weights, _ = saved = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        gradients[3] = _sample_weights_gradient(ctx, saved, gradient, lookup.learning_rate)
        first = len(gradients) - len(ctx.targets)
        for i, (weights, tables) in enumerate(zip(lookup.buffers, ctx.targets, strict=True)):
            if not ctx.needs_input_grad[first + i]:
                continue
            entries, values = _library.sparse_gradient(
                lookup.buffers[i:] + lookup.buffers[:i],
                tables,
                lookup.feature_tables,
                indices,
                offsets,
                sample_weights,
                lookup.batch_sizes,
                lookup.pooling_mode,
                gradient,
                lookup.max_gradient,
                weights.shape[1],
            )
            gradients[first + i] = coalesced_matrix(entries, values, weights.shape)
        return tuple(gradients)
