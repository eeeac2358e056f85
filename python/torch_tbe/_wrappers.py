"""Torch's wrappers that would go wrong in silence, since they take tables for ordinary buffers.

Torch calls a hook whenever a module becomes the child of another. That is how a module learns that
it now lies in a ``DistributedDataParallel`` or an ``AveragedModel``.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from ._sparse import coalesced_matrix
from ._uncompiled import never_compile
from ._views import Watched


class KnowsItsWrappers(nn.Module):
    def _replicated_by(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        """Called while the wrapper is being made. ``prefix`` is this module's path in it."""

    def _averaged_by(self, wrapper: AveragedModel) -> None:
        """Called on the wrapper's copy of the module, while the wrapper is being made."""


# The compiler makes modules while it runs, and would fail if it compiled this for a half-made one.
@never_compile
def _tell_children(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel | AveragedModel) or child is None:
        return
    for path, module in child.named_modules():
        if not isinstance(module, KnowsItsWrappers):
            continue
        if isinstance(parent, AveragedModel):
            module._averaged_by(parent)
            continue
        prefix = f"{path}." if path else ""
        # A user who has told DDP to ignore the tables keeps different ones on each rank.
        own = {prefix + each for each in [*module._parameters, *module._buffers]}
        if own.isdisjoint(parent.parameters_to_ignore):
            module._replicated_by(parent, prefix)


nn.modules.module.register_module_module_registration_hook(_tell_children)


def refuse_replicas(wrapper: str) -> None:
    raise RuntimeError(
        f"{wrapper} keeps a copy of these tables on each rank, and cannot reduce an update that is "
        "made in backward; use torch_tbe.distributed.ShardedEmbeddingBags, or "
        "optimizer=OptimType.NONE under DistributedDataParallel"
    )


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


class Replicas:
    """The ranks of a DDP, for as long as that exists."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = WrapperReference(wrapper)

    @property
    def _group(self) -> Any:
        return self._wrapper().process_group

    def refuse(self) -> None:
        if self._wrapper() is not None and self._group.size() > 1:
            refuse_replicas("DistributedDataParallel")

    def copy_from_first_rank(self, weights: Tensor) -> None:
        dist.broadcast(weights.detach(), group=self._group, group_src=0)

    def want_gradients(self) -> bool:
        """False within ``no_sync()``."""
        wrapper = self._wrapper()
        return wrapper is not None and wrapper.require_backward_grad_sync

    def mean(self, gradient: Tensor) -> Tensor:
        """Of a coalesced sparse gradient. NCCL has no collective for one, so its parts are sent."""
        entries, values = gradient._indices()[0], gradient._values()
        counts = [int(each) for each in self._gather(entries.new_tensor([len(entries)]), 1)]

        def joined(own: Tensor) -> Tensor:
            parts = zip(self._gather(own, max(counts)), counts, strict=True)
            return torch.cat([part[:count] for part, count in parts])

        all_values = joined(values).div_(len(counts))
        stacked = coalesced_matrix(joined(entries)[None], all_values, gradient.shape)
        return stacked._coalesced_(False).coalesce()

    def _gather(self, own: Tensor, length: int) -> list[Tensor]:
        padded = own.new_zeros((length, *own.shape[1:]))
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in range(self._group.size())]
        dist.all_gather(parts, padded, self._group)
        return parts


class AveragedWeights(Watched):
    """A buffer of an ``AveragedModel``, which averages parameters but copies buffers.

    So a copy into this one takes the average, with the wrapper's own function.
    """

    wrapper: WrapperReference

    def copy_(self, other: Any, non_blocking: bool = False) -> Tensor:
        own, wrapper = self._current(), self.wrapper()
        if wrapper is None or wrapper.use_buffers or wrapper.n_averaged == 0:
            own.copy_(other, non_blocking)
        elif wrapper.multi_avg_fn is not None:
            wrapper.multi_avg_fn([own], [other], wrapper.n_averaged.to(own.device))
        else:
            average = wrapper.avg_fn or get_swa_avg_fn()
            own.copy_(average(own, other, wrapper.n_averaged.to(own.device)))
        return self
