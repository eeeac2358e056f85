"""The ops of a training step, and of serving. docs/ops.md describes the arguments.

Each function takes keywords and calls its op by position, which is faster. Below it stands its
fake, which gives the compiler the shapes of the results and checks devices as the real op does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._config.optimizer import RuleArguments
from .._torch_internals import argument_names, without_python_wrapper
from .batch import Batch, RowGradients
from .layout import TableLayout
from .library import fake_of, find_op
from .rows import PendingDecay

_LOOKUP = find_op("tbe::lookup")
_LOOKUP_PACKED = find_op("tbe::lookup_packed")
_LOOKUP_AND_GROUP = find_op("_tbe::lookup_and_group")
_UPDATE = find_op("tbe::update")
_SPARSE_GRADIENT = find_op("tbe::sparse_gradient")
_ROW_GRADIENTS = find_op("_tbe::row_gradients")
_PER_SAMPLE_WEIGHTS_GRADIENT = find_op("tbe::per_sample_weights_gradient")

_call_lookup = without_python_wrapper(_LOOKUP)
_call_lookup_packed = without_python_wrapper(_LOOKUP_PACKED)
_call_update = without_python_wrapper(_UPDATE)
_HOST = torch.device("cpu")


def lookup(
    buffers: list[Tensor],
    layout: TableLayout,
    batch: Batch,
    *,
    output_dtype: torch.dtype,
    bounds_check_mode: int,
    bounds_check_warning: Tensor | None = None,
    decay: PendingDecay | None = None,
) -> Tensor:
    call = _LOOKUP if is_dynamo_compiling() else _call_lookup
    output: Tensor = call(
        buffers,
        layout.tables,
        layout.feature_tables,
        *batch,
        output_dtype,
        bounds_check_mode,
        bounds_check_warning,
        *(decay or ()),
    )
    return output


@fake_of(_LOOKUP)
def _(*arguments: Any, **keywords: Any) -> Tensor:
    named = _checked(_LOOKUP, arguments, keywords)
    return named["indices"].new_empty(named["output_shape"], dtype=named["output_dtype"])  # type: ignore[no-any-return]


def lookup_packed(
    buffers: list[Tensor],
    layout: TableLayout,
    batch: Batch,
    *,
    output_dtype: torch.dtype,
    bounds_check_mode: int,
    bounds_check_warning: Tensor | None = None,
    checked_blocks: Tensor | None = None,
) -> Tensor:
    """The lookup of served tables."""
    call = _LOOKUP_PACKED if is_dynamo_compiling() else _call_lookup_packed
    output: Tensor = call(
        buffers,
        layout.tables,
        layout.feature_tables,
        *batch,
        output_dtype,
        bounds_check_mode,
        bounds_check_warning,
        checked_blocks,
    )
    return output


@fake_of(_LOOKUP_PACKED)
def _(*arguments: Any, **keywords: Any) -> Tensor:
    named = _checked(_LOOKUP_PACKED, arguments, keywords)
    return named["indices"].new_empty(named["output_shape"], dtype=named["output_dtype"])  # type: ignore[no-any-return]


def lookup_and_group(
    buffers: list[Tensor],
    layout: TableLayout,
    batch: Batch,
    *,
    output_dtype: torch.dtype,
    bounds_check_mode: int,
    bounds_check_warning: Tensor | None,
    rule: RuleArguments,
    learning_rate: Tensor,
    step: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A lookup that also starts to sort its ids for the update, which only a GPU gains from.

    Returns the output, a copy of the learning rate, and the ``grouping`` for the backward's ops.
    """
    results: tuple[Tensor, Tensor, Tensor] = _LOOKUP_AND_GROUP(
        buffers,
        layout.tables,
        layout.feature_tables,
        *batch,
        output_dtype,
        bounds_check_mode,
        bounds_check_warning,
        rule.optimizer,
        learning_rate,
        step,
        rule.weight_decay_mode,
        rule.weight_decay,
        rule.start_iter,
        rule.lower_bound,
    )
    return results


@fake_of(_LOOKUP_AND_GROUP)
def _(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor, Tensor]:
    named = _checked(_LOOKUP_AND_GROUP, arguments, keywords)
    output = named["indices"].new_empty(named["output_shape"], dtype=named["output_dtype"])
    grouping = torch.empty(1, dtype=torch.uint8, device=_HOST)
    return output, torch.empty_like(named["learning_rate"]), grouping


