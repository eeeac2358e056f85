"""Which rows have changed since each export of a module.

Each export takes a fingerprint of every row, and compares it with the one before. That costs a
pass over the tables, but nothing in a training step. And it sees every change, also one that no
kernel made: a write through a view, a load, global weight decay, or a row that has expired.
"""

import itertools
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._interrupts import uninterrupted
from ._layers import union, without
from ._source import Source, TablePart
from ._versions import START_ANEW, Since, Version
from ._writer import Contents, checksum_pieces

_GONE = 0  # the fingerprint of a row that was there once

# Rows that are gone are remembered until they outnumber both this and the table's rows.
_LEAST_GONE_ROWS = 1 << 20


class _Rows(NamedTuple):
    """One rank's part of a table. Ids ascend."""

    ids: Tensor
    fingerprints: Tensor
    changed_in: Tensor  # the number of the version in which each last differed
    columns: range

    @classmethod
    def of(cls, part: TablePart, number: int) -> "_Rows":
        ids, size = part.own_ids(), 4 * len(part.columns)
        sums = [
            checksum_pieces(part.read_own(some).contiguous(), size)
            for some in Contents(ids).pieces(len(part.columns))
        ]
        fingerprints = torch.cat([ids[:0], *sums]).bitwise_or_(1)  # so that none is _GONE
        return cls(ids, fingerprints, torch.full_like(ids, number, dtype=torch.int32), part.columns)

    def after(self, old: "_Rows", number: int) -> "_Rows":
        """With the history of ``old``. After a reshard, the rows that moved count as changed."""
        own = self
        if not torch.equal(self.ids, old.ids):
            ids = union([self.ids, old.ids])
            own, old = self.spread(ids, number), old.spread(ids, number)
        is_same = own.fingerprints == old.fingerprints
        if own.columns != old.columns:
            is_same &= own.fingerprints == _GONE
        return own._replace(changed_in=old.changed_in.where(is_same, number))

    def spread(self, ids: Tensor, number: int) -> "_Rows":
        positions = torch.searchsorted(ids, self.ids)
        fingerprints = torch.full_like(ids, _GONE).index_copy_(0, positions, self.fingerprints)
        changed_in = torch.full_like(ids, number, dtype=torch.int32)
        return _Rows(
            ids, fingerprints, changed_in.index_copy_(0, positions, self.changed_in), self.columns
        )

    def number_to_forget(self) -> int:
        """If too many rows are gone, the version up to which half of them went. Otherwise 0."""
        gone = self.changed_in[self.fingerprints == _GONE]
        is_too_many = len(gone) > max(len(self.ids) - len(gone), _LEAST_GONE_ROWS)
        return int(gone.median()) if is_too_many else 0

    def forgetting(self, number: int) -> "_Rows":
        is_kept = (self.fingerprints != _GONE) | (self.changed_in > number)
        ids, fingerprints, changed_in, columns = self
        return _Rows(ids[is_kept], fingerprints[is_kept], changed_in[is_kept], columns)


class ChangeLog:
    """Each rank has the fingerprints of its own rows, and all have the same versions."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self._rows: list[_Rows] = []
        self._versions: list[Version] = []  # all but those that were rolled back
        self._latest: Version | None = None
        self._oldest_number = 0  # of the versions whose changes are still known

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module trains on by itself, and so is another run."""
        return ChangeLog, ()

    def record(self, source: Source, step: int) -> Version:
        """The version that the tables have now: the latest one again, if nothing has changed."""
        ranks, latest = source.ranks, self._latest
        run, number = (ranks.draw_tag(), 0) if latest is None else (latest.run, latest.number + 1)
        clocks = [tables.clock for tables in source.table_sets]
        with ranks.together():
            rows = [_Rows.of(part, number) for part in source.parts]
            for table, old in enumerate(self._rows):
                rows[table] = rows[table].after(old, number)
            has_changed = any(bool((each.changed_in == number).any()) for each in rows)
            to_forget = max(each.number_to_forget() for each in rows)
            # The module's step is the highest of its groups', and so is the one it went back to.
            lowest = max(int(c.step) if c.lowest_jump is None else c.lowest_jump for c in clocks)
        of_ranks = ranks.gather_counts([has_changed, to_forget, lowest])
        any_changed, to_forget, lowest = of_ranks.amax(0).tolist()
        versions = [each for each in self._versions if each.step <= min(lowest, step)]
        is_latest = latest is not None and latest.step == step and versions[-1:] == [latest]
        if any_changed or not is_latest:
            versions.append(Version(run, number, step))
        oldest = max(self._oldest_number, min(to_forget, number - 1))
        if oldest > self._oldest_number:
            with ranks.together():
                rows = [each.forgetting(oldest) for each in rows]
        with uninterrupted():
            self._rows, self._versions, self._latest = rows, versions, versions[-1]
            self._oldest_number = oldest
            for clock in clocks:
                clock.lowest_jump = None
        return versions[-1]

    def since(self, start: Version | int) -> tuple[Since, int]:
        """The copies that changes since a version or a step fit, and the number to compare with.

        A step at which nothing was exported compares with the export before it, if there is one.
        """
        versions = self._versions
        if isinstance(start, int):
            first = next(each for each in versions if each.step >= start)
            before = [each.number for each in versions if each.step < start]
            step, base = start, first.number if first.step == start else max(before, default=-1)
        elif start.run != versions[-1].run:
            raise ValueError(f"since is a version of another run than this module; {START_ANEW}")
        elif start not in versions:
            raise ValueError(
                f"since is a version from a part of the run that was rolled back; {START_ANEW}"
            )
        else:
            first, step, base = start, start.step, start.number
        if first.number < self._oldest_number:
            raise ValueError(
                f"since is at step {step}, and more rows have gone since then than the tables "
                f"have, so they are no longer known; {START_ANEW}"
            )
        numbers = itertools.pairwise([-1, *(each.number for each in versions)])
        rolled_back = [[low + 1, high - 1] for low, high in numbers if high > low + 1]
        return Since(first.run, first.number, versions[-1].number, step, rolled_back), base

    def changes(self, source: Source, table: int, number: int) -> Contents:
        """The rows that differ from those of the version with that number."""
        rows = self._rows[table]
        has_changed, is_gone = rows.changed_in > number, rows.fingerprints == _GONE
        changed = source.gather_ids(rows.ids[has_changed & ~is_gone])
        # A row that has moved to another rank is gone from this one.
        return Contents(
            changed, without(source.gather_ids(rows.ids[has_changed & is_gone]), changed)
        )
