"""Opens a rank's SSD tables at the newest commit that all groups and ranks have."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ... import _native
from ..._config import checks
from ..._interrupts import interruptible_at_checks
from ..._ranks import Ranks
from ..._storage.clock import Clock
from ..._storage.module_tensors import ModuleTensors
from ..._storage.persistent import PersistentStore, require_storable
from ..._storage.record import Record
from ..._storage.store import open_store
from ..._tables.transaction import Transaction
from .._planning.groups import Group
from .._planning.placements import Placement, RowWise, holders
from .commits import ShardStores, Stamp, choose_commits
from .directory import Directory, directories
from .stored import StoredShards


class _Found:
    """What this rank has on disk of one group. Finding it changes no commit."""

    def __init__(self, directory: Directory, unless_opened: contextlib.ExitStack) -> None:
        self.directory = directory
        self.header = directory.read_header()
        self.native: _native.Store | None = None
        self.commits: dict[int, tuple[Stamp, int]] = {}  # by number, newest first; with the step
        self.steps: list[list[int]] = []  # of each rank's commits
        if not directory.store.exists():
            return
        self.native = open_store(str(directory.store))
        unless_opened.callback(self.native.close)
        for number in self.native.commits():
            try:
                record = Record.decode(self.native.go_to(number), str(directory.store))
            except OSError:
                if not self.commits:
                    raise
                continue  # An earlier one is needed only if another store lacks the newest.
            step = record.progress.step
            if record.shard is not None:
                self.commits[number] = Stamp(**record.shard), step
            elif self.header is None or self.header["format_version"] != 1:
                raise ValueError(f"{directory.store} is no part of a sharded directory")
            else:
                self.commits[number] = Stamp.of_version_1(step, self.header["tables"]), step
                break  # Version 1 may have left parts of an earlier one.

    def number_of(self, stamp: Stamp) -> int:
        return next(number for number, (own, _) in self.commits.items() if own == stamp)

    def common_commits(self, ranks: Ranks) -> list[Stamp]:
        """Those that all ranks have; none if the group is new. All ranks call it."""
        headers, commits = zip(
            *ranks.gather_values([self.header is not None, list(self.commits.values())]),
            strict=True,
        )
        self.steps = [[step for _, step in of_rank] for of_rank in commits]
        stamps = [[Stamp(*stamp) for stamp, _ in of_rank] for of_rank in commits]
        if not all(headers):
            if all(stamp.is_first for of_rank in stamps for stamp in of_rank):
                return []
            lost = f"rank_{headers.index(False)}/{self.directory.header.name}"
            raise ValueError(
                f"the tables in {self.directory.root} are incomplete: {lost} is missing"
            )
        common = [stamp for stamp in stamps[0] if all(stamp in other for other in stamps)]
        if not common:
            raise self._nothing_in_common("its ranks")
        return common

    def accept(self, chosen: Stamp | None) -> Stamp:
        if chosen is None:
            raise self._nothing_in_common("the module's groups")
        step = self.commits[self.number_of(chosen)][1]
        if any(newest != step for newest, *_ in self.steps):
            checks.warn(
                f"{self.directory.store} goes back to step {step}, since not all ranks and groups "
                f"completed a later flush; by rank, its flushes are at the steps {self.steps}"
            )
        return chosen

    def _nothing_in_common(self, parts: str) -> ValueError:
        return ValueError(
            f"{self.directory.store} cannot be opened, since {parts} have no flush in common; by "
            f"rank, its own are at the steps {self.steps}. Load a checkpoint into a new directory"
        )


def open_stored(
    groups: Sequence[Group], plan: Mapping[str, Placement], ranks: Ranks, seed: int
) -> list[StoredShards]:
    """Tables that exist open under the plan that they were left in. All ranks call it."""
    if not groups:
        return []
    with interruptible_at_checks(), contextlib.ExitStack() as unless_opened:
        with ranks.together():
            places = enumerate(directories(groups, ranks))
            found = {g: _Found(at, unless_opened) for g, at in places if at is not None}
        ranks.require_same("which tables are on disk", [str(list(found))])
        common = {g: each for g in found if (each := found[g].common_commits(ranks))}
        choices = zip(common, choose_commits(list(common.values())), strict=True)
        chosen = {g: found[g].accept(stamp) for g, stamp in choices}

        opening, stores, placements = ranks.draw_tag(), [], []
        with ranks.together():
            for g, group in enumerate(groups):
                stamp = chosen.get(g)
                stores.append(_open(group, found.get(g), stamp, ranks, unless_opened))
                placements.append([_placement(n, plan, stamp, ranks.size) for n in group.names])
                if stamp is None:
                    stores[g].clock.seed.fill_(seed)
                if g in found:
                    stamp = stamp or Stamp.of_new_group(f"{opening}.{g}", group.names)
                    stores[g].shard = stamp._asdict()
        together = ShardStores(stores, ranks, opening)
        unless_opened.callback(together.close, flush=False)
        opened = [
            StoredShards(*each, together, ranks)
            for each in zip(groups, placements, stores, strict=True)
        ]
        layouts = [s.layout(table) for s in opened for table in range(len(s.placements))]
        ranks.require_same("their SSD tables", layouts)

        for g, stamp in chosen.items():
            stores[g].keep_only(found[g].number_of(stamp))
        if with_copies := [opened[g] for g, stamp in chosen.items() if stamp.has_copies]:
            with ranks.together():  # They would count among the rows of a hashed table.
                for shards in with_copies:
                    for table in (t for t, spec in enumerate(shards.group.specs) if spec.is_hashed):
                        shards.erase_rows_of_other_ranks(table)
        if new := [g for g in found if g not in chosen]:
            _commit_new_groups(opened, [stores[g] for g in new], together, ranks)
            with ranks.together():
                for g in new:
                    found[g].directory.write_header()
        unless_opened.pop_all()
    return opened


def _open(
    group: Group,
    found: _Found | None,
    stamp: Stamp | None,
    ranks: Ranks,
    unless_opened: contextlib.ExitStack,
) -> PersistentStore:
    options, store_options = group.options_of_shards(), group.store_options
    assert store_options is not None
    require_storable(options)
    native, commit = None, None
    if found is not None:
        store_options = replace(store_options, directory=str(found.directory.store))
        native = found.native
        # A new group may have the empty commit of an opening that was cut short.
        commit = next(iter(found.commits), None) if stamp is None else found.number_of(stamp)
        if native is None:
            unless_opened.callback(found.directory.remove)
            native = open_store(str(found.directory.store))
            unless_opened.callback(native.close)
    clock = Clock(ModuleTensors({}, {}), options, ranks.device)
    return PersistentStore(
        group.specs, group.retentions, options, store_options, clock, native, commit
    )


def _commit_new_groups(
    opened: Sequence[StoredShards], new: list[PersistentStore], stores: ShardStores, ranks: Ranks
) -> None:
    plan = {n: at for s in opened for n, at in zip(s.group.names, s.placements, strict=True)}
    with Transaction(ranks) as transaction:
        transaction.flush(stores.begin_flush(plan, new))


def _placement(
    name: str, plan: Mapping[str, Placement], stamp: Stamp | None, world_size: int
) -> Placement:
    if stamp is None or stamp.holders[name] == list(holders(plan[name], world_size)):
        return plan[name]
    return RowWise(tuple(stamp.holders[name]))
