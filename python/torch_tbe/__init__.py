"""Table-batched embeddings for PyTorch, with the optimizer fused into the backward pass."""

from . import optim, torchrec
from ._cache import CacheStats
from ._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from ._inputs import pack_bags
from ._library import build_info
from ._module import TableBatchedEmbeddingBags
from ._optimizer import GlobalWeightDecayDefinition
from ._split_state import SplitState

SplitTableBatchedEmbeddingBagsCodegen = TableBatchedEmbeddingBags

__version__: str = build_info()["version"]

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "CacheStats",
    "ComputeDevice",
    "EmbeddingLocation",
    "GlobalWeightDecayDefinition",
    "OptimType",
    "PoolingMode",
    "SparseType",
    "SplitState",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "TableBatchedEmbeddingBags",
    "WeightDecayMode",
    "build_info",
    "optim",
    "pack_bags",
    "torchrec",
]
