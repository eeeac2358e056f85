"""Admission, expiry and the cap of hashed tables. src/cache/usage_tracker.h does the work."""

from collections.abc import Callable, Collection
from typing import Any

from .. import _native
from .._config.retention import Retention
from .pools import CacheOptions

# What a commit keeps: for each hashed table and table of counters, its census as JSON.
SavedCensuses = dict[str, dict[str, Any]]

_NO_COUNTERS = -1


def _alone(numbers: list[int]) -> list[list[int]]:
    return [numbers]


class Tracker:
    """Use it within the ``with`` of the store's cache."""

    def __init__(self, options: CacheOptions, store: _native.Store) -> None:
        self._options = options
        pairs = enumerate(zip(options.specs, options.retentions, strict=True))
        hashed = {table: retention for table, (spec, retention) in pairs if spec.is_hashed}
        counters = {own: hashed[table].of_counters() for table, own in options.counters.items()}
        self.retentions: dict[int, Retention] = hashed | counters
        # Gives each rank's numbers. Sharded tables replace it, since a cap holds over all ranks.
        self.gather: Callable[[list[int]], list[list[int]]] = _alone
        tables = range(len(options.all_specs))
        self.native = _native.UsageTracker([self._native_retention(t) for t in tables], store)

    def _native_retention(self, table: int) -> _native.Retention | None:
        if (own := self.retentions.get(table)) is None:
            return None
        counters = self._options.counters.get(table, _NO_COUNTERS)
        return _native.Retention(own.admit_after, own.expire_after, own.max_rows, counters)

    def count_step(
        self,
        slots: _native.RowSlots,
        leases: list[tuple[_native.Lease, list[int]]],
        frozen: Collection[int],
    ) -> None:
        """Each lease comes with a flag for each table that it has trained."""
        self.native.count_step(slots, leases, list(frozen), self.gather)

    def censuses(self) -> list[_native.Census]:
        return [self.native.census(table) for table in range(len(self._options.all_specs))]

    def censuses_of(
        self, store: _native.Store, step: int, saved: SavedCensuses | None
    ) -> list[_native.Census]:
        """Of a store that was committed with ``saved`` or, without that, filled with rows anew.

        A table is read whole if it is new, or has been given its first ``expire_after`` or cap.
        """
        result = [_native.Census(0, 0, {})] * len(self._options.all_specs)
        for table, retention in self.retentions.items():
            own = None if saved is None else saved.get(str(table))
            if saved is not None and own is None:  # counters from before a run without admission
                result[table] = _native.Census((step + 1) * _native.STAMPS_PER_STEP - 1, 0, {})
            elif own is None or (retention.forgets and own["rows"] > 0 and not own["by_stamp"]):
                row_bytes, horizon = (
                    self._options.layout_of(table).bytes,
                    own["horizon"] if own else 0,
                )
                result[table] = _native.Census.take(store, table, row_bytes, horizon)
            else:
                result[table] = _native.Census(own["horizon"], own["rows"], dict(own["by_stamp"]))
        return result

    def to_save(self, censuses: list[_native.Census]) -> SavedCensuses:
        return {
            str(table): {
                "horizon": censuses[table].horizon,
                "rows": censuses[table].rows,
                "by_stamp": list(censuses[table].by_stamp.items()) if retention.forgets else [],
            }
            for table, retention in self.retentions.items()
        }
