"""The state dict of stored tables. It has no rows, so it belongs with a snapshot."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._config import checks
from .._config.entries import Entries, require_version

FORMAT_VERSION = 1


class NeedsSnapshot(Tensor):
    """An entry of a state dict whose rows have not been saved. Saving it would lose them."""

    has_snapshot: Callable[[], bool] | None = None  # lost when the entry is copied

    def _saveable(self) -> Tensor:
        if self.has_snapshot is None or not self.has_snapshot():
            raise RuntimeError(
                "a state dict holds no rows of stored tables, so it cannot be saved or copied "
                "alone; first call snapshot(directory) on them, and load_snapshot() before loading"
            )
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._saveable().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._saveable().clone()

    def data_ptr(self) -> int:
        """How safetensors reads a tensor."""
        return self._saveable().data_ptr()


def require_same_rows(entries: Mapping[str, Any], own: Mapping[str, Tensor]) -> float:
    """Raises ValueError unless a state dict has the ``own`` values. Returns its learning rate."""
    saved = Entries(entries)
    require_version("the state dict", saved.scalar("_format_version"), FORMAT_VERSION)
    for name, value in own.items():
        if saved.scalar(name) != value.item():
            raise ValueError(
                f"the state dict has {name} {saved.scalar(name)}, but the store {value.item()}. "
                "It holds no rows: first call load_snapshot() with the snapshot made beside it"
            )
    return checks.non_negative(saved.scalar("learning_rate_tensor"), "learning_rate_tensor")
