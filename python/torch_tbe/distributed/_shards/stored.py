"""A rank's shards of a group of SSD tables. Its store spans all ids, and gets only its own."""

import json
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..._config.ids import keys_of
from ..._ranks import Ranks
from ..._storage.persistent import PersistentStore
from ..._storage.stored import StoredStorage
from ..._tables.table_set import TableSet
from ...serving._source import TablePart
from .._planning.groups import Group
from .._planning.placements import Placement, holders
from .commits import ShardStores
from .row_owners import RowOwners
from .shards import LocalShard, Shards
from .stored_values import StoredValues


class StoredShards(Shards):
    """``stores`` has those of all the module's groups, ``store`` among them."""

    def __init__(
        self,
        group: Group,
        placements: list[Placement],
        store: PersistentStore,
        stores: ShardStores,
        ranks: Ranks,
    ) -> None:
        self.stores = stores
        self.owners = RowOwners(placements, ranks)
        self.storage = StoredStorage(store, stores, self.owners.is_own if ranks.size > 1 else None)
        if ranks.size > 1:
            store.rows.tracker.gather = ranks.gather_numbers
        tables = TableSet(store.options, self.storage, store.clock)
        super().__init__(group, placements, ranks, tables)

    def own_ids(self, table: int) -> Iterator[Tensor]:
        """A reshard that was cut short may have left other ranks' rows here too."""
        for ids in self.storage.ids(table):
            yield ids[self.owners.is_own(table, ids)]

    def erase_rows_of_other_ranks(self, table: int) -> None:
        for each in self.with_counters(table):
            for others in [ids[~self.owners.is_own(each, ids)] for ids in self.storage.ids(each)]:
                self.storage.rows.erase(each, others)

    def with_counters(self, table: int) -> list[int]:
        """The store's tables that stand for this one."""
        return self.storage.cache.options.with_counters(table)

    def local_shard(self, table: int) -> LocalShard | None:
        if self.ranks.rank not in holders(self.placements[table], self.ranks.size):
            return None
        spec, (weights, *states) = self.storage.specs[table], self.storage.quantities
        views = {state.name: self.storage.view(table, state) for state in states}
        return LocalShard(
            range(spec.most_rows), range(spec.dim), self.storage.view(table, weights), views
        )

    def part(self, table: int) -> TablePart:
        owners = partial(self.owners.under, self.placements[table]) if self.ranks.size > 1 else None
        return TablePart(self.table_set, table, self.ranks.rank, owners=owners)

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        ids = keys_of(ids)
        is_own = self.owners.is_own(table, ids)
        self.table_set.set_weights(table, ids[is_own], vectors[is_own])

    def entries(self, table: int) -> dict[str, StoredValues]:
        tables = zip(("rows", "counters"), self.with_counters(table), strict=False)
        return {key: StoredValues(self, each, self.storage.store.moment()) for key, each in tables}

    def layout(self, table: int) -> str:
        return describe_stored(self.storage.store, table)


def describe_stored(store: PersistentStore, table: int) -> str:
    """All that gives one table's stored bytes their meaning, and its other rows their value."""
    layout = store.layout_of(table)
    del layout["table_names"]
    (shape,) = layout.pop("embedding_specs")
    return f"ssd {json.dumps({'shape': shape} | layout)}"
