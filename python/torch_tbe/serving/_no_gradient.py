"""Makes a backward raise if it asks served tables for the gradient of per-sample weights."""

from typing import Any

import torch
from torch import Tensor

from .._ops.library import fake_of, find_op


def refusing_gradient(output: Tensor, weights: Tensor) -> Tensor:
    zero: Tensor = _Zero.apply(weights)
    return output + zero


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        return weights.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _REFUSE_GRADIENT(gradient, *ctx.saved_tensors)


def _refuse_gradient(gradient: Tensor, weights: Tensor) -> Tensor:
    raise RuntimeError("served tables give per-sample weights no gradient; detach() them")


# It is an op because the compiler traces a backward even if none will run.
_library = torch.library.Library("_tbe", "FRAGMENT")
_library.define("refuse_gradient(Tensor gradient, Tensor weights) -> Tensor")
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
_REFUSE_GRADIENT = find_op("_tbe::refuse_gradient")


@fake_of(_REFUSE_GRADIENT)
def _(gradient: Tensor, weights: Tensor) -> Tensor:
    return torch.empty_like(weights)
