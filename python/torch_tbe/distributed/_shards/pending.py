"""The gradient that unfused shards hold until their optimizer's step.

Each shard has its own as a sparse ``grad``. The values of all lie in one flat tensor, which is the
``grad`` of a parameter of the model. So ``zero_grad``, clipping and a ``GradScaler`` reach them.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops import RowGradients
from ..._tables import parameters
from ..._torch_internals import (
    as_plain_tensors,
    foreach_norm,
    make_subclass,
    sparse_matrix,
    uncompiled,
    unscale_and_check,
)
from .._ranks import Ranks


class _Values(Tensor):
    """This rank's values. Their norm, and a scaler's test of them, are those of all ranks'."""

    ranks: Ranks
    counted: int  # how many of the first belong in the norm: a replica counts on one rank only
    was_zeroed = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func is torch.linalg.vector_norm:
                return _norm(*args, **kwargs or {})
            if func is foreach_norm:
                return [_norm(each, *args[1:], **kwargs or {}) for each in args[0]]
            result = func(*args, **kwargs or {})
            if func is Tensor.zero_:
                args[0].was_zeroed = True
            if func is unscale_and_check:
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
        self = make_subclass(cls, data)
        parameters.give_role(self, parameters.SHARDED_GRADIENT)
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
        self._shards: Sequence[Tensor] = []  # those whose ``grad`` this has set
        self._flat: Tensor | None = None

    @uncompiled
    def exists(self) -> bool:
        """The same on all ranks. It first follows what has been done to the parameter's grad."""
        given = self.values.grad
        if given is None or (isinstance(given, _Values) and given.was_zeroed):
            if self._shards or given is not None:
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

    def sums(self, shards: Sequence[Tensor]) -> RowGradients:
        parts = []
        for weights in shards:
            if weights.grad is None:
                rows = weights.new_empty(0, dtype=torch.int64)
                parts.append(RowGradients(rows, rows.float(), [0]))
            else:
                gradient = weights.grad.coalesce()
                rows = gradient.indices()[0]
                parts.append(RowGradients(rows, gradient.values().flatten(), [len(rows)]))
        return RowGradients.join(parts)

    def add(self, shards: Sequence[Tensor], new: RowGradients, replicas: Collection[int]) -> None:
        self.exists()
        for weights, gradient in _as_sparse(shards, new):
            weights.grad_dtype = torch.float32
            weights.grad = gradient if weights.grad is None else weights.grad + gradient

        # All values move into one tensor. Those of replicas come last, and count on rank 0 alone.
        order = sorted(range(len(shards)), key=lambda table: table in replicas)
        self._shards = [shards[table] for table in order]
        sums = self.sums(self._shards)
        for weights, gradient in _as_sparse(self._shards, sums):
            weights.grad = gradient
        sizes = [
            count * each.shape[1] for count, each in zip(sums.counts, self._shards, strict=True)
        ]
        self._counted = sum(sizes[: len(sizes) - (len(replicas) if self._ranks.rank else 0)])
        self._publish(sums.values)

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


def _as_sparse(shards: Sequence[Tensor], sums: RowGradients) -> Iterator[tuple[Tensor, Tensor]]:
    """Each shard that has some of the sums, with those as a sparse tensor over the same memory."""
    parts = sums.split([weights.shape[1] for weights in shards])
    for weights, (rows, values) in zip(shards, parts, strict=True):
        if len(rows) > 0:
            yield weights, sparse_matrix(rows[None], values, weights.shape)
