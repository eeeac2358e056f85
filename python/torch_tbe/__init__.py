"""Table-batched embeddings for PyTorch, with the optimizer fused into the backward pass."""

import importlib as _importlib
import typing as _typing

from . import optim, serving, torchrec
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
from ._ops import build_info
from ._storage.cache import CacheStats

if _typing.TYPE_CHECKING:
    from . import distributed as distributed
    from . import ssd as ssd
    from ._named import EmbeddingTables, optimizer
else:

    def __getattr__(name: str) -> object:
        """Imports these on first use, which keeps ``import torch_tbe`` quick."""
        if name in ("distributed", "ssd"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in ("EmbeddingTables", "optimizer"):
            globals()[name] = getattr(_importlib.import_module(f"{__name__}._named"), name)
            return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
    "optim",
    "optimizer",
    "pack_bags",
    "serving",
    "torchrec",
]
