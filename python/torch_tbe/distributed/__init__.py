"""Tables spread over the ranks of ``torch.distributed``. docs/distributed.md describes them."""

from ._checkpoint import load_checkpoint, save_checkpoint
from ._module import ShardedEmbeddingBags
from ._optimizers import ShardedSparseOptimizer
from ._placements import ColumnWise, Replicated, RowWise, TableWise
from ._plan import ShardingPlan
from ._planner import make_plan
from ._shards import LocalShard
from ._step import Embeddings
from ._table import Table
from ._unsharded import load_unsharded

__all__ = [
    "ColumnWise",
    "Embeddings",
    "LocalShard",
    "Replicated",
    "RowWise",
    "ShardedEmbeddingBags",
    "ShardedSparseOptimizer",
    "ShardingPlan",
    "Table",
    "TableWise",
    "load_checkpoint",
    "load_unsharded",
    "make_plan",
    "save_checkpoint",
]
