"""The parameter whose ``grad`` is a pending gradient.

Through it, ``zero_grad``, clipping and a ``GradScaler`` reach the tables. It has no elements, and
the gradient is summed only when something reads it.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_internals import make_subclass
from . import parameters
from .pending import PendingGradient


class PendingParameter(nn.Parameter):
    pending: PendingGradient

    def __new__(cls, pending: PendingGradient, role: str, like: Tensor) -> "PendingParameter":
        self = make_subclass(
            cls, like.new_empty(0, dtype=torch.float32), role == parameters.PENDING
        )
        self.pending = pending
        parameters.give_role(self, role)
        return self

    @property
    def grad(self) -> Tensor | None:
        return self.pending.values()

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        if values is None:
            self.pending.discard()
        elif (own := self.pending.values()) is not None and values is not own:
            own.copy_(values)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PendingParameter, (self.pending, parameters.role_of(self), self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> "PendingParameter":
        pending, role = copy.deepcopy(self.pending, memo), str(parameters.role_of(self))
        return PendingParameter(pending, role, self.detach())


class PendingParameters(nn.Module):
    """Lists them among a model's parameters. They are in no state dict, and are never cast."""

    def __init__(self, members: list[PendingParameter]) -> None:
        super().__init__()
        for position, parameter in enumerate(members):
            self.register_parameter(str(position), parameter)

    def named_parameters(self, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        """Hides them from DDP and FSDP, which ask each module. A parent still lists them."""
        return iter(())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PendingParameters":
        """They follow the tables' device, since some optimizers check that of every parameter."""
        for _, parameter in super().named_parameters():
            device = fn(parameter.detach()).device
            if "meta" not in (device.type, parameter.device.type):
                parameter.data = parameter.data.to(device)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        pass

    def _load_from_state_dict(self, *arguments: Any) -> None:
        pass
