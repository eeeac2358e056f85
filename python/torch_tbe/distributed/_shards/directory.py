"""Where a rank keeps its SSD tables, and the record of which rows belong there."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ... import _native
from .._planning.groups import Group
from .._ranks import Ranks

FORMAT_VERSION = 1

Holders = Mapping[str, Sequence[int]]  # per table, the ranks that its ids are hashed to


class Directory:
    """One rank's store, and a record of which ids belong in it.

    Without the record, a row that another rank holds would look like a new one.
    """

    def __init__(self, root: Path, number: int, ranks: Ranks) -> None:
        self.root = root
        self.store = root / f"rank_{ranks.rank}" / f"group_{number}"
        self._record = self.store.with_suffix(".json")
        self._header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "world_size": ranks.size,
            "rank": ranks.rank,
        }

    def read(self, tables: list[str]) -> Holders | None:
        """What the rows were stored under; ``None`` if nothing has been stored."""
        if not (self._record.exists() or self.store.exists()):
            used = [] if self.store.parent.exists() else sorted(self.root.glob("*"))
            if found := [path.name for path in used if path.name != "lost+found"]:
                raise ValueError(
                    f"{self.root} holds {found[0]}, but no {self.store.parent.name}; it must be "
                    "empty, or have been written by the same ranks"
                )
            return None
        if not (self._record.exists() and self.store.exists()):
            raise ValueError(f"one of {self.store} and {self._record.name} is missing")
        record = json.loads(self._record.read_text())
        for name, own in self._header.items():
            if record.get(name) != own:
                raise ValueError(
                    f"{self._record} has {name} {record.get(name)}, but this process {own}; "
                    "load a checkpoint into a new directory instead"
                )
        holders: Holders = record["tables"]
        if list(holders) != tables:
            raise ValueError(f"{self.store} holds the tables {list(holders)}, not {tables}")
        return holders

    def make_rank_folder(self) -> None:
        """If a power cut lost this folder, the root would pass for a new one."""
        _native.create_durably(os.fsencode(self.store.parent))

    def remove(self) -> None:
        """Undoes the making of a new store."""
        shutil.rmtree(self.store, ignore_errors=True)
        self._record.unlink(missing_ok=True)

    def write(self, holders: Holders) -> None:
        """Replaces the record at once."""
        text = json.dumps(self._header | {"tables": holders})
        _native.replace_durably(os.fsencode(self._record), text)


def directories(groups: Sequence[Group], ranks: Ranks) -> list[Directory | None]:
    """Groups may share a root. One whose store is in memory has no directory."""
    result: list[Directory | None] = []
    for group in groups:
        if group.store_options is None or (root := group.store_options.directory) is None:
            result.append(None)
        else:
            number = sum(other is not None and other.root == Path(root) for other in result)
            result.append(Directory(Path(root), number, ranks))
    return result
