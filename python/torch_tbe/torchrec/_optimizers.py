"""TorchRec's optimizers, with the ``optimizer_key`` of the fused parameters."""

from typing import Any

from torchrec.distributed import batched_embedding_kernel
from torchrec.optim import keyed

from ..optim._base import ask_about_grad_scaler, refuse_grad_scaler
from ._kernel import Kernel
from ._torchrec_internals import kernel_of


class EmbeddingFusedOptimizer(batched_embedding_kernel.EmbeddingFusedOptimizer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """TorchRec saves no step, which the bias correction of Adam and LAMB needs."""
        super().__init__(*arguments, **keywords)
        kernel = kernel_of(self)
        if isinstance(kernel, Kernel) and "beta1" in kernel.table_set.options.config.tunable:
            for name, parameter in self.params.items():
                # A plain tensor, so that a checkpoint loads under any plan.
                self.state[parameter].setdefault(
                    f"{name.removesuffix('.weight')}.iter", kernel.iter
                )

    @property
    def optimizer_key(self) -> str | None:
        return getattr(kernel_of(self), "optimizer_key", None)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler asks this before it steps."""
        return refuse_grad_scaler() if isinstance(kernel_of(self), Kernel) else False


class CombinedOptimizer(keyed.CombinedOptimizer):  # type: ignore[misc]
    """Lists each optimizer under its key.

    The key does not become part of parameter names, as one given to the constructor would:
    checkpoints and TorchRec's resharding look states up by those names.
    """

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return ask_about_grad_scaler(member for _, member in self.optimizers)

    @property
    def optimizers(self) -> list[tuple[str, Any]]:
        return [
            (getattr(optimizer, "optimizer_key", None) or key, optimizer)
            for key, optimizer in super().optimizers
        ]
