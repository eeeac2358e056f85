"""The implementations under test, each behind the same two calls."""

import warnings
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .workloads import Batch, Workload

LEARNING_RATE = 0.05
EPS = 0.1


class UnavailableError(Exception):
    """This peer cannot run this workload here."""


def initialise(tables: Iterable[Tensor]) -> None:
    """The same values for every engine; repeating one block is far quicker than drawing all."""
    block = torch.rand(1_000_003, generator=torch.Generator().manual_seed(0)) * 0.2 - 0.1
    for table in tables:
        block = block.to(table.device)
        for part in table.detach().view(-1).split(len(block)):
            part.copy_(block[: len(part)])


class Engine:
    can_be_captured = False  # in a CUDA graph

    def lookup(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            return self.lookup(batch)

    def backward(self, output: Tensor, gradient: Tensor) -> None:
        output.backward(gradient)

    def step(self, batch: Batch, gradient: Tensor) -> None:
        self.backward(self.lookup(batch), gradient)


class TableBatched(Engine):
    """Ours or FBGEMM's: ``library`` has the module and the enums."""

    def __init__(
        self, library: Any, workload: Workload, optimizer: str, device: torch.device, **options: Any
    ) -> None:
        place = (library.EmbeddingLocation.HOST, library.ComputeDevice.CPU)
        if device.type == "cuda":
            place = (library.EmbeddingLocation.DEVICE, library.ComputeDevice.CUDA)
        if optimizer != "NONE":
            options["learning_rate"] = LEARNING_RATE
        if "ADA" in optimizer or "LAMB" in optimizer:
            options["eps"] = EPS
        if workload.is_sequence:
            options["pooling_mode"] = library.PoolingMode.NONE
        self.module = library.SplitTableBatchedEmbeddingBagsCodegen(
            [(*table, *place) for table in workload.tables],
            optimizer=library.OptimType[optimizer],
            weights_precision=library.SparseType.from_dtype(workload.dtype),
            **options,
        )
        self.leaves_gradient = optimizer == "NONE"
        self.can_be_captured = not self.leaves_gradient and workload.batch_sizes is None
        initialise(self.module.split_embedding_weights())

    def lookup(self, batch: Batch) -> Tensor:
        output: Tensor = self.module(
            batch.indices, batch.offsets, batch_size_per_feature_per_rank=batch.batch_sizes
        )
        return output

    def backward(self, output: Tensor, gradient: Tensor) -> None:
        super().backward(output, gradient)
        if self.leaves_gradient:
            self.module.zero_grad()


def fbgemm_library() -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import fbgemm_gpu.split_table_batched_embeddings_ops_training as library
    except (ImportError, OSError) as error:
        raise UnavailableError(str(error)) from error
    module: ModuleType = library
    return module


def fbgemm(workload: Workload, optimizer: str, device: torch.device) -> Engine:
    try:
        return TableBatched(fbgemm_library(), workload, optimizer, device)
    except (AssertionError, RuntimeError) as error:
        raise UnavailableError(str(error)) from error


class RowwiseAdagrad:
    """Torch has none; this does the least that its sparse Adagrad would."""

    def __init__(self, tables: list[Tensor]) -> None:
        self.squares = {table: torch.zeros(len(table), device=table.device) for table in tables}

    @torch.no_grad()
    def step(self) -> None:
        for table, squares in self.squares.items():
            assert table.grad is not None
            gradient = table.grad.coalesce()
            rows, values = gradient.indices()[0], gradient.values().float()
            squares[rows] += values.square().mean(1)
            values *= (-LEARNING_RATE / (squares[rows].sqrt() + EPS))[:, None]
            table.index_add_(0, rows, values.to(table.dtype))


class EmbeddingBags(Engine):
    """An ``nn.EmbeddingBag(sparse=True)`` per table or, for a sequence, an ``nn.Embedding``.

    With NONE, a step ends in a coalesce.
    """

    def __init__(self, workload: Workload, optimizer: str, device: torch.device) -> None:
        self.is_sequence = workload.is_sequence
        make: Any = nn.Embedding.from_pretrained
        if not self.is_sequence:
            make = partial(nn.EmbeddingBag.from_pretrained, mode="sum", include_last_offset=True)
        self.bags = [
            make(torch.empty(table, dtype=workload.dtype, device=device), freeze=False, sparse=True)
            for table in workload.tables
        ]
        self.tables: list[Tensor] = [bag.weight for bag in self.bags]
        initialise(self.tables)
        updates = {
            "EXACT_SGD": lambda: torch.optim.SGD(self.tables, LEARNING_RATE).step,
            "EXACT_ADAGRAD": lambda: torch.optim.Adagrad(self.tables, LEARNING_RATE, eps=EPS).step,
            "EXACT_ROWWISE_ADAGRAD": lambda: RowwiseAdagrad(self.tables).step,
            "NONE": lambda: self._coalesce,
        }
        if optimizer not in updates:
            raise UnavailableError(f"torch has no sparse optimizer that matches {optimizer}")
        self.update: Any = updates[optimizer]()

    def _coalesce(self) -> None:
        for table in self.tables:
            assert table.grad is not None
            table.grad = table.grad.coalesce()

    def lookup(self, batch: Batch) -> Tensor:
        if self.is_sequence:
            return torch.cat(list(map(nn.Module.__call__, self.bags, batch.table_ids))).float()
        outputs = list(map(nn.Module.__call__, self.bags, batch.table_ids, batch.table_offsets))
        if batch.batch_sizes is None:
            return torch.cat(outputs, 1).float()
        blocks = map(torch.split, outputs, batch.batch_sizes)
        return torch.cat([b.flatten() for rank in zip(*blocks, strict=True) for b in rank]).float()

    def backward(self, output: Tensor, gradient: Tensor) -> None:
        super().backward(output, gradient)
        self.update()
        for table in self.tables:
            table.grad = None
