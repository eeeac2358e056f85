"""Our module, with what TorchRec expects of FBGEMM's beyond its documented interface."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as FbgemmModule,
)
from torch import Tensor, nn
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice

from .._config.enums import as_member
from .._config.optim_type import OptimType
from .._modules.table_batched import TableBatchedEmbeddingBags
from ._torchrec_internals import kernel_of, lookups_of


class _FbgemmType(FbgemmModule):  # type: ignore[misc]
    """Lends its type. FBGEMM's methods come along, but none of the attributes that they need.

    TorchRec finds tables with ``isinstance``, and passes variable batch sizes only where that
    holds. It must go on holding after ``uninstall()``.
    """

    __init__ = nn.Module.__init__


class Kernel(TableBatchedEmbeddingBags, _FbgemmType):
    def __init__(self, **arguments: Any) -> None:
        optimizer = arguments.get("optimizer", OptimType.EXACT_SGD)
        if as_member(OptimType, optimizer, "optimizer") == OptimType.NONE:
            raise ValueError(
                "optimizer NONE is not supported under TorchRec, whose fused kernel passes on no "
                "sparse gradient; choose a fused optimizer, or the dense compute kernel"
            )
        if arguments.get("update_on") == "step":
            raise ValueError(
                'update_on="step" is not supported under TorchRec, whose fused optimizer never '
                "steps the tables; use torch_tbe.distributed.ShardedEmbeddingBags"
            )
        # Drawing our seed must not change the initial weights that TorchRec draws next.
        with torch.random.fork_rng(devices=[]):
            super().__init__(**arguments)
        self.table_set.needs_backward_when_frozen = True
        self.prefetch_pipeline = arguments.get("prefetch_pipeline", False)
        self.uuid = str(uuid.uuid4())

    @property
    def weights_physical_offsets(self) -> list[int]:
        return self.split_states()["weights"].offsets

    def set_learning_rate(self, lr: float) -> None:
        """TorchRec passes on its parameter group's rate, which a linear schedule takes below 0."""
        super().set_learning_rate(max(lr, 0.0))

    def forward(
        self,
        *args: Any,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """With variable batch sizes, TorchRec has a rank's modules fill one shared output."""
        output = super().forward(*args, **kwargs)
        if vbe_output is None or vbe_output_offsets is None:
            return output
        places = self._places(vbe_output_offsets, kwargs["batch_size_per_feature_per_rank"])
        return vbe_output.index_copy_(0, places, output.to(vbe_output.dtype))

    def _places(self, starts: Tensor, batch_sizes: Sequence[Sequence[int]]) -> Tensor:
        """Where each element of our output goes, if its blocks start at ``[rank][feature]``."""
        dims = [self.embedding_specs[table].dim for table in self.feature_table_map]
        sizes = (
            torch.tensor(batch_sizes, device="cpu").T * torch.tensor(dims, device="cpu")
        ).ravel()
        elements = int(sizes.sum())
        sizes = sizes.to(starts.device)
        shifts = starts.ravel() - (sizes.cumsum(0) - sizes)
        places = torch.arange(elements, device=starts.device)
        return places.add_(shifts.repeat_interleave(sizes, output_size=elements))


class TableParameter(TableBatchedEmbeddingSlice):  # type: ignore[misc]
    """TorchRec's parameter for a fused table. It never requires a gradient, but can be told to."""

    __slots__ = ()
    kernel: Kernel
    tables: list[int]  # the positions of its shards among the kernel's tables

    def requires_grad_(self, requires_grad: bool = True) -> "TableParameter":
        (self.kernel.unfreeze if requires_grad else self.kernel.freeze)(self.tables)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)


class _KernelFactoryType(type):
    def __call__(cls, **arguments: Any) -> Kernel:
        return Kernel(**arguments)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, FbgemmModule)


class KernelFactory(metaclass=_KernelFactoryType):
    """Stands for FBGEMM's class: it makes our module, and still recognises FBGEMM's."""


def kernels_in(module: nn.Module) -> Iterator[tuple[Kernel, Any]]:
    """Each of our modules in the sharded collections, with TorchRec's module round it."""
    for lookup in lookups_of(module):
        for wrapper in lookup.modules():
            if isinstance(kernel := kernel_of(wrapper), Kernel):
                yield kernel, wrapper
    for child in module.children():
        yield from kernels_in(child)
