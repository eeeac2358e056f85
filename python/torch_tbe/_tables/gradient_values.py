"""The values of a pending gradient, as torch's clipping and its ``GradScaler`` see them."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._ops import RowGradients
from .._torch_internals import as_plain_tensors, foreach_norm, unscale_and_check


class OtherShards(Protocol):
    """The ranks that hold the other parts of the same tables."""

    def gather(self, number: Tensor) -> Tensor:
        """That of each rank."""

    def counted_elsewhere(self) -> Collection[int]:
        """The tables of which an earlier rank has a copy."""


class GradientValues(Tensor):
    """One rank's values. Their norm, and a scaler's test of them, are those of all ranks'."""

    shards: OtherShards | None
    counted: list[Tensor]  # the parts that belong in the norm
    unscaled_by: Tensor | None = None
    was_zeroed = False

    @classmethod
    def of(
        cls, sums: RowGradients, dims: Sequence[int], shards: OtherShards | None
    ) -> "GradientValues":
        self = sums.values.as_subclass(cls)
        self.shards, self.counted = shards, [sums.values]
        if shards is not None and (copies := shards.counted_elsewhere()):
            parts = enumerate(sums.split(dims))
            self.counted = [values for table, (_, values) in parts if table not in copies]
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func is torch.linalg.vector_norm:
                return _norm(*args, **kwargs or {})
            if func is foreach_norm:
                return [_norm(each, *args[1:], **kwargs or {}) for each in args[0]]
            if func is unscale_and_check:
                return _unscale(*args)
            if func is Tensor.mul_ and hasattr(args[1], "full_tensor"):
                return func(args[0], args[1].full_tensor())  # FSDP's norm is a DTensor
            if func is Tensor.zero_:
                args[0].was_zeroed = True
            return func(*args, **kwargs or {})


def _norm(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def norm(tensor: Tensor) -> Tensor:
        return torch.as_tensor(torch.linalg.vector_norm(tensor, *args, **kwargs))

    if not isinstance(values, GradientValues):
        return norm(values)
    # Torch has no infinity norm of nothing.
    parts = [each for each in values.counted if each.numel()] or [values.new_zeros(1)]
    own = norm(parts[0] if len(parts) == 1 else torch.stack(list(map(norm, parts))))
    return own if values.shards is None else norm(values.shards.gather(own))


def _unscale(gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    if others := [each for each in gradients if not isinstance(each, GradientValues)]:
        unscale_and_check(others, found, factor)
    shards = None
    for values in (each for each in gradients if isinstance(each, GradientValues)):
        # Both the tables' optimizer and the model's may list it, and it is unscaled only once.
        so_far = torch.ones_like(factor) if values.unscaled_by is None else values.unscaled_by
        now = factor.where(so_far == 1, 1)
        unscale_and_check([values], found, now)
        values.unscaled_by, shards = so_far * now, values.shards or shards
    if shards is not None:
        found.copy_(shards.gather(found).max())
