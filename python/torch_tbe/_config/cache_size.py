"""How a cache's size is shared out among its pools, one for the tables of each dim."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

ROWS_PER_SET = 32
OVERFLOW_BYTES = 256 << 20
MAX_SLOTS = 2**31 - 64
MAX_SIZE = 2**48


class Demand(NamedTuple):
    """What the tables of one dim ask of the cache."""

    rows: int
    features: int
    slot_bytes: int


class CacheSize(NamedTuple):
    argument: str  # cache_bytes or cache_sets
    value: int

    def capacities(self, demands: Sequence[Demand]) -> list[int]:
        """The rows that each pool keeps."""
        if self.argument == "cache_bytes":
            return _share(self.value, demands)
        return _share(self.value * ROWS_PER_SET, [each._replace(slot_bytes=1) for each in demands])

    def limits(self, demands: Sequence[Demand]) -> list[int]:
        """The slots of each pool, with those that a large batch overflows into."""
        kept = self.capacities(demands)
        rest = [d._replace(rows=d.rows - rows) for d, rows in zip(demands, kept, strict=True)]
        extra = _share(OVERFLOW_BYTES, rest)
        return [min(sum(each), MAX_SLOTS) for each in zip(kept, extra, strict=True)]

    def enough_for(self, demands: Sequence[Demand], pool: int, slots: int) -> "CacheSize":
        def limit(value: int) -> int:
            return self._replace(value=value).limits(demands)[pool]

        return self._replace(value=bisect.bisect_left(range(MAX_SIZE), slots, key=limit))


def _share(budget: int, demands: Sequence[Demand]) -> list[int]:
    """Equally many slots for each feature. What small tables cannot use goes to the others."""
    slots = [0] * len(demands)
    weight = sum(each.features * each.slot_bytes for each in demands)
    for pool, demand in sorted(enumerate(demands), key=lambda p: p[1].rows / p[1].features):
        slots[pool] = min(demand.rows, MAX_SLOTS, budget * demand.features // weight)
        budget -= slots[pool] * demand.slot_bytes
        weight -= demand.features * demand.slot_bytes
    return slots
