"""Where a rank keeps its SSD tables, and the header that says whose they are."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ... import _native
from ..._config.entries import require_version
from ..._ranks import Ranks
from .._planning.groups import Group

FORMAT_VERSION = 2


class Directory:
    """One rank's store of one group. Its header is written once all ranks have made theirs."""

    def __init__(self, root: Path, number: int, tables: list[str], ranks: Ranks) -> None:
        self.root = root
        self.store = root / f"rank_{ranks.rank}" / f"group_{number}"
        self.header = self.store.with_suffix(".json")
        self._tables = tables
        self._place = {"world_size": ranks.size, "rank": ranks.rank}

    def read_header(self) -> dict[str, Any] | None:
        """Raises unless the directory is new, or was written by this rank for these tables."""
        if not self.header.exists():
            self._refuse_other_files()
            return None
        if not self.store.exists():
            raise ValueError(f"{self.store} is missing")
        try:
            header: dict[str, Any] = json.loads(self.header.read_bytes())
            version, tables = header["format_version"], list(header["tables"])
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"{self.header} is damaged: {error!r}") from None
        require_version(str(self.header), version, FORMAT_VERSION)
        for name, own in self._place.items():
            if header.get(name) != own:
                raise ValueError(
                    f"{self.header} has {name} {header.get(name)}, but this process {own}; "
                    "load a checkpoint into a new directory instead"
                )
        if tables != self._tables:
            raise ValueError(f"{self.store} holds the tables {tables}, not {self._tables}")
        return header

    def _refuse_other_files(self) -> None:
        allowed = {"lost+found", *(f"rank_{rank}" for rank in range(self._place["world_size"]))}
        used = [] if self.store.parent.exists() else sorted(self.root.glob("*"))
        if found := [path.name for path in used if path.name not in allowed]:
            raise ValueError(
                f"{self.root} holds {found[0]}, but no {self.store.parent.name}; it must be "
                "empty, or have been written by the same ranks"
            )

    def write_header(self) -> None:
        header = {"format_version": FORMAT_VERSION, **self._place, "tables": self._tables}
        _native.replace_durably(os.fsencode(self.header), json.dumps(header))

    def remove(self) -> None:
        """Undoes the making of a new store."""
        self.header.unlink(missing_ok=True)
        shutil.rmtree(self.store, ignore_errors=True)


def directories(groups: Sequence[Group], ranks: Ranks) -> list[Directory | None]:
    """Groups may share a root. One whose store is in memory has no directory."""
    result: list[Directory | None] = []
    for group in groups:
        if group.store_options is None or (root := group.store_options.directory) is None:
            result.append(None)
        else:
            number = sum(other is not None and other.root == Path(root) for other in result)
            result.append(Directory(Path(root), number, group.names, ranks))
    return result
