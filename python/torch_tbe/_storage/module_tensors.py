"""The tensors of a module, for objects that must not refer to the module itself."""

from typing import Any

from torch import Tensor

from . import pinned


class ModuleTensors:
    """A module's own dicts of buffers and parameters.

    ``to()``, ``functional_call`` and ``torch.export`` put other tensors into these dicts, so a
    tensor is found by its name at every use.
    """

    def __init__(self, buffers: dict[str, Any], parameters: dict[str, Any]) -> None:
        self.buffers = buffers
        self.parameters = parameters

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self.buffers[name] if name in self.buffers else self.parameters[name]
        return tensor

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a pinned buffer's CUDA tensor would lie in GPU memory."""
        buffers = {k: v if v is None else pinned.host_view(v) for k, v in self.buffers.items()}
        return {"buffers": buffers, "parameters": self.parameters}
