"""One optimizer for a model's tables and the rest of it."""

from torch import nn
from torch.optim import Optimizer

from .._modules.base import TablesModule
from ..distributed._named_tables import NamedTables
from ..distributed._shards.whole import GroupBuffers
from ..optim import CombinedOptimizer


def optimizer(model: nn.Module, dense_optimizer: Optimizer | None = None) -> CombinedOptimizer:
    """One optimizer for a whole model, for a training loop, a scheduler, a scaler or a trainer.

    Args:
        model: Any module. All its tables that have an update rule are found.
        dense_optimizer: For the rest of the model. It may have been given ``model.parameters()``.
            Its groups come first, and its key is ``"dense"``.

    Example:
        >>> import torch
        >>> import torch_tbe
        >>> tables = torch_tbe.EmbeddingTables([torch_tbe.Table("user", 1000, 16)], learning_rate=1)
        >>> model = torch.nn.ModuleDict({"tables": tables, "top": torch.nn.Linear(16, 1)})
        >>> optimizer = torch_tbe.optimizer(model, torch.optim.Adam(model.parameters()))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.001, 1.0]
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}; it must be an nn.Module")
    if not isinstance(dense_optimizer, Optimizer | None):
        raise ValueError(f"dense_optimizer is {dense_optimizer!r}; allowed is a torch optimizer")
    found = [module.fused_optimizer for module in model.modules() if _has_rule(module)]
    if not found:
        raise ValueError(f"the {type(model).__name__} has no tables with an update rule")
    dense = [] if dense_optimizer is None else [("dense", dense_optimizer)]
    return CombinedOptimizer([*dense, *found])  # type: ignore[list-item]


def _has_rule(module: nn.Module) -> bool:
    if isinstance(module, NamedTables):
        return any(s.table_set.is_fused for s in [*module.memory_shards, *module.stored_shards])
    is_front = isinstance(module, TablesModule) and not isinstance(module, GroupBuffers)
    return is_front and module.table_set.is_fused  # type: ignore[union-attr, return-value]
