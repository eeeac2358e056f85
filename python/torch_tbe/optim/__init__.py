"""Optimizers for table-batched embeddings. docs/optimizers.md describes them."""

from .._tables.parameters import dense_parameters
from ._combined import CombinedOptimizer
from ._fused import EmbeddingFusedOptimizer, KeyValueEmbeddingFusedOptimizer
from ._sparse_optimizer import SparseOptimizer
from ._stages import WarmupPolicy, WarmupStage
from ._warmup import WarmupOptimizer

__all__ = [
    "CombinedOptimizer",
    "EmbeddingFusedOptimizer",
    "KeyValueEmbeddingFusedOptimizer",
    "SparseOptimizer",
    "WarmupOptimizer",
    "WarmupPolicy",
    "WarmupStage",
    "dense_parameters",
]
