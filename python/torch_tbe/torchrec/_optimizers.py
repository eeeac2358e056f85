"""TorchRec's optimizers, with the ``optimizer_key`` of the fused parameters."""

from typing import Any

from torchrec.distributed import batched_embedding_kernel
from torchrec.optim import keyed


class EmbeddingFusedOptimizer(batched_embedding_kernel.EmbeddingFusedOptimizer):  # type: ignore[misc]
    @property
    def optimizer_key(self) -> str | None:
        return getattr(self._emb_module, "optimizer_key", None)


class CombinedOptimizer(keyed.CombinedOptimizer):  # type: ignore[misc]
    """Lists each optimizer under its key.

    The key does not become part of parameter names, as one given to the constructor would:
    checkpoints and TorchRec's resharding look states up by those names.
    """

    @property
    def optimizers(self) -> list[tuple[str, Any]]:
        return [
            (getattr(optimizer, "optimizer_key", None) or key, optimizer)
            for key, optimizer in super().optimizers
        ]
