"""What a store knows of the ids of one hashed table. Ids are int64 keys, flat and on the host."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import _native
from .._config.ids import ids_of
from .._config.quantity import COUNT, STAMP
from .store import CachedStore

NEVER_SEEN = -1


class Usage:
    """For one rank's shard, ``holds(table, ids)`` says which ids count."""

    def __init__(
        self, store: CachedStore, table: int, holds: Callable[[int, Tensor], Tensor] | None
    ) -> None:
        self._store, self._table, self._holds = store, table, holds

    def num_rows(self) -> int:
        with self._store.cache:
            return self._store.tracker.native.rows(self._table)

    def counts_and_steps(self, keys: Tensor) -> Tensor:
        """For each id, how often it was seen and in which step last, by its row or its counter."""
        result = keys.new_tensor([0, NEVER_SEEN]).repeat(len(keys), 1)
        (own,) = self._is_own(keys).nonzero().T
        with self._store.cache:
            for positions in own.split(self._store.rows_at_once(self._table)):
                for table in self._store.cache.options.with_counters(self._table):
                    counts, stamps = self._read(table, keys[positions])
                    found = torch.stack([counts, stamps // _native.STAMPS_PER_STEP], 1)
                    result[positions[stamps > 0]] = found[stamps > 0]
                    positions = positions[stamps == 0]
        return result

    def hottest(self, count: int) -> Tensor:
        """The ids and counts of the rows that were seen most. It reads all rows."""
        best = [torch.empty(0, 2, dtype=torch.int64, device="cpu")]
        with self._store.cache:
            for keys in self._own_keys():
                best.append(torch.stack([ids_of(keys), self._read(self._table, keys)[0]], 1))
                if (
                    sum(map(len, best)) >= 2 * count
                ):  # so that a large count is not sorted each time
                    best = [most_counted(torch.cat(best), count)]
        return most_counted(torch.cat(best), count)

    def delete(self, keys: Tensor) -> None:
        self._store.erase(self._table, keys[self._is_own(keys)])

    def _own_keys(self) -> Iterator[Tensor]:
        return (keys[self._is_own(keys)] for keys in self._store.ids(self._table))

    def _is_own(self, keys: Tensor) -> Tensor:
        if self._holds is None:
            return torch.ones_like(keys, dtype=torch.bool)
        return self._holds(self._table, keys)

    def _read(self, table: int, keys: Tensor) -> tuple[Tensor, Tensor]:
        packed, layout = self._store.read(table, keys), self._store.cache.row_layout(table)
        return layout.unpack(packed, COUNT), layout.unpack(packed, STAMP)


def most_counted(pairs: Tensor, count: int) -> Tensor:
    """Of rows that each have an id and a count. Among equal counts, the lower id comes first."""
    if 0 < count < len(pairs):
        pairs = pairs[pairs[:, 1] >= pairs[:, 1].topk(count, sorted=False).values.min()]
    pairs = pairs[pairs[:, 0].argsort()]
    return pairs[pairs[:, 1].argsort(descending=True, stable=True)[:count]]
