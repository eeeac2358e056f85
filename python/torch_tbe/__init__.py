"""Table-batched embeddings for PyTorch, with the optimizer fused into the backward pass."""

from . import distributed, optim, ssd, torchrec
from ._config.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from ._config.optim_type import OptimType
from ._config.optimizer import GlobalWeightDecayDefinition
from ._config.split_state import SplitState
from ._config.table import Table
from ._interop.pack_bags import pack_bags
from ._modules.table_batched import TableBatchedEmbeddingBags
from ._named.module import EmbeddingTables
from ._named.one_optimizer import optimizer
from ._ops import build_info
from ._storage.cache import CacheStats

SplitTableBatchedEmbeddingBagsCodegen = TableBatchedEmbeddingBags

__version__: str = build_info()["version"]

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "CacheStats",
    "ComputeDevice",
    "EmbeddingLocation",
    "EmbeddingTables",
    "GlobalWeightDecayDefinition",
    "OptimType",
    "PoolingMode",
    "SparseType",
    "SplitState",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "Table",
    "TableBatchedEmbeddingBags",
    "WeightDecayMode",
    "build_info",
    "distributed",
    "optim",
    "optimizer",
    "pack_bags",
    "ssd",
    "torchrec",
]
