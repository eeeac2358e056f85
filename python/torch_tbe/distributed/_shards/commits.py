"""How the stores of all groups and ranks commit as one, and find that commit again.

Each store keeps its last commit until all have written the next. So whenever a rank dies, there is
a commit that every store has, and opening goes back to the newest such one.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._ranks import Ranks
from ..._storage.persistent import PersistentStore
from ..._storage.store_group import Flush, StoreGroup
from .._planning.placements import Placement, holders


class Stamp(NamedTuple):
    """What each store's record says of a commit. All ranks write the same."""

    tag: str  # equal in all stores that took part, and in no other commit
    number: int  # greater than that of the commits before it
    group: str  # identifies this group's stores for as long as they exist
    members: list[str]  # the groups that took part
    holders: dict[str, list[int]]  # per table, the ranks that its ids are hashed to
    is_first: bool = False  # the group's stores were new, so they hold nothing
    has_copies: bool = False  # a reshard made it, so a store may have rows that belong elsewhere

    @classmethod
    def of_version_1(cls, step: int, holders: dict[str, list[int]]) -> "Stamp":
        """Such a directory has one commit, and its header has the holders."""
        return cls(f"step {step}", 0, _digest(list(holders)), [], holders)

    @classmethod
    def of_new_group(cls, group: str, tables: Sequence[str]) -> "Stamp":
        """Stands for the commit before the first."""
        return cls("", 0, group, [], {name: [] for name in tables})


def choose_commits(found: Sequence[Sequence[Stamp]]) -> list[Stamp | None]:
    """For each group, one of the commits that all its ranks have, which are listed newest first.

    Groups may also be opened apart. So a commit counts unless a member that is here lacks it, and
    has not gone past it either.
    """
    by_group = {stamps[0].group: stamps for stamps in found}

    def is_complete(stamp: Stamp) -> bool:
        return all(
            stamps[-1].number >= stamp.number or any(each.tag == stamp.tag for each in stamps)
            for member in stamp.members
            if (stamps := by_group.get(member))
        )

    return [next(filter(is_complete, stamps), None) for stamps in found]


class ShardStores(StoreGroup):
    """A rank's stores of one sharded module. ``shard`` of each one on disk is a ``Stamp``."""

    def __init__(self, stores: Sequence[PersistentStore], ranks: Ranks, opening: str) -> None:
        self._ranks = ranks
        self._opening = opening  # a tag that was drawn when they were opened
        super().__init__(stores)

    def begin_flush(
        self,
        plan: Mapping[str, Placement] | None = None,
        new_stores: Sequence[PersistentStore] = (),
    ) -> Flush:
        """All ranks call it. With ``plan``, the stores must hold their rows under that plan."""
        return self._flush(self._ranks.draw_tag(), plan, new_stores)

    def require_same_steps(self) -> None:
        """An update that failed on one rank alone has left a mixture, which is not to be kept."""
        steps = [f"step {int(store.clock.step)}" for store in self.stores]
        self._ranks.require_same("the steps of their SSD tables", steps)

    def _flush(
        self,
        tag: str,
        plan: Mapping[str, Placement] | None = None,
        new_stores: Sequence[PersistentStore] = (),
    ) -> Flush:
        last = {store: Stamp(**store.shard) for store in self.stores if store.shard is not None}
        number = 1 + max((stamp.number for stamp in last.values()), default=0)
        members = [stamp.group for stamp in last.values()]
        stamps: dict[PersistentStore, dict[str, Any]] = {}
        for store, stamp in last.items():
            ranks = stamp.holders
            if plan is not None:
                ranks = {name: list(holders(plan[name], self._ranks.size)) for name in ranks}
            is_first, has_copies = store in new_stores, ranks != stamp.holders
            stamps[store] = Stamp(
                tag, number, stamp.group, members, ranks, is_first, has_copies
            )._asdict()
        return Flush(self.stores, stamps)

    def _flush_before_closing(self, is_dropped: bool) -> None:
        """It needs no other rank, which may be gone, and so it keeps the commit before it.

        Ranks come to the same tag if they end in the same way, at the same step and after the same
        commit. One that never reached the ``close()`` of the others has not made the same calls.
        """
        moments = [(store.shard, int(store.clock.step)) for store in self.stores]
        flush = self._flush(_digest([self._opening, moments, is_dropped]))
        flush.write()
        if self._ranks.size == 1:
            flush.confirm()

    def _may_have_changed(self) -> bool:
        """Another rank may have written to its rows, and that counts only if this one commits."""
        return self._ranks.size > 1 or super()._may_have_changed()


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
