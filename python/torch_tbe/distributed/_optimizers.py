"""The optimizers of sharded tables. They hold a group's module, which a reshard keeps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _checks
from .._enums import OptimType, SparseType, WeightDecayMode
from .._options import DEFAULT_LEARNING_RATE
from ..optim._combined import CombinedOptimizer
from ..optim._fused import EmbeddingFusedOptimizer
from ..optim._sparse_optimizer import read_unfused_rule
from ._memory import MemoryShards

if TYPE_CHECKING:
    from ._module import ShardedEmbeddingBags


class ShardsOptimizer(EmbeddingFusedOptimizer):
    """``state`` has this rank's shards; the state dict has whole tables, of which they are part."""

    _module: MemoryShards

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: each for key, each in self._module.entries(table).items() if key != "weight"
            }
            for table, name in enumerate(self._names)
        }

    def _pair(self, label: str, own: Any, saved: Any) -> tuple[Tensor, Tensor]:
        return own.local, own.part_of(label, saved)


class _GradientOptimizer(ShardsOptimizer):
    _step_supports_amp_scaling = False  # A GradScaler unscales the gradient before the step.

    def __init__(self, shards: MemoryShards) -> None:
        super().__init__(shards)
        assert shards.pending is not None
        self._group["params"] = [shards.pending.values]

    def _step(self) -> None:
        self._module.apply_gradient()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._module.drop_gradient()


class ShardedSparseOptimizer(CombinedOptimizer):
    """Applies an update rule to the accumulated gradient of the tables with ``OptimType.NONE``.

    The arguments are ``SparseOptimizer``'s. The states lie beside the shards, so they are
    resharded and saved with them. ``step()`` uses the gradient up.
    """

    def __init__(
        self,
        module: "ShardedEmbeddingBags",
        optimizer: OptimType,
        lr: float | None = None,
        *,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        optimizer_state_dtypes: Mapping[str, SparseType | torch.dtype] | None = None,
        initial_accumulator_value: float = 0.0,
        **hyper_parameters: float,
    ) -> None:
        if not hasattr(module, "reshard"):
            raise ValueError(f"module is a {type(module).__name__}, not a ShardedEmbeddingBags")
        groups = [shards for shards in module._in_memory if not shards._is_fused]
        if not groups:
            raise ValueError("no table has the optimizer NONE; use the module's fused_optimizer")
        if any(shards.optimizer != OptimType.NONE for shards in groups):
            raise ValueError("the tables have a ShardedSparseOptimizer already")
        rate = _checks.non_negative(DEFAULT_LEARNING_RATE if lr is None else lr, "lr")
        for shards in groups:
            shards.adopt_rule(
                read_unfused_rule(
                    optimizer,
                    weight_decay_mode,
                    optimizer_state_dtypes,
                    initial_accumulator_value,
                    hyper_parameters,
                )
            )
            shards._start_at(rate, lr is not None)
        super().__init__(map(_GradientOptimizer, groups))