def update(
    buffers: list[Tensor],
    layout: TableLayout,
    batch: Batch,
    gradient: Tensor,
    *,
    rule: RuleArguments,
    learning_rate: Tensor,
    step: Tensor,
    seed: Tensor | None,
    max_gradient: float | None = None,
    grouping: Tensor | None = None,
    skip_bad_batch: bool = False,
    non_finite_rows: Tensor | None = None,
) -> None:
    # Torch takes a while to convert each argument, so the last nine are passed only if one is set.
    last = *rule[2:], layout.row_ids, grouping, skip_bad_batch, non_finite_rows
    is_any_set = not (grouping is layout.row_ids is non_finite_rows is None) or any(last)
    _call_update(
        buffers,
        layout.tables,
        layout.feature_tables,
        *batch[:5],
        gradient,
        max_gradient,
        rule.optimizer,
        rule.parameters,
        learning_rate,
        step,
        seed,
        *(last if is_any_set else ()),
    )


@fake_of(_UPDATE)
def _(*arguments: Any, **keywords: Any) -> None:
    _checked(_UPDATE, arguments, keywords)


def sparse_gradient(
    weights: Tensor,
    layout: TableLayout,
    batch: Batch,
    gradient: Tensor,
    *,
    max_gradient: float | None,
) -> tuple[Tensor, Tensor]:
    """The indices and values of the gradient of ``weights``, a matrix that holds all the tables."""
    results: tuple[Tensor, Tensor] = _SPARSE_GRADIENT(
        [weights], *layout[:2], *batch[:5], gradient, max_gradient, weights.shape[1]
    )
    return results


@fake_of(_SPARSE_GRADIENT)
def _(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    named = _checked(_SPARSE_GRADIENT, arguments, keywords)
    ids, entries = named["indices"], torch.library.get_ctx().new_dynamic_size()
    return (
        ids.new_empty((1, entries), dtype=torch.int64),
        ids.new_empty((entries, named["width"]), dtype=torch.float32),
    )


def row_gradients(
    buffers: list[Tensor],
    layout: TableLayout,
    batch: Batch,
    gradient: Tensor,
    *,
    max_gradient: float | None,
) -> RowGradients:
    """The sums that ``update`` would give to the rule. On a GPU, it waits to learn their number."""
    arguments = buffers, *layout[:2], *batch[:5], gradient, max_gradient
    rows, values, counts = _ROW_GRADIENTS(*arguments, [])
    return RowGradients(rows, values, counts.tolist())


def row_gradients_of_size(
    buffers: list[Tensor], layout: TableLayout, batch: Batch, gradient: Tensor, size: list[int]
) -> tuple[Tensor, Tensor]:
    """The same rows and values, unclipped. ``size`` has their two lengths, so nothing waits."""
    rows, values, _ = _ROW_GRADIENTS(buffers, *layout[:2], *batch[:5], gradient, None, size)
    return rows, values


@fake_of(_ROW_GRADIENTS)
def _(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor, Tensor]:
    named = _checked(_ROW_GRADIENTS, arguments, keywords)
    ids, context = named["indices"], torch.library.get_ctx()
    return (
        ids.new_empty(context.new_dynamic_size(), dtype=torch.int64),
        ids.new_empty(context.new_dynamic_size(), dtype=torch.float32),
        ids.new_empty(len(named["tables"]), dtype=torch.int64),
    )


def per_sample_weights_gradient(
    buffers: list[Tensor],
    layout: TableLayout,
    batch: Batch,
    gradient: Tensor,
    *,
    max_gradient: float | None,
    feature_requires_grad: Tensor | None,
    decay: PendingDecay | None,
    grouping: Tensor | None,
) -> Tensor:
    result: Tensor = _PER_SAMPLE_WEIGHTS_GRADIENT(
        buffers,
        layout.tables,
        layout.feature_tables,
        batch.indices,
        batch.offsets,
        batch.batch_sizes,
        batch.pooling_mode,
        gradient,
        max_gradient,
        feature_requires_grad,
        *(decay or ()),
        grouping=grouping,
    )
    return result


@fake_of(_PER_SAMPLE_WEIGHTS_GRADIENT)
def _(*arguments: Any, **keywords: Any) -> Tensor:
    indices: Tensor = _checked(_PER_SAMPLE_WEIGHTS_GRADIENT, arguments, keywords)["indices"]
    return indices.new_empty(indices.shape, dtype=torch.float32)


def _checked(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """A fake's arguments by name, after checking their devices."""
    named = dict(zip(argument_names(op), arguments, strict=False)) | keywords
    indices = named["indices"]
    if not all(isinstance(each, Tensor) for each in [indices, *named["buffers"]]):
        raise ValueError("indices and each of buffers must be a tensor")
    devices = [buffer.device for buffer in named["buffers"] if not buffer.is_cpu]
    device = next(iter(devices), indices.device if indices.is_cuda else _HOST)
    for name, value in named.items():
        wanted = _HOST if name in ("tables", "feature_tables", "row_ids", "grouping") else device
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(tensor, Tensor) or tensor.device == wanted:
                continue
            if not (name == "buffers" and tensor.is_cpu and device.type == "cuda"):  # pinned
                raise ValueError(f"{name} must be on {wanted}, not {tensor.device}")
    return named
