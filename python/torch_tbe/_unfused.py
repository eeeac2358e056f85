"""Makes the gradient of ``OptimType.NONE`` fit torch's clipping and DDP."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import _parameters
from ._backward_pass import leave_for_the_end
from ._uncompiled import never_compile
from ._wrappers import Replicas

# What clip_grad_norm_ and clip_grad_value_ call.
_CLIPPING = {
    torch.linalg.vector_norm,
    torch._foreach_norm,
    Tensor.mul_,
    torch._foreach_mul_,
    Tensor.clamp_,
    torch._foreach_clamp_min_,
    torch._foreach_clamp_max_,
}


class SparseGradient(Tensor):
    """A coalesced sparse tensor that torch can clip: it does that to the values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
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
    values = gradient._values()
    return values if values.numel() > 0 else values.new_zeros(1)


def expect_sparse_gradient(weights: Tensor) -> None:
    _parameters.give_role(weights, _parameters.WEIGHTS)
    weights.grad_dtype = torch.float32  # Torch can neither add nor unscale sparse FP16 gradients.
    if _keep_coalesced not in (weights._post_accumulate_grad_hooks or {}).values():
        _after_accumulation(weights, _keep_coalesced)


def _after_accumulation(weights: Tensor, hook: Any) -> Any:
    requires_grad = weights.requires_grad
    handle = weights.requires_grad_().register_post_accumulate_grad_hook(hook)
    weights.requires_grad_(requires_grad)
    return handle


def mark_ascending(entries: Tensor) -> None:
    """Spares the gradient with these indices a check of them, unless it is added to another."""
    vars(entries.untyped_storage())["ascends"] = True


@never_compile
def _keep_coalesced(weights: Tensor) -> None:
    """Accumulation forgets that a gradient is coalesced, or undoes it."""
    gradient = weights.grad
    if gradient is None or not gradient.is_sparse:
        return
    if not gradient.is_coalesced():
        entries = gradient._indices()[0]
        is_marked = hasattr(entries.untyped_storage(), "ascends")
        ascends = is_marked or bool((entries[1:] > entries[:-1]).all())
        gradient = gradient._coalesced_(True) if ascends else gradient.coalesce()
    if type(gradient) is Tensor:
        gradient = Tensor._make_subclass(SparseGradient, gradient)
    weights.grad = gradient


def reduce_gradient(weights: Tensor, replicas: Replicas) -> Any:
    """Does for ``weights`` what DDP does for a parameter. Returns the handle that ends it."""

    # Neither refers to `weights`: the collector cannot free a tensor that its own hook refers to.
    def reduce(items: list[Tensor]) -> None:
        if (parameter := items[0]).grad is not None:
            parameter.grad = replicas.mean(parameter.grad)
            _keep_coalesced(parameter)

    def hook(parameter: Tensor) -> None:
        if replicas.want_gradients():
            leave_for_the_end(id(parameter), reduce, parameter)

    return _after_accumulation(weights, hook)
