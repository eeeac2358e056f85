"""The optimizer of sharded tables that have no fused one."""

from collections.abc import Mapping

import torch

from .._config import checks
from .._config.enums import SparseType, WeightDecayMode
from .._config.optim_type import OptimType
from ..optim import CombinedOptimizer
from ..optim._sparse_optimizer import read_unfused_rule
from ._module import ShardedEmbeddingBags
from ._shards.optimizers import ShardsOptimizer


class ShardedSparseOptimizer(CombinedOptimizer):
    """Applies an update rule to the gradient of the sharded tables whose optimizer is ``NONE``.

    ``step()`` applies a gradient once, and uses it up. The states lie beside the shards, so they
    are resharded and saved with them.

    Args:
        module: A ``ShardedEmbeddingBags``.
        optimizer, lr, hyper_parameters: As for ``torch_tbe.optim.SparseOptimizer``.
        weight_decay_mode, optimizer_state_dtypes, initial_accumulator_value: Likewise.

    Example:
        >>> from torch_tbe import OptimType, pack_bags
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, ShardedSparseOptimizer, Table
        >>> bags = ShardedEmbeddingBags([Table("word", 1000, 16)], {"optimizer": OptimType.NONE})
        >>> optimizer = ShardedSparseOptimizer(bags, OptimType.ADAM, lr=0.01)
        >>> bags(*pack_bags([[1, 2]])).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        module: ShardedEmbeddingBags,
        optimizer: OptimType,
        lr: float | None = None,
        *,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        optimizer_state_dtypes: Mapping[str, SparseType | torch.dtype] | None = None,
        initial_accumulator_value: float = 0.0,
        **hyper_parameters: float,
    ) -> None:
        if not isinstance(module, ShardedEmbeddingBags):
            raise ValueError(f"module is a {type(module).__name__}, not a ShardedEmbeddingBags")
        groups = [shards for shards in module.memory_shards if not shards.table_set.is_fused]
        if not groups:
            raise ValueError("no table has the optimizer NONE; use the module's fused_optimizer")
        if any(shards.table_set.options.config.type != OptimType.NONE for shards in groups):
            raise ValueError("the tables have a ShardedSparseOptimizer already")
        rate = None if lr is None else checks.non_negative(lr, "lr")
        config = read_unfused_rule(
            optimizer=optimizer,
            weight_decay_mode=weight_decay_mode,
            optimizer_state_dtypes=optimizer_state_dtypes,
            initial_accumulator_value=initial_accumulator_value,
            **hyper_parameters,
        )
        for shards in groups:
            shards.adopt_rule(config, rate)
        super().__init__(map(ShardsOptimizer, groups))
