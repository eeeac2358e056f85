"""Reads parts of a checkpoint, on one rank by itself."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._config import checks
from ..._config.entries import VERSION_KEY, Entries
from ..._ranks import Ranks
from ..._tables.transaction import Transaction
from .._shards import state_dict
from .._values import ShardedValues
from . import per_rank


def plain_name(name: str) -> str:
    """Without the step that ``torch.compile`` adds to the path of a module."""
    return name.replace("._orig_mod.", ".")


def _is_per_row_state(value: object) -> bool:
    """Its shape depends on the number of column shards."""
    return isinstance(value, ShardedValues) and value.summarises is not None


class Reader:
    def __init__(self, directory: str | os.PathLike[str], ranks: Ranks | None = None) -> None:
        from .parts import Parts  # slow to import

        self.directory = Path(checks.local_path(directory, "directory"))
        self._parts = Parts(self.directory)
        self._stored_names: dict[str, str] = {}
        self._other_world_sizes: dict[str, int] = {}  # of entries that differ by rank
        place = (0, 1) if ranks is None else (ranks.rank, ranks.size)
        for stored in self._parts.saved:
            if (parts := per_rank.parse(stored)) is None:
                self._stored_names.setdefault(plain_name(stored), stored)
            elif parts[1:] == place:
                self._stored_names[plain_name(parts[0])] = stored
            elif parts[2] != place[1]:
                self._other_world_sizes[plain_name(parts[0])] = parts[2]
        self._saved = {name: self._parts.saved[at] for name, at in self._stored_names.items()}

    def close(self) -> None:
        self._parts.close()

    def __contains__(self, name: str) -> bool:
        if name not in self._saved and name in self._other_world_sizes:
            raise ValueError(
                f"{name} differed by rank when {self._other_world_sizes[name]} ranks saved it, so "
                "it loads only on as many; leave it out of state"
            )
        return name in self._saved

    def names_under(self, prefix: str) -> list[str]:
        names = self._saved | self._other_world_sizes
        return [name for name in names if name.startswith(prefix) and name in self]

    def blank(self, name: str) -> Tensor | None:
        """A value that ``load`` can fill or replace."""
        if not hasattr(saved := self._saved[name], "size"):
            return None
        return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")

    def shape(self, name: str) -> list[int]:
        return list(getattr(self._saved[name], "size", []))

    def require(self, name: str, value: object) -> None:
        """Raises ValueError unless ``load`` can fill ``value``."""
        if name not in self:
            raise ValueError(f"the checkpoint in {self.directory} has no {name!r}")
        if isinstance(value, Tensor):
            found, own = self.shape(name), list(value.shape)
            axes = 1 if _is_per_row_state(value) else None
            if found[:axes] != own[:axes]:
                raise ValueError(f"{name} has shape {found} in the checkpoint, but here {own}")
            self.require_whole(name)

    def require_whole(self, name: str) -> None:
        """Torch would leave the missing part as it is."""
        if chunks := getattr(self._saved.get(name), "chunks", None):
            found, size = sum(math.prod(each.sizes) for each in chunks), math.prod(self.shape(name))
            if found < size:
                raise ValueError(
                    f"the checkpoint in {self.directory} has only {found} of the {size} values of "
                    f"{name}; every rank must take part in saving"
                )

    def load(self, entries: dict[str, Any]) -> None:
        """Fills the tensors, and replaces the other values. An error may leave some filled."""
        stored = {self._stored_names.get(name, name): name for name in entries}
        values = self._parts.load({at: entries[name] for at, name in stored.items()})
        entries |= {stored[at]: value for at, value in values.items()}

    def prepare(self, tensors: Mapping[str, Any], transaction: Transaction) -> None:
        """Checks all that these tensors need, and has the transaction fill them."""
        in_place = {}
        for name, tensor in tensors.items():
            if _is_per_row_state(tensor) and tensor.shape != self._saved[name].size:
                transaction.copy(tensor.local, self._from_other_column_shards(name, tensor))
            else:
                in_place[self._stored_names[name]] = tensor
        transaction.on_commit(self._parts.check(in_place))

    def last_updates(self, name: str, rows: int, dim: int) -> Tensor:
        """``prev_iter`` of a whole table, in however many column shards it was saved."""
        state = ShardedValues([rows], torch.empty(rows, dtype=torch.int64, device="cpu"), [0])
        state.summarises = range(dim), dim
        self.require(name, state)
        return self._from_other_column_shards(name, state)

    def _from_other_column_shards(self, name: str, state: ShardedValues) -> Tensor:
        shape = self._saved[name].size
        saved = state.local.new_empty((len(state.local), *shape[1:]))
        self.load({name: ShardedValues(shape, saved, [state.corner[0], 0][: len(shape)])})
        return state.from_column_shards(saved if saved.dim() == 2 else saved[:, None])

    def records(self, name: str, share: int, shares: int) -> Iterator[Tensor]:
        """One share of an SSD table's records. A table without rows has no entry."""
        for chunk in self._saved[name].chunks[share::shares] if name in self else []:
            records = torch.empty(chunk.sizes, dtype=torch.uint8, device="cpu")
            self.load({name: ShardedValues(self._saved[name].size, records, list(chunk.offsets))})
            yield records

    def table_headers(self, tables: Sequence[str], prefix: str) -> tuple[list[str], Entries]:
        """What each table's keys begin with, and its small entries."""
        versions = [n for n in self._saved if n.endswith(VERSION_KEY)]
        start = f"{prefix.removesuffix('.')}." if prefix else ""
        modules = [n.removesuffix(VERSION_KEY) for n in versions if n.startswith(start)]
        starts = []
        headers: dict[str, Any] = {}
        for table in tables:
            own = f"{state_dict.TABLES_KEY}.{table}."
            found = [m for m in modules if m + own + state_dict.LAYOUT_KEY in self._saved]
            if len(found) != 1:
                raise ValueError(
                    f"{len(found)} sharded modules in {self.directory} match prefix={prefix!r} "
                    f"and have a table {table!r}; there must be one"
                )
            starts.append(found[0] + own)
            keys = [state_dict.LAYOUT_KEY, *state_dict.PROGRESS_TYPES]
            for name in [found[0] + VERSION_KEY, *(starts[-1] + key for key in keys)]:
                if name in self._saved:
                    headers[name] = self.blank(name)
        self.load(headers)
        for name in headers.keys() & versions:
            state_dict.require_own_version(headers[name].item())
        return starts, Entries(headers)
