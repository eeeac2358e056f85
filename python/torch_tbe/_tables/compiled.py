"""A fused lookup inside a compiled graph.

The graph's backward makes no update itself. It calls an op that hands the gradient to the module's
Updater, as an eager backward does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._config.optimizer import RuleArguments
from .._ops import Batch, TableLayout
from .._ops.library import find_op
from .._torch_internals import copy_when_written, never_compile
from . import backward_pass
from .gradient import OutputGradient
from .lookup import Lookup
from .updater import Updater

_library = torch.library.Library("_tbe", "FRAGMENT")

# A clone that the compiler can neither drop nor put off until backward: it claims to write
# ``witness``, which the lookup takes next.
_library.define("snapshot(Tensor value, Tensor(a!) witness) -> Tensor")
_library.impl("snapshot", lambda value, witness: value.clone(), "CompositeExplicitAutograd")
_SNAPSHOT = find_op("_tbe::snapshot")

# It claims to write ``updater`` so that the compiler keeps it.
_library.define(
    "add_gradient(Tensor(a!) updater, Tensor anchor, Tensor[] buffers, Tensor tables, "
    "Tensor feature_tables, Tensor indices, Tensor offsets, Tensor? sample_weights, "
    "SymInt[] batch_sizes, int pooling_mode, Tensor values, int bounds_check_mode, str optimizer, "
    "Tensor rule, Tensor learning_rate, Tensor step, Tensor? seed, float? max_gradient, "
    "str refusal, Tensor? non_finite_rows) -> ()",
    tags=[torch.Tag.cudagraph_unsafe],
)


@never_compile
def _add_gradient(
    key: Tensor,
    anchor: Tensor,
    buffers: Sequence[Tensor],
    tables: Tensor,
    feature_tables: Tensor,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: Sequence[int],
    pooling_mode: int,
    values: Tensor,
    bounds_check_mode: int,
    optimizer: str,
    rule: Tensor,
    learning_rate: Tensor,
    step: Tensor,
    seed: Tensor | None,
    max_gradient: float | None,
    refusal: str,
    non_finite_rows: Tensor | None,
) -> None:
    updater = Updater.with_key(key)
    if updater is None or not anchor.requires_grad:
        return
    if not backward_pass.trains(anchor, torch.autograd.graph.get_gradient_edge(anchor).node):
        return

    # The graph may reuse the memory of whatever it has computed, so those tensors are copied.
    lookup = Lookup(
        buffers=list(buffers),
        layout=TableLayout(tables, feature_tables),
        lease=None,
        output_dtype=values.dtype,
        bounds_check_mode=bounds_check_mode,
        bounds_check_warning=None,
        rule=RuleArguments.unpack(optimizer, rule),
        learning_rate=learning_rate.clone(),
        step=step,
        seed=seed,
        max_gradient=max_gradient,
        refusal=refusal,
        non_finite_rows=non_finite_rows,
    )
    weights = None if sample_weights is None else sample_weights.clone()
    batch = Batch(indices.clone(), offsets.clone(), weights, list(batch_sizes), pooling_mode)
    updater.add(OutputGradient(lookup, batch, copy_when_written(values)))


_library.impl("add_gradient", _add_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("_tbe::add_gradient", lambda *arguments: None, lib=_library)
_ADD_GRADIENT = find_op("_tbe::add_gradient")


def with_constants(lookup: Lookup) -> Lookup:
    """The compiler would make floats symbolic, although the ops take no such."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    def constant(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(constant(each) for each in value)
        return guard_scalar(value) if isinstance(value, int | float) else value

    rule = RuleArguments(*constant(lookup.rule))
    return lookup._replace(rule=rule, max_gradient=constant(lookup.max_gradient))


class CompiledLookup(torch.autograd.Function):
    """Like FusedLookup. ``rule`` is a tensor, so that a new hyper-parameter needs no new graph."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        sizes: tuple[Any, ...],  # the other fields of the Batch
        feature_requires_grad: Tensor | None,
        updater_key: Tensor,
        anchor: Tensor | None,
        rule: Tensor,
    ) -> Tensor:
        ctx.learning_rate = _SNAPSHOT(lookup.learning_rate, lookup.bounds_check_warning)
        ctx.lookup, ctx.sizes = lookup, sizes
        ctx.updater_key, ctx.anchor, ctx.rule = updater_key, anchor, rule
        ctx.save_for_backward(indices, offsets, sample_weights, feature_requires_grad)
        return lookup.pool(Batch(indices, offsets, sample_weights, *sizes))

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        backward_pass.refuse_create_graph(ctx.needs_input_grad[3])
        indices, offsets, sample_weights, feature_requires_grad = ctx.saved_tensors
        batch = Batch(indices, offsets, sample_weights, *ctx.sizes)
        lookup, result = ctx.lookup._replace(learning_rate=ctx.learning_rate), None
        if ctx.needs_input_grad[3]:
            result = OutputGradient(lookup, batch, values).of_sample_weights(feature_requires_grad)
        if ctx.needs_input_grad[7]:
            _ADD_GRADIENT(
                ctx.updater_key,
                ctx.anchor,
                lookup.buffers,
                lookup.layout.tables,
                lookup.layout.feature_tables,
                indices,
                offsets,
                sample_weights,
                batch.batch_sizes,
                batch.pooling_mode,
                values,
                lookup.bounds_check_mode,
                lookup.rule.optimizer,
                ctx.rule,
                lookup.learning_rate,
                lookup.step,
                lookup.seed,
                lookup.max_gradient,
                lookup.refusal,
                lookup.non_finite_rows,
            )
        return None, None, None, result, None, None, None, None, None
