"""What stands for an SSD table's rows in a state dict, so that nothing saves it and misses them."""

from typing import Any

import torch

from ..._torch_internals import make_wrapper_subclass
from .._values import Placeholder

_HOST = torch.device("cpu")


class StoredValues(Placeholder):
    """``moment`` is that of the store when the dict was made, or ``None`` to stand for any."""

    table: int  # in the store, where a table of counters has a number of its own
    moment: tuple[int, int] | None

    def __new__(cls, shards: Any, table: int, moment: tuple[int, int] | None) -> "StoredValues":
        self = make_wrapper_subclass(cls, [0], dtype=torch.uint8, device=_HOST)
        self.shards, self.table, self.moment = shards, table, moment
        return self

    @property
    def position(self) -> int:
        """Of its table in the group."""
        return self.table % len(self.shards.placements)

    def _refuse(self, *_: object) -> Any:
        name = self.shards.group.tables[self.position].name
        raise TypeError(f"the SSD table {name!r} needs save_checkpoint() and load_checkpoint()")

    __reduce_ex__ = __deepcopy__ = __create_write_items__ = __create_chunk_list__ = _refuse

    def require_current(self, label: str, saved: object) -> None:
        """Raises unless ``saved`` stands for the rows that the store has now."""
        is_own = isinstance(saved, StoredValues) and saved.shards is self.shards
        if not (is_own and saved.moment in (None, self.moment)):  # type: ignore[attr-defined]
            raise ValueError(f"{label} holds no rows; SSD tables need load_checkpoint()")

    def for_loading(self) -> "StoredValues":
        """The entry of a dict whose rows a checkpoint brings."""
        return StoredValues(self.shards, self.table, None)
