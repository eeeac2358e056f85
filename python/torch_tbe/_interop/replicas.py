"""Tables of which DDP or FSDP keeps a copy on each rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._ops import RowGradients
from .._tables.backward_pass import leave_for_the_end
from .._tables.sparse_gradient import after_accumulation, keep_coalesced
from .._torch_internals import sparse_matrix, sparse_parts
from .wrappers import WrapperReference


def refuse_replicas(wrapper: str) -> None:
    raise RuntimeError(
        f"{wrapper} keeps a copy of these tables on each rank, and cannot reduce their update; use "
        "torch_tbe.distributed.ShardedEmbeddingBags or, for tables in memory under "
        'DistributedDataParallel, update_on="step" or OptimType.NONE'
    )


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

    def wants_mean(self) -> bool:
        """Not within ``no_sync()``, unless the forward call was outside it."""
        wrapper = self._wrapper()
        return wrapper is not None and (
            wrapper.require_backward_grad_sync or self.has_synchronised()
        )

    def has_synchronised(self) -> bool:
        wrapper = self._wrapper()
        return wrapper is not None and wrapper.require_forward_param_sync

    def shares_of_mean(self, own: RowGradients) -> RowGradients | None:
        if self._wrapper() is None or self._group.size() == 1:
            return None
        sizes = own.rows.new_tensor([*own.counts, len(own.values)])
        of_ranks = [each.tolist() for each in self._gather(sizes, len(sizes))]
        rows = self._join(own.rows, [sum(each[:-1]) for each in of_ranks])
        values = self._join(own.values, [each[-1] for each in of_ranks]).div_(len(of_ranks))
        return RowGradients(rows, values, [count for each in of_ranks for count in each[:-1]])

    def reduce_gradient(self, weights: Tensor) -> Any:
        """Does for ``weights`` what DDP does for a parameter. Returns the handle that ends it.

        The hook does not refer to ``weights``, or the collector could never free that tensor.
        """
        return after_accumulation(weights, self._reduce_at_the_end)

    def _reduce_at_the_end(self, weights: Tensor) -> None:
        if self.wants_mean():
            leave_for_the_end(id(weights), self._reduce, weights)

    def _reduce(self, items: list[Tensor]) -> None:
        if (weights := items[0]).grad is not None:
            weights.grad = self._mean(weights.grad)
            keep_coalesced(weights)

    def _mean(self, gradient: Tensor) -> Tensor:
        """Of a coalesced sparse gradient. NCCL has no collective for one, so its parts are sent."""
        entries, values = sparse_parts(gradient)
        counts = [int(each) for each in self._gather(entries.new_tensor([len(entries)]), 1)]
        all_values = self._join(values, counts).div_(len(counts))
        all_entries = self._join(entries, counts)
        return sparse_matrix(all_entries[None], all_values, gradient.shape, False).coalesce()

    def _join(self, own: Tensor, lengths: list[int]) -> Tensor:
        parts = zip(self._gather(own, max(lengths)), lengths, strict=True)
        return torch.cat([part[:length] for part, length in parts])

    def _gather(self, own: Tensor, length: int) -> list[Tensor]:
        padded = own.new_zeros((length, *own.shape[1:]))
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in range(self._group.size())]
        dist.all_gather(parts, padded, self._group)
        return parts
