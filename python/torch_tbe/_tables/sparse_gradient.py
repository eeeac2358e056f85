"""The sparse gradient that ``OptimType.NONE`` leaves on a weight buffer, fit for torch's tools."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_internals import (
    as_plain_tensors,
    foreach_in_place,
    foreach_norm,
    hooks_after_accumulation,
    make_subclass,
    mark_coalesced,
    never_compile,
    sparse_parts,
    tree_map_only,
)
from . import parameters

# What clip_grad_norm_ and clip_grad_value_ call.
_CLIPPING = {torch.linalg.vector_norm, foreach_norm, Tensor.mul_, Tensor.clamp_, *foreach_in_place}


class SparseGradient(Tensor):
    """A coalesced sparse tensor that torch can clip: it does that to the values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func not in _CLIPPING or "dim" in (kwargs or {}):
                return func(*args, **kwargs or {})
            if func is Tensor.mul_ and torch.as_tensor(args[1]).dim() > 0:
                return func(*args)
            result = func(*tree_map_only(cls, _values, args), **kwargs or {})
            return args[0] if func in (Tensor.mul_, Tensor.clamp_) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def _values(gradient: Tensor) -> Tensor:
    """Without entries, one zero: torch has no infinity norm of nothing."""
    _, values = sparse_parts(gradient)
    return values if values.numel() > 0 else values.new_zeros(1)


def expect_sparse_gradient(weights: Tensor) -> None:
    parameters.give_role(weights, parameters.WEIGHTS)
    weights.grad_dtype = torch.float32  # Torch can neither add nor unscale sparse FP16 gradients.
    if keep_coalesced not in hooks_after_accumulation(weights):
        after_accumulation(weights, keep_coalesced)


def after_accumulation(weights: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Registers the hook even while the parameter is frozen. Returns the handle that removes it."""
    requires_grad = weights.requires_grad
    handle = weights.requires_grad_().register_post_accumulate_grad_hook(hook)
    weights.requires_grad_(requires_grad)
    return handle


def mark_ascending(entries: Tensor) -> None:
    """Spares the gradient with these indices a check of them, unless it is added to another."""
    vars(entries.untyped_storage())["ascends"] = True


@never_compile
def keep_coalesced(weights: Tensor) -> None:
    """Accumulation forgets that a gradient is coalesced, or undoes it."""
    gradient = weights.grad
    if gradient is None or not gradient.is_sparse:
        return
    if not gradient.is_coalesced():
        entries, _ = sparse_parts(gradient)
        is_marked = "ascends" in vars(entries.untyped_storage())
        ascends = is_marked or bool((entries[1:] > entries[:-1]).all())
        gradient = mark_coalesced(gradient) if ascends else gradient.coalesce()
    if type(gradient) is Tensor:
        gradient = make_subclass(SparseGradient, gradient)
    weights.grad = gradient


# A step applies a gradient once. It stays to be looked at, until a backward starts a new one.


def mark_applied(gradient: Tensor) -> None:
    vars(gradient)["was_applied"] = True


def unapplied_gradient(weights: Tensor) -> Tensor | None:
    gradient = weights.grad
    return None if gradient is None or "was_applied" in vars(gradient) else gradient


def drop_applied_gradient(weights: Tensor) -> None:
    if weights.is_leaf and unapplied_gradient(weights) is None:
        weights.grad = None
