"""The autograd functions of an eager lookup."""

from typing import Any

import torch
from torch import Tensor

from . import _backward_pass, _library
from ._gradient import OutputGradient
from ._lookup import Lookup
from ._sparse import coalesced_matrix
from ._uncompiled import never_compile
from ._unfused import mark_ascending
from ._updater import Updater


def refuse_create_graph(sample_weights_need_gradient: bool) -> None:
    """For a backward, outside ``once_differentiable``, which turns gradients off."""
    if sample_weights_need_gradient and torch.is_grad_enabled():
        raise RuntimeError("create_graph=True is not supported with per_sample_weights")


def sample_weights_gradient(gradient: OutputGradient, wanted: Tensor | None = None) -> Tensor:
    """``wanted`` has a flag for each feature."""
    lookup = gradient.lookup
    result: Tensor = _library.per_sample_weights_gradient(
        lookup.buffers,
        lookup.tables,
        lookup.feature_tables,
        gradient.indices,
        gradient.offsets,
        lookup.batch_sizes,
        lookup.pooling_mode,
        gradient.values,
        lookup.max_gradient,
        wanted,
        *lookup.global_decay(),
        grouping=gradient.grouping,
    )
    assert gradient.sample_weights is not None
    return result.to(gradient.sample_weights.dtype)


class FusedLookup(torch.autograd.Function):
    """A backward pass that trains ``anchor``, an empty parameter, ends by updating the tables."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        updater: Updater,
        anchor: Tensor | None,
    ) -> Tensor:
        ctx.lookup, ctx.updater, ctx.anchor = lookup, updater, anchor
        ctx.save_for_backward(indices, offsets, sample_weights, feature_requires_grad)
        if lookup.can_group_ahead() and ctx.needs_input_grad[6]:
            output, ctx.learning_rate, ctx.grouping = lookup.run_and_group(
                indices, offsets, sample_weights
            )
            return output
        ctx.learning_rate, ctx.grouping = lookup.remember_learning_rate(), None
        return lookup.run(indices, offsets, sample_weights)

    @staticmethod
    @never_compile
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        needs_gradient = ctx.needs_input_grad
        refuse_create_graph(needs_gradient[3])
        indices, offsets, sample_weights, wanted = ctx.saved_tensors
        lookup: Lookup = ctx.lookup.with_learning_rate(ctx.learning_rate)
        gradient = OutputGradient(lookup, indices, offsets, sample_weights, values, ctx.grouping)
        ctx.grouping = None  # A loss that is kept also keeps ctx. A second backward groups again.

        result, stay = None, lookup.stay
        if stay is not None:
            stay.require_same_tables()
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                ctx.lookup = None  # or a loss that is kept would keep a store open
        if needs_gradient[3] and stay is not None:
            with stay.cache:
                slots = stay.slots(indices, offsets, updates=False)
                result = sample_weights_gradient(gradient._replace(indices=slots), wanted)
        elif needs_gradient[3]:
            result = sample_weights_gradient(gradient, wanted)
        trains = needs_gradient[6] and _backward_pass.trains(ctx.anchor, ctx.next_functions[-1][0])
        if not (trains and ctx.updater.add(gradient)) and stay is not None:
            stay.release()
        return None, None, None, result, None, None, None


class UnfusedLookup(torch.autograd.Function):
    """Its backward gives each of ``weights`` a sparse gradient.

    ``targets[i]`` describes the tables for ``weights`` rotated so that ``weights[i]`` is first,
    with only the tables in that buffer trainable. ``anchor`` is there only for DDP to wait for.
    """

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        updater: Updater,
        anchor: Tensor | None,
        targets: list[Tensor],
        *weights: Tensor,
    ) -> Tensor:
        ctx.lookup, ctx.updater, ctx.targets = lookup, updater, targets
        ctx.save_for_backward(indices, offsets, sample_weights, feature_requires_grad)
        return lookup.run(indices, offsets, sample_weights)

    @staticmethod
    @never_compile
    def backward(ctx: Any, values: Tensor) -> Any:
        refuse_create_graph(ctx.needs_input_grad[3])
        return UnfusedLookup._gradients(ctx, values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def _gradients(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        indices, offsets, sample_weights, wanted = ctx.saved_tensors
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[3]:
            gradient = OutputGradient(lookup, indices, offsets, sample_weights, values)
            gradients[3] = sample_weights_gradient(gradient, wanted)
        first = len(gradients) - len(ctx.targets)
        for i, (weights, target) in enumerate(zip(lookup.buffers, ctx.targets, strict=True)):
            tables = ctx.updater.still_trainable(target)
            if tables is None or not ctx.needs_input_grad[first + i]:
                continue
            entries, sums = _library.sparse_gradient(
                lookup.buffers[i:] + lookup.buffers[:i],
                tables,
                lookup.feature_tables,
                indices,
                offsets,
                sample_weights,
                lookup.batch_sizes,
                lookup.pooling_mode,
                values,
                lookup.max_gradient,
                weights.shape[1],
            )
            mark_ascending(entries)
            gradients[first + i] = coalesced_matrix(entries, sums, weights.shape)
        return tuple(gradients)
