"""The autograd functions of an eager lookup, and of a table that another layer is tied to.

The lookups take the batch's per-sample weights a second time, as an argument of their own, since
autograd does not look for tensors inside a tuple.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _ops
from .._ops import Batch, TableLayout
from .._torch_internals import keeps_graph, never_compile, sparse_matrix
from . import backward_pass
from .gradient import OutputGradient
from .lookup import Lookup
from .sparse_gradient import drop_applied_gradient, mark_ascending
from .updater import Updater


class TakesGradients(Protocol):
    def add(self, gradient: OutputGradient) -> bool:
        """As ``Updater.add``."""


class FusedLookup(torch.autograd.Function):
    """A backward pass that trains ``anchor``, an empty parameter, ends by updating the tables."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Lookup, TakesGradients, Batch, Tensor | None],
        sample_weights: Tensor | None,
        anchor: Tensor | None,
    ) -> Tensor:
        lookup, updater, batch, feature_requires_grad = call
        ctx.save_for_backward(batch.indices, batch.offsets, sample_weights, feature_requires_grad)
        updates = ctx.needs_input_grad[2] and not lookup.is_for_step
        is_in_place = lookup.lease is None and lookup.device_lease is None
        if updates and is_in_place and _ops.runs_cuda_source(lookup.step):
            output, rate, ctx.grouping = lookup.pool_and_group(batch)
        else:
            rate, ctx.grouping = lookup.remember_learning_rate(), None  # type: ignore[assignment]
            output = lookup.pool(batch)
        ctx.kept = lookup, rate, updater, anchor, batch[3:]
        return output

    @staticmethod
    @never_compile
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        _, weights_need_gradient, anchor_needs_gradient = ctx.needs_input_grad
        indices, offsets, sample_weights, feature_requires_grad = ctx.saved_tensors
        lookup, rate, updater, anchor, sizes = ctx.kept
        batch = Batch(indices, offsets, sample_weights, *sizes)
        gradient = OutputGradient(lookup.with_learning_rate(rate), batch, values, ctx.grouping)
        ctx.grouping = None  # A loss that is kept also keeps ctx. A second backward groups again.
        if (lease := lookup.lease) is not None:
            lease.require_same_tables()
        if not keeps_graph():
            ctx.kept = None  # or a loss that is kept would keep the tables, or a store open

        result = None
        if weights_need_gradient:
            backward_pass.refuse_create_graph(True)
            result = gradient.of_sample_weights(feature_requires_grad)
        trains = anchor_needs_gradient and backward_pass.trains(anchor, ctx.next_functions[-1][0])
        if not (trains and updater.add(gradient)) and lease is not None:
            lease.release()
        return None, result, None


class UnfusedLookup(torch.autograd.Function):
    """Its backward gives each of ``weights`` a sparse gradient.

    ``layouts`` describes each of them alone. ``anchor`` is there only for DDP to wait for.
    """

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Lookup, Updater, Batch, Tensor | None],
        sample_weights: Tensor | None,
        anchor: Tensor | None,
        layouts: list[TableLayout],
        *weights: Tensor,
    ) -> Tensor:
        lookup, updater, batch, feature_requires_grad = call
        ctx.save_for_backward(batch.indices, batch.offsets, sample_weights, feature_requires_grad)
        ctx.kept = lookup, updater, layouts, batch[3:]
        return lookup.pool(batch)

    @staticmethod
    @never_compile
    def backward(ctx: Any, values: Tensor) -> Any:
        backward_pass.refuse_create_graph(ctx.needs_input_grad[1])
        return _unfused_gradients(ctx, values)


@torch.autograd.function.once_differentiable
def _unfused_gradients(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
    _, weights_need_gradient, _, _, *buffers_need_gradient = ctx.needs_input_grad
    indices, offsets, sample_weights, feature_requires_grad = ctx.saved_tensors
    lookup, updater, layouts, sizes = ctx.kept
    batch = Batch(indices, offsets, sample_weights, *sizes)
    result = None
    if weights_need_gradient:
        result = OutputGradient(lookup, batch, values).of_sample_weights(feature_requires_grad)

    gradients: list[Tensor | None] = []
    for weights, layout, is_needed in zip(
        lookup.buffers, layouts, buffers_need_gradient, strict=True
    ):
        if not is_needed or (layout := updater.still_trainable(layout)) is None:
            gradients.append(None)
            continue
        drop_applied_gradient(weights)
        entries, sums = _ops.sparse_gradient(
            weights, layout, batch, values, max_gradient=lookup.max_gradient
        )
        mark_ascending(entries)
        gradients.append(sparse_matrix(entries, sums, weights.shape))
    return None, result, None, None, *gradients


class TiedWeights(torch.autograd.Function):
    """A table's own memory, whose gradient counts as that of a lookup of each row.

    ``lookup`` has that table as its only feature. The row ``padding``, if any, gets no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Tensor, Lookup, Updater, int | None], anchor: Tensor
    ) -> Tensor:
        weights, *ctx.kept = *call, anchor
        return weights

    @staticmethod
    @never_compile
    def backward(ctx: Any, values: Tensor) -> tuple[None, None]:
        lookup, updater, padding, anchor = ctx.kept
        if backward_pass.trains(anchor, ctx.next_functions[-1][0]):
            offsets = torch.arange(len(values) + 1, device=values.device)
            indices = offsets[:-1].clone()
            if padding is not None:
                indices[padding] = -1
            updater.add(OutputGradient(lookup, Batch(indices, offsets, None, []), values))
        return None, None
