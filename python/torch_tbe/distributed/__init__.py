"""Tables spread over the ranks of ``torch.distributed``. docs/distributed.md describes them."""

from .._config.table import Table
from ._checkpoint.gathering import gather_state_dict
from ._checkpoint.save_and_load import load_checkpoint, save_checkpoint
from ._checkpoint.unsharded import load_unsharded
from ._module import ShardedEmbeddingBags
from ._planning.costs import RankLoad
from ._planning.memory import RankMemory
from ._planning.placements import ColumnWise, Replicated, RowWise, TableWise
from ._planning.plan import ShardingPlan
from ._planning.planner import make_plan
from ._shards.outputs import Embeddings, PendingEmbeddings
from ._shards.shards import LocalShard
from ._sparse_optimizer import ShardedSparseOptimizer

__all__ = [
    "ColumnWise",
    "Embeddings",
    "LocalShard",
    "PendingEmbeddings",
    "RankLoad",
    "RankMemory",
    "Replicated",
    "RowWise",
    "ShardedEmbeddingBags",
    "ShardedSparseOptimizer",
    "ShardingPlan",
    "Table",
    "TableWise",
    "gather_state_dict",
    "load_checkpoint",
    "load_unsharded",
    "make_plan",
    "save_checkpoint",
]
