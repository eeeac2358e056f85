"""The gradient that unfused shards hold until their optimizer's step.

Each shard has its own as a sparse ``grad``. The values of all lie in one flat tensor, which is the
``grad`` of a parameter of the model. So ``zero_grad``, clipping and a ``GradScaler`` reach them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _parameters
from .._sparse import coalesced_matrix
from .._uncompiled import uncompiled
from ._gradients import RowSums
from ._ranks import Ranks


class _Values(Tensor):
    """This rank's values. Their norm, and a scaler's test of them, are those of all ranks'."""

    ranks: Ranks
    counted: int  # how many of the first belong in the norm: a replica counts on one rank only
    was_zeroed = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.linalg.vector_norm:
                return _norm(*args, **kwargs or {})
            if func is torch._foreach_norm:
                return [_norm(each, *args[1:], **kwargs or {}) for each in args[0]]
            result = func(*args, **kwargs or {})
            if func is Tensor.zero_:
                args[0].was_zeroed = True
            if func is torch._amp_foreach_non_finite_check_and_unscale_:
                gradients, found, _ = args
                ranks = next(each.ranks for each in gradients if isinstance(each, cls))
                found.copy_(ranks.gather(found.view(1), [1] * ranks.size).max())
            return result


def _norm(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(values, _Values):
        return torch.as_tensor(torch.linalg.vector_norm(values, *args, **kwargs))
    own = values[: values.counted] if values.counted else values.new_zeros(1)
    norm, ranks = torch.linalg.vector_norm(own, *args, **kwargs).view(1), values.ranks
    return torch.as_tensor(
        torch.linalg.vector_norm(ranks.gather(norm, [1] * ranks.size), *args, **kwargs)
    )


class _NeverTrained(nn.Parameter):
    """It has a gradient, but no values of its own to train."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "_NeverTrained":
        self = Tensor._make_subclass(cls, data)
        _parameters.give_role(self, _parameters.SHARDED_GRADIENT)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> "_NeverTrained":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _NeverTrained, (self.detach(),)


class PendingGradient(nn.Module):
    """Of one group of tables. It is no part of a state dict, and no cast changes it."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.values = _NeverTrained(ranks.empty([0]))
        self._ranks = ranks
        self._shards: Sequence[Tensor] = []  # that have a gradient from here
        self._flat: Tensor | None = None

    @uncompiled
    def exists(self) -> bool:
        """The same on all ranks. It first follows what has been done to the parameter's grad."""
        given = self.values.grad
        if given is None or getattr(given, "was_zeroed", False):
            self.drop()
        elif self._flat is not None and given.data_ptr() != self._flat.data_ptr():
            self._publish(self._flat.copy_(given))
        return self._flat is not None

    @uncompiled
    def drop(self) -> None:
        for weights in self._shards:
            weights.grad = None
        self._shards, self._flat = [], None
        self._set_gradient(None)

    def sums(self, shards: Sequence[Tensor]) -> list[RowSums]:
        result = []
        for weights in shards:
            if weights.grad is None:
                nothing = weights.new_empty((0, weights.shape[1]), dtype=torch.float32)
                result.append(RowSums(nothing[:, 0].long(), nothing))
            else:
                gradient = weights.grad.coalesce()
                result.append(RowSums(gradient.indices()[0], gradient.values()))
        return result

    def add(
        self, shards: Sequence[Tensor], new: Mapping[int, RowSums], replicas: Collection[int]
    ) -> None:
        self.exists()
        for table, (rows, values) in new.items():
            if len(rows) > 0:
                weights = shards[table]
                weights.grad_dtype = torch.float32
                gradient = coalesced_matrix(rows[None], values, weights.shape)
                weights.grad = gradient if weights.grad is None else weights.grad + gradient

        order = sorted(range(len(shards)), key=lambda table: table in replicas)
        self._shards = [shards[table] for table in order]
        sums = self.sums(self._shards)
        sizes = [each.values.numel() for each in sums]
        flat = torch.cat([each.values.flatten() for each in sums])
        for weights, (rows, values), part in zip(
            self._shards, sums, flat.split(sizes), strict=True
        ):
            if len(rows) > 0:
                weights.grad = coalesced_matrix(rows[None], part.view_as(values), weights.shape)
        self._counted = sum(sizes[: len(sizes) - (len(replicas) if self._ranks.rank else 0)])
        self._publish(flat)

    def _publish(self, flat: Tensor) -> None:
        self._flat, values = flat, flat.as_subclass(_Values)
        values.ranks, values.counted = self._ranks, self._counted
        self._set_gradient(values)

    def _set_gradient(self, flat: Tensor | None) -> None:
        """Torch wants a parameter of the gradient's shape. With a stride of 0, that is free."""
        self.values.grad = None
        self.values.data = self._ranks.empty([1]).zero_().expand(0 if flat is None else len(flat))
        self.values.grad = flat

    def named_parameters(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        """Hides it from DDP and FSDP, which ask each module. A parent still lists it."""
        return iter(())

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a parameter has no gradient, so the copy of the shards will drop theirs."""
        return dict(super().__getstate__()) | {"_flat": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PendingGradient":
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        pass

    def _load_from_state_dict(self, *arguments: Any) -> None:
        pass
