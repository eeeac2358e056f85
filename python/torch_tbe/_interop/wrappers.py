"""Torch's wrappers that would go wrong in silence, since they take tables for ordinary buffers.

Torch calls a hook whenever a module becomes the child of another. That is how a module learns that
it now lies in a ``DistributedDataParallel`` or an ``AveragedModel``.
"""

import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from .._storage.watched import Watched, current
from .._torch_internals import never_compile, tensor_names


class KnowsItsWrappers(nn.Module):
    """Its methods are for the hook below, and are no public names."""

    def on_replicated(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        """Called while the wrapper is being made. ``prefix`` is this module's path in it."""

    def on_averaged(self, wrapper: AveragedModel) -> None:
        """Called on the wrapper's copy of the module, while the wrapper is being made."""

    def on_managed_by_fsdp(self) -> None:
        """Called if FSDP takes the module over on several ranks."""

    def on_replicated_within(self, model: nn.Module) -> None:
        """Like ``on_replicated``, with the module that DDP wraps."""

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP sets this on every module that it takes over.
        if name == "_is_fsdp_managed_module" and value and dist.get_world_size() > 1:
            self.on_managed_by_fsdp()
        super().__setattr__(name, value)


# The compiler makes modules while it runs, and would fail if it compiled this for a half-made one.
@never_compile
def _tell_children(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel | AveragedModel) or child is None:
        return
    for path, module in child.named_modules():
        if not isinstance(module, KnowsItsWrappers):
            continue
        if isinstance(parent, AveragedModel):
            module.on_averaged(parent)
            continue
        module.on_replicated_within(child)
        prefix = f"{path}." if path else ""
        # A user who has told DDP to ignore the tables keeps different ones on each rank.
        own = {prefix + name for name in tensor_names(module)}
        if own.isdisjoint(parent.parameters_to_ignore):
            module.on_replicated(parent, prefix)


nn.modules.module.register_module_module_registration_hook(_tell_children)


class WrapperReference:
    """A weak reference. In a deep copy of the wrapper, it refers to that copy."""

    def __init__(self, wrapper: Any = None) -> None:
        self._wrapper = None if wrapper is None else weakref.ref(wrapper)

    def __call__(self) -> Any:
        return None if self._wrapper is None else self._wrapper()

    def __deepcopy__(self, memo: dict[int, Any]) -> "WrapperReference":
        return WrapperReference(None if self() is None else memo.get(id(self())))

    def __reduce__(self) -> tuple[Any, ...]:
        """Or a pickle of the module alone would hold the wrapper, and need its ranks to load."""
        return WrapperReference, ()


class AveragedWeights(Watched):
    """A buffer of an ``AveragedModel``, which averages parameters but copies buffers.

    So a copy into this one takes the average, with the wrapper's own function.
    """

    wrapper: WrapperReference

    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        own, wrapper = current(self), self.wrapper()
        if wrapper is None or wrapper.use_buffers or wrapper.n_averaged == 0:
            own.copy_(other, non_blocking)
        elif wrapper.multi_avg_fn is not None:
            wrapper.multi_avg_fn([own], [other], wrapper.n_averaged.to(own.device))
        else:
            average = wrapper.avg_fn or get_swa_avg_fn()
            own.copy_(average(own, other, wrapper.n_averaged.to(own.device)))
        return self
