"""Trained tables as an export reads them, wherever their rows lie."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native, _ops
from .._config.enums import SPARSE_TYPES
from .._config.ids import as_int64, ids_of
from .._config.quantity import PREV_ITER
from .._ranks import Ranks
from .._storage.stored import StoredStorage
from .._tables.table_set import TableSet
from ._image import HOST
from ._layers import union
from ._schema import ROW_TYPES, FirstRows, Schema, ServedTable
from ._writer import Contents


class TablePart:
    """What one rank has of a table; by default, all of it.

    A sharded table in memory has ``boxes``: the rows and the columns of each rank that has any. A
    sharded stored one has ``owners``, which gives the rank of each id.
    """

    def __init__(
        self,
        tables: TableSet,
        position: int,
        rank: int = 0,
        boxes: Mapping[int, tuple[range, range]] | None = None,
        owners: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.tables, self._position, self._rank, self._owners = tables, position, rank, owners
        self._spec = spec = tables.storage.specs[position]
        self.is_stored = isinstance(tables.storage, StoredStorage)
        self._boxes = boxes or {rank: (range(spec.most_rows), range(spec.dim))}
        self._rows, self.columns = self._boxes.get(rank, (range(0), range(0)))

    def describe(self, name: str | None) -> ServedTable:
        """With the shape of this part, and in its own precision."""
        storage, options, first_rows = self.tables.storage, self.tables.options, None
        precision = SPARSE_TYPES[options.weights_precision].value
        if isinstance(storage, StoredStorage) and not self._spec.is_hashed:
            own = storage.store.initializer
            key = as_int64(own.key(storage.store.options, self._position))
            first_rows = FirstRows(precision, key, own.lower, own.upper)
        rows, dim = self._spec.declared_rows, self._spec.dim
        return ServedTable(name, rows, dim, precision, self.is_stored, first_rows)

    def own_ids(self) -> Tensor:
        """Of the rows that this rank has any columns of, ascending."""
        if not self.is_stored:
            return torch.arange(self._rows.start, self._rows.stop, device=HOST)
        own = [torch.empty(0, dtype=torch.int64, device=HOST)]
        for ids in self.tables.storage.ids(self._position):
            own.append(ids if self._owners is None else ids[self._owners(ids) == self._rank])
        return union(own)

    def read_own(self, ids: Tensor) -> Tensor:
        """This rank's columns of these rows as a lookup would read them, in FP32 on the host."""
        tables, decay = self.tables, self.tables.pending_decay()
        if len(ids) == 0:
            return torch.empty(0, len(self.columns), dtype=torch.float32, device=HOST)
        quantities = [tables.options.weights, *([] if decay is None else [PREV_ITER])]
        rows, *last_updates = tables.storage.read(
            self._position, ids - self._rows.start, quantities
        )
        rows = rows.to(HOST if decay is None else decay.step.device, torch.float32)
        if decay is not None:
            _ops.apply_decay(rows, last_updates[0].to(rows.device), decay)
        return rows.cpu()

    def shares(self, ids: Tensor, ranks: int) -> dict[int, tuple[Tensor, range]]:
        """For each rank, a flag for each id whose row it has a part of, and that part's columns."""
        if self._owners is not None:
            owners = self._owners(ids)
            return {rank: (owners == rank, self.columns) for rank in range(ranks)}
        return {
            rank: ((ids >= rows.start) & (ids < rows.stop), columns)
            for rank, (rows, columns) in self._boxes.items()
        }


class Source(NamedTuple):
    """A module's tables. All ranks make the same calls on it, but for those that say otherwise."""

    schema: Schema
    parts: list[TablePart]
    ranks: Ranks

    @property
    def table_sets(self) -> list[TableSet]:
        """This is no collective."""
        return list(dict.fromkeys(part.tables for part in self.parts))

    def contents(self, table: int) -> Contents:
        if not self.parts[table].is_stored:
            return Contents(self.schema.tables[table].rows or 0)
        with self.ranks.together():
            own = self.parts[table].own_ids()
        return Contents(self.gather_ids(own))

    def gather_ids(self, own: Tensor) -> Tensor:
        """Those of all ranks, ascending as each rank's are."""
        return own if self.ranks.size == 1 else union(self.ranks.gather_parts(own))

    def read_packed(self, table: int, ids: Tensor, first_rank_only: bool = False) -> Tensor:
        """Whole rows, in the row type that the schema has. The other ranks may get none."""
        part, ranks, served = self.parts[table], self.ranks, self.schema.tables[table]
        if ranks.size == 1:
            return self._pack(table, ids, part.read_own(ids))
        with ranks.together():
            shares = part.shares(ids, ranks.size)
            own = part.read_own(
                ids[shares[ranks.rank][0]] if ranks.rank in shares else ids[:0]
            ).flatten()
        receivers = range(1 if first_rank_only else ranks.size)
        received = ranks.exchange_parts(
            [own if r in receivers else own[:0] for r in range(ranks.size)]
        )
        with ranks.together():
            rows = own.new_empty(len(ids) if ranks.rank in receivers else 0, served.dim)
            for rank, (has_row, columns) in shares.items() if len(rows) > 0 else []:
                rows[has_row, columns.start : columns.stop] = received[rank].view(-1, len(columns))
            return self._pack(table, ids, rows)

    def _pack(self, table: int, ids: Tensor, rows: Tensor) -> Tensor:
        served, rows = self.schema.tables[table], rows.contiguous()
        packed = rows.new_empty(len(rows), served.stride, dtype=torch.uint8)
        row_type = ROW_TYPES.index(served.dtype)
        misfit = _native.pack_rows(
            rows.data_ptr(), len(rows), served.dim, row_type, packed.data_ptr()
        )
        if misfit >= 0:
            row, column = divmod(misfit, served.dim)
            limit = torch.finfo(torch.bfloat16 if served.dtype == "bf16" else torch.float16).max
            raise ValueError(
                f"{self.schema.label(table)} has {float(rows[row, column]):g} in column {column} "
                f"of id {int(ids_of(ids[row]))}, which {served.dtype} cannot hold; allowed are "
                f"-{limit:g} to {limit:g}"
            )
        return packed
