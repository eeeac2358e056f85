"""The optimizers of shards in memory. They stay valid through a reshard."""

from typing import Any

from torch import Tensor

from ...optim import EmbeddingFusedOptimizer
from .memory import MemoryShards


class ShardsOptimizer(EmbeddingFusedOptimizer):
    """``state`` has this rank's shards; the state dict has whole tables, of which they are part."""

    def __init__(self, shards: MemoryShards) -> None:
        super().__init__(shards.table_set)
        self._shards = shards

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: each for key, each in self._shards.entries(table).items() if key != "weight"
            }
            for table, name in enumerate(self._names)
        }

    def _copy_of(self, label: str, own: Any, saved: Any) -> tuple[Tensor, Tensor]:
        return own.local, own.part_of(label, saved)


class PendingGradientOptimizer(ShardsOptimizer):
    """For unfused shards that have adopted a rule."""

    _step_supports_amp_scaling = False  # A GradScaler unscales the gradient before the step.

    def __init__(self, shards: MemoryShards) -> None:
        super().__init__(shards)
        assert shards.pending is not None
        self._group["params"] = [shards.pending.values]

    def _step(self) -> None:
        self._shards.apply_gradient()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._shards.drop_gradient()
