"""A rank's shards of a group of SSD tables. Its store spans all ids, and gets only its own."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from ..._config.specs import TableSpec
from ..._storage.clock import Clock
from ..._storage.module_tensors import ModuleTensors
from ..._storage.stored import StoredStorage
from ..._tables.table_set import TableSet
from .._planning.groups import Group
from .._planning.placements import Placement, RowWise, holders
from .._ranks import Ranks
from .directory import Directory, Holders, directories
from .row_owners import RowOwners
from .shards import LocalShard, Shards
from .stored_values import StoredValues


class StoredShards(Shards):
    def __init__(
        self, group: Group, placements: list[Placement], ranks: Ranks, directory: Directory | None
    ) -> None:
        self._directory = directory
        self.owners = RowOwners(placements, ranks)
        options, store_options = group.options_of_shards(ranks.size), group.store_options
        assert store_options is not None
        if directory is not None:
            directory.make_rank_folder()
            store_options = replace(store_options, directory=str(directory.store))
        clock = Clock(ModuleTensors({}, {}), options.learning_rate, ranks.device)
        self.storage = StoredStorage(
            [TableSpec(table.rows, table.dim) for table in group.tables],
            options,
            store_options,
            clock,
            # If one rank committed at its exit and another failed, the directory would not open.
            commits_when_dropped=ranks.size == 1,
            holds=self.owners.is_own if ranks.size > 1 else None,
        )
        super().__init__(group, placements, ranks, TableSet(options, self.storage, clock))

    def _failing_together(self) -> contextlib.AbstractContextManager[None]:
        return self.ranks.together()

    def record(self, placements: Sequence[Placement]) -> None:
        """Notes on disk that the last flush has all of this rank's rows under ``placements``."""
        if self._directory is not None:
            ranks = [list(holders(placement, self.ranks.size)) for placement in placements]
            self._directory.write(dict(zip(self.group.names, ranks, strict=True)))

    def own_ids(self, table: int) -> Iterator[Tensor]:
        """A reshard that was cut short may have left other ranks' rows here too."""
        for ids in self.storage.ids(table):
            yield ids[self.owners.is_own(table, ids)]

    def erase_rows_of_other_ranks(self, table: int) -> None:
        for others in [ids[~self.owners.is_own(table, ids)] for ids in self.storage.ids(table)]:
            self.storage.store.erase(table, others)

    def local_shard(self, table: int) -> LocalShard | None:
        if self.ranks.rank not in holders(self.placements[table], self.ranks.size):
            return None
        tables, (rows, dim, *_) = self.table_set, self.storage.specs[table]
        weights = tables.views(tables.options.weights)[table]
        return LocalShard(range(rows), range(dim), weights, tables.state_views()[table])

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        is_own = self.owners.is_own(table, ids)
        self.table_set.set_weights(table, ids[is_own], vectors[is_own])

    def entries(self, table: int) -> dict[str, StoredValues]:
        return {"rows": StoredValues(self, table, self.storage.moment())}

    def layout(self, table: int) -> str:
        return describe_stored(self.storage, table)


def describe_stored(storage: StoredStorage, table: int) -> str:
    """All that gives one table's stored bytes their meaning, and its other rows their value."""
    layout = storage.describe_layout()
    del layout["table_names"]
    shape = layout.pop("embedding_specs")[table]
    return f"ssd {json.dumps({'shape': shape} | layout)}"


def open_stored(
    groups: Sequence[Group], plan: Mapping[str, Placement], ranks: Ranks, seed: int
) -> list[StoredShards]:
    """Tables that exist open under the plan that they were left in. All ranks call it."""
    with ranks.together():
        places = directories(groups, ranks)
        records = [
            None if at is None else at.read(group.names)
            for group, at in zip(groups, places, strict=True)
        ]
    ranks.require_same("what their SSD directories record", list(map(str, records)))

    opened: list[StoredShards] = []
    with contextlib.ExitStack() as unless_all_open:
        with ranks.together():
            for group, directory, record in zip(groups, places, records, strict=True):
                placements = [_placement(name, plan, record, ranks.size) for name in group.names]
                if directory is not None and record is None:
                    unless_all_open.callback(directory.remove)
                opened.append(shards := StoredShards(group, placements, ranks, directory))
                unless_all_open.callback(shards.storage.close, flush=False)
                if record is None:
                    shards.table_set.clock.seed.fill_(seed)
                    shards.storage.flush()
                    shards.record(placements)
        layouts = [s.layout(table) for s in opened for table in range(len(s.placements))]
        ranks.require_same("their SSD tables", layouts)
        steps = [f"{s.group.names} at step {s.table_set.get_step()}" for s in opened]
        ranks.require_same("the last flush of their SSD directories", steps)
        unless_all_open.pop_all()
    return opened


def _placement(
    name: str, plan: Mapping[str, Placement], record: Holders | None, world_size: int
) -> Placement:
    if record is None or record[name] == list(holders(plan[name], world_size)):
        return plan[name]
    return RowWise(tuple(record[name]))
