"""What stands for an SSD table's rows in a state dict, so that nothing saves it and misses them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch_internals import make_wrapper_subclass
from .._values import Placeholder
from .records import read_records, record_bytes

_HOST = torch.device("cpu")


class StoredValues(Placeholder):
    """``moment`` is that of the store when the dict was made, or ``None`` to stand for any."""

    table: int
    moment: tuple[int, int] | None

    def __new__(cls, shards: Any, table: int, moment: tuple[int, int] | None) -> "StoredValues":
        self = make_wrapper_subclass(cls, [0], dtype=torch.uint8, device=_HOST)
        self.shards, self.table, self.moment = shards, table, moment
        return self

    def _refuse(self, *_: object) -> Any:
        name = self.shards.group.tables[self.table].name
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

    def for_saving(self) -> "_Records":
        """All ranks call it."""
        shards, table = self.shards, self.table
        ranks, store = shards.ranks, shards.storage.store
        with ranks.together():
            shards.storage.require_complete()
            count = sum(map(len, shards.own_ids(table)))
        counts = ranks.gather_counts([count])[:, 0].tolist()
        shape = [sum(counts), record_bytes(store, table)]
        records = make_wrapper_subclass(_Records, shape, dtype=torch.uint8, device=_HOST)
        records.own = range(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]))
        records.pieces = (read_records(store, table, ids) for ids in shards.own_ids(table))
        records.rest = torch.empty(0, shape[1], dtype=torch.uint8, device="cpu")
        return records


class _Records(Placeholder):
    """An SSD table's records, read as they are written. Their order has no meaning."""

    own: range
    pieces: Iterator[Tensor]
    rest: Tensor

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        return self.write_items(
            fqn, self.chunks([self.own.start, 0], [len(self.own), self.shape[1]])
        )

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        count = min(self.rows_per_chunk(self.shape), self.own.stop - index.offset[0])
        pieces = [self.rest]
        while sum(map(len, pieces)) < count:
            pieces.append(next(self.pieces))
        records = torch.cat(pieces) if len(pieces) > 1 else self.rest
        self.rest = records[count:]
        return records[:count]
