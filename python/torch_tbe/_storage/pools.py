"""Which tables share a pool of slots, and how large each pool is."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from .. import _native
from .._config.cache_size import MAX_SLOTS, CacheSize, Demand
from .._config.enums import CacheAlgorithm
from .._config.quantity import Quantity
from .._config.retention import Retention
from .._config.row_layout import RowLayout
from .._config.specs import HASHED, TableSpec
from .slots import aligned, slot_bytes

NO_POOL = -1


@dataclass(frozen=True)
class CacheOptions:
    """Table ``t`` of ``n`` keeps the counters of its admission as table ``n + t``."""

    specs: Sequence[TableSpec]
    cached_tables: Collection[int]
    feature_table_map: Sequence[int]
    quantities: Sequence[Quantity]
    size: CacheSize
    algorithm: CacheAlgorithm
    retentions: Sequence[Retention] = ()
    needs_cache: bool = True  # If not, a CPU works on the rows of the store itself.

    @cached_property
    def counters(self) -> dict[int, int]:
        """The table of counters of each table that has one."""
        return {t: len(self.specs) + t for t, own in enumerate(self.retentions) if own.admit_after}

    @cached_property
    def all_specs(self) -> list[TableSpec]:
        return [*self.specs, *[TableSpec(HASHED, 0)] * (len(self.specs) if self.counters else 0)]

    @cached_property
    def _kinds(self) -> dict[int, tuple[int, bool]]:
        """What tables must have in common to share a pool."""
        tables, specs = [*self.cached_tables, *self.counters.values()], self.all_specs
        return {table: (specs[table].dim, specs[table].is_hashed) for table in tables}

    @cached_property
    def layouts(self) -> list[RowLayout]:
        """Of each pool, from the widest down."""
        kinds = sorted(set(self._kinds.values()), reverse=True)
        return [RowLayout.of(dim, self.quantities, is_hashed) for dim, is_hashed in kinds]

    @cached_property
    def table_pools(self) -> list[int]:
        pools = {(layout.dim, layout.has_usage): p for p, layout in enumerate(self.layouts)}
        tables = range(len(self.all_specs))
        return [pools[self._kinds[t]] if t in self._kinds else NO_POOL for t in tables]

    @cached_property
    def demands(self) -> list[Demand]:
        rows: Counter[int] = Counter()
        for spec, pool in zip(self.all_specs, self.table_pools, strict=True):
            rows[pool] += spec.most_rows
        counted = [self.counters[t] for t in self.feature_table_map if t in self.counters]
        features = Counter(self.table_pools[t] for t in [*self.feature_table_map, *counted])
        return [
            Demand(rows[pool], max(features[pool], 1), slot_bytes(layout))
            for pool, layout in enumerate(self.layouts)
        ]

    def with_counters(self, table: int) -> list[int]:
        """That table and, if it has any, its counters."""
        return [table, self.counters[table]] if table in self.counters else [table]

    def layout_of(self, table: int) -> RowLayout:
        return self.layouts[self.table_pools[table]]

    def native_tables(self) -> _native.TablePools:
        return _native.TablePools([spec.rows for spec in self.all_specs], self.table_pools)

    def most_bytes(self) -> int:
        """Of a cache's slots, with those that a large batch overflows into."""
        pairs = zip(self.size.limits(self.demands), self.demands, strict=True)
        return sum(aligned(slots) * demand.slot_bytes for slots, demand in pairs)

    def limits_in_memory(self) -> list[int]:
        """The slots of a store in memory. It reserves their addresses, but takes no more pages."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return [min(each.rows, MAX_SLOTS, memory // each.slot_bytes) for each in self.demands]

    def make_memory_store(self) -> _native.MemoryStore:
        pools = []
        for layout, limit in zip(self.layouts, self.limits_in_memory(), strict=True):
            columns = [(0, *span) for span in layout.sizes_and_offsets()]
            pools.append(_native.MemoryPool(limit, layout.bytes, columns, layout.has_usage))
        return _native.MemoryStore(self.native_tables(), pools)
