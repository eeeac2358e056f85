"""Served tables and their peers, all with the same quantised rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm
from torch import Tensor

from tbe_bench.workloads import Workload
from torch_tbe import TableBatchedEmbeddingBags, serving

TORCH_OPS = {
    "int8": torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
    "int4": torch.ops.quantized.embedding_bag_4bit_rowwise_offsets,
    "int2": torch.ops.quantized.embedding_bag_2bit_rowwise_offsets,
}


@dataclass(frozen=True)
class Inputs:
    """One batch as int32, in the form that each engine takes, so that none has to convert it."""

    indices: Tensor
    offsets: Tensor
    batch_sizes: list[list[int]] | None
    by_table: list[tuple[Tensor, Tensor]]
    padded_offsets: Tensor  # FBGEMM's module has no variable batch sizes, so empty bags fill up

    @classmethod
    def draw(cls, workload: Workload) -> "Inputs":
        batch = workload.random_batch(torch.device("cpu"))
        lengths = [offsets.diff() for offsets in batch.table_offsets]
        padded = torch.nn.utils.rnn.pad_sequence(lengths, batch_first=True).flatten().cumsum(0)
        pairs = zip(batch.table_ids, batch.table_offsets, strict=True)
        return cls(
            batch.indices.int(),
            batch.offsets.int(),
            batch.batch_sizes,
            [(ids.int(), offsets.int()) for ids, offsets in pairs],
            torch.cat([padded.new_zeros(1), padded]).int(),
        )


Engine = Callable[[Inputs], Tensor | list[Tensor]]


def make_engines(workload: Workload, dtype: str, path: Path) -> dict[str, Engine]:
    trained = TableBatchedEmbeddingBags(workload.tables, weights_precision=workload.dtype)
    trained.init_embedding_weights_uniform(-1, 1)
    served = trained.for_inference(dtype)
    served.save(path)
    mapped = serving.load(path)
    rows = served.packed_rows()
    return {
        "ours": _ours(served),
        "mapped": _ours(mapped),
        "FBGEMM": _fbgemm(workload, dtype, rows),
        "torch": _torch(dtype, rows),
    }


def _ours(served: serving.ServedTables) -> Engine:
    return lambda batch: served(batch.indices, batch.offsets, None, None, batch.batch_sizes)


def _fbgemm(workload: Workload, dtype: str, rows: list[Tensor]) -> Engine:
    kind = fbgemm.SparseType(dtype), fbgemm.EmbeddingLocation.HOST
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", *table, *kind) for table in workload.tables],
        device="cpu",
        output_dtype=fbgemm.SparseType.FP32,
    )
    module.initialize_weights()
    for (target, _), packed in zip(module.split_embedding_weights(False), rows, strict=True):
        target.copy_(packed)
    return lambda batch: module(batch.indices, batch.padded_offsets)


def _torch(dtype: str, rows: list[Tensor]) -> Engine:
    """Its rows end with the scale and the bias, for 8 bits in FP32. Its outputs are not joined."""
    tables = []
    for packed in rows:
        ends = packed[:, :4].contiguous()
        ends = ends.view(torch.float16).float().view(torch.uint8) if dtype == "int8" else ends
        tables.append(torch.cat([packed[:, 4:], ends], 1))
    op = TORCH_OPS[dtype].default
    return lambda batch: [
        op(table, ids, offsets, False, 0, False, None, None, True)
        for table, (ids, offsets) in zip(tables, batch.by_table, strict=True)
    ]


def require_same_outputs(engines: dict[str, Engine], batch: Inputs) -> None:
    """By their sums of squares, since variable batch sizes give each another layout."""
    outputs = [engine(batch) for engine in engines.values()]
    parts = [each if isinstance(each, list) else [each] for each in outputs]
    first, *others = [sum(part.double().square().sum() for part in own) for own in parts]
    torch.testing.assert_close(others, [first] * len(others), rtol=1e-6, atol=0)
