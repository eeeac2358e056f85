"""The methods that every module has for its hashed tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._config import checks
from .._config.ids import keys_of, tensor_of
from .._config.specs import MAX_STORED_ROWS
from .._interop.pack_bags import as_ids
from .._interrupts import uninterrupted
from .._ranks import Ranks
from .._storage.usage import Usage, most_counted

TableKey = str | int


class HashedTableMethods:
    """With sharded tables, all ranks call each method. Their ids may differ."""

    _ranks: Ranks

    def _hashed_tables(self) -> Mapping[TableKey, Usage]:
        """Under each key that names one."""
        raise NotImplementedError

    def num_rows(self, table: TableKey | None = None) -> int:
        """How many rows a hashed table has. It reads none of them.

        Args:
            table: Its name or, in the SSD module, its position. It may be left out if only one
                table is hashed.
        """
        usage = self._usage(table, "num_rows")
        with self._ranks.together():
            own = torch.tensor([usage.num_rows()], device="cpu")
        return int(sum(self._ranks.gather_parts(own)))

    def counts(self, ids: Any, table: TableKey | None = None) -> Tensor:
        """How often each id has been seen in training, before its admission too; 0 if it is gone.

        Args:
            ids: A tensor, an array or lists.
            table: As for ``num_rows``.

        Shape:
            That of ``ids``, as int64 on the host.
        """
        return self._counts_and_steps(ids, table)[..., 0].contiguous()

    def last_seen(self, ids: Any, table: TableKey | None = None) -> Tensor:
        """The last step that has seen each id, where the first is 1; -1 if the id is gone.

        Args:
            ids, table: As for ``counts``.

        Shape:
            That of ``ids``, as int64 on the host.
        """
        return self._counts_and_steps(ids, table)[..., 1].contiguous()

    def hottest(self, k: int, table: TableKey | None = None) -> Tensor:
        """The ids of the rows with the highest counts, from the highest down. It reads all rows.

        Args:
            k: How many. Among equal counts, the lower int64 comes first.
            table: As for ``num_rows``.

        Shape:
            ``[k]``, or less if the table has fewer rows, as int64 on the host.
        """
        usage = self._usage(table, f"hottest({k!r})")
        with self._ranks.together():
            k = checks.integer(k, "k", 0, MAX_STORED_ROWS)
            own = usage.hottest(k)
        return most_counted(torch.cat(self._ranks.gather_parts(own)), k)[:, 0].contiguous()

    def delete(self, ids: Any, table: TableKey | None = None) -> None:
        """Forgets these ids, with their rows, states and counts. Unknown ones are passed over.

        Args:
            ids, table: As for ``counts``.
        """
        usage = self._usage(table, "delete")
        with self._ranks.together():
            keys = _read_keys(ids)
        with uninterrupted():
            keys = torch.cat(self._ranks.gather_parts(keys.flatten()))
            with self._ranks.together():
                usage.delete(keys)

    def _counts_and_steps(self, ids: Any, table: TableKey | None) -> Tensor:
        """Only its owner knows an id, and the answers of the other ranks are lower."""
        usage = self._usage(table, "counts or last_seen")
        with self._ranks.together():
            keys = _read_keys(ids)
        asked = self._ranks.gather_parts(keys.flatten())
        with self._ranks.together():
            answers = [usage.counts_and_steps(each) for each in asked]
        return torch.stack(self._ranks.exchange_parts(answers)).amax(0).view(*keys.shape, 2)

    def _usage(self, table: TableKey | None, call: str) -> Usage:
        self._ranks.require_same("their call", [f"{call} of table {table!r}"])
        tables = self._hashed_tables()
        if not tables:
            raise ValueError("none of the tables is hashed; None for its rows makes one so")
        if table is None and len(set(tables.values())) == 1:
            return next(iter(tables.values()))
        if not isinstance(table, str | int) or table not in tables:
            raise ValueError(f"table is {table!r}; the hashed tables are {list(tables)}")
        return tables[table]


def _read_keys(ids: Any) -> Tensor:
    if isinstance(ids, Tensor):
        return keys_of(as_ids("ids", checks.dense_tensor(ids, "ids")).cpu())
    try:
        given = tensor_of(ids, "cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"ids makes no tensor of 64-bit integers: {error}") from None
    return keys_of(as_ids("ids", given))
