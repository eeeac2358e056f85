"""What a placement costs each rank: memory, lookups and traffic."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _native
from ..._config import checks
from ..._config.enums import PoolingMode
from ..._config.row_layout import USAGE_BYTES
from ..._config.table import Table, features_of, retention_of, rows_of, spec_of
from ..._storage.persistent import cache_options_of
from .groups import Group
from .placements import Placement, Replicated, RowWise, column_blocks, column_shards, holders

DEFAULT_BATCH_SIZE = 512

_FLOAT_BYTES = _PART_BYTES = 4
_ROW_NUMBER_BYTES = 8
# What the stores need beside the rows, as docs/large-tables.md states it.
_DISK_FACTOR = 3
_KEY_BYTES = 24
_WRITE_BUFFER_BYTES = 128 << 20
_DISK_INDEX_RATIO = 64  # bytes of rows for each byte of RocksDB's index
_FILTER_BYTES = 3
_HASH_ENTRY_BYTES = 64


class RankLoad(NamedTuple):
    """What a plan asks of one rank.

    Args:
        device, host, ssd: Bytes of each kind of memory.
        lookups: The elements of rows that it reads in a step.
        traffic: The bytes that it sends to other ranks in a step.

    Example:
        >>> from torch_tbe.distributed import Table, make_plan
        >>> make_plan([Table("user", 1000, 16)], world_size=2).loads()[0].device
        32000
    """

    device: int
    host: int
    ssd: int
    lookups: int
    traffic: int


DEVICE, HOST, SSD, LOOKUPS, TRAFFIC = range(len(RankLoad._fields))


def numbers(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


class Costs:
    """Its tensors have a row for each rank, and the columns of ``RankLoad``."""

    def __init__(
        self,
        groups: Sequence[Group],
        world_size: int,
        batch_size: int = DEFAULT_BATCH_SIZE,
        expected_rows: Mapping[str, int] | None = None,
    ) -> None:
        self.groups, self.world_size, self.batch_size = groups, world_size, batch_size
        self.tables = {table.name: (table, group) for group in groups for table in group.tables}
        most = {name: spec_of(table).most_rows for name, (table, _) in self.tables.items()}
        self._id_bytes = 4 if max(most.values(), default=0) < 2**31 else 8
        # How many a hashed table will have is unknown, unless it has a cap or the user says so.
        self.rows = {name: rows for name, rows in most.items() if rows <= _native.MAX_ROWS}
        self.rows |= {
            n: retention_of(t).max_rows for n, (t, _) in self.tables.items() if t.max_rows
        }
        for name, rows in (expected_rows or {}).items():
            if name not in self.tables or not self.tables[name][1].on_ssd:
                raise ValueError(f"expected_rows names {name!r}, which is no stored table")
            label = f"expected_rows of table {name!r}"
            self.rows[name] = checks.integer(rows, label, 1, most[name])

    def nothing(self) -> Tensor:
        return numbers([0] * len(RankLoad._fields)).repeat(self.world_size, 1)

    def of_store(self, group: Group) -> Tensor:
        """Every rank has a stored group's cache and write buffers, whatever rows it holds."""
        assert group.store_options is not None
        store, options = group.store_options, group.options_of_shards()
        cache = cache_options_of(group.specs, group.retentions, options, store)
        result = self.nothing()
        result[:, DEVICE] = cache.most_bytes()
        result[:, HOST] = 0 if store.directory is None else _WRITE_BUFFER_BYTES
        return result

    def row_bytes(self, name: str, columns: int) -> list[float]:
        """On the device, the host and the SSD."""
        table, group = self.tables[name]
        size = group.row_bytes(columns) + (USAGE_BYTES if table.rows is None else 0)
        if group.store_options is None:
            return [size, 0, 0]
        if group.store_options.directory is None:
            return [0, size + _HASH_ENTRY_BYTES, 0]
        index = _FILTER_BYTES + size / _DISK_INDEX_RATIO
        return [0, index, _DISK_FACTOR * (size + _KEY_BYTES)]

    def rows_per_shard(self, name: str, shards: Tensor) -> Tensor:
        """In the largest of so many row-wise shards. A hash is allowed five standard deviations."""
        rows = self.rows.get(name, 0)
        mean = rows / shards
        is_hashed = self.tables[name][1].on_ssd
        return (mean + 5 * mean.sqrt() if is_hashed else mean).ceil().clamp(max=rows)

    def lookups(self, name: str) -> float:
        """Of all ranks together."""
        table = self.tables[name][0]
        return self._bags(table) * table.pooling_factor * table.dim * self.world_size

    def of(self, name: str, placement: Placement) -> Tensor:
        table, group = self.tables[name]
        ranks, result = list(holders(placement, self.world_size)), self.nothing()
        count, row_shards = len(ranks), len(ranks) if isinstance(placement, RowWise) else 1
        rows = self.rows_per_shard(name, numbers([row_shards])).expand(count)
        if not group.on_ssd and row_shards > 1:  # the last blocks are shorter
            rows = (rows_of(table) - rows * torch.arange(count, device="cpu")).clamp(
                0, int(rows[0])
            )
        widths = list(map(len, column_blocks(table.dim, column_shards(placement))))
        result[ranks, :LOOKUPS] = rows[:, None] * numbers([self.row_bytes(name, w) for w in widths])
        result[ranks, LOOKUPS] = self.lookups(name) / count

        ids = self._bags(table) * table.pooling_factor / row_shards  # from each rank to each shard
        if isinstance(placement, Replicated):
            touched = rows_of(table) * -math.expm1(-ids / rows_of(table))
            size = _ROW_NUMBER_BYTES + table.dim * _FLOAT_BYTES
            result[:, TRAFFIC] = (self.world_size - 1) * touched * size
            return result
        poolings = list(features_of(table).values())
        in_sequences = poolings.count(PoolingMode.NONE) / len(poolings)
        bags = min(ids, self._bags(table) * (1 - (1 - 1 / row_shards) ** table.pooling_factor))
        parts = in_sequences * ids + (1 - in_sequences) * bags
        sums = (parts * _FLOAT_BYTES * numbers(widths)).expand(count)
        asking = ids * self._id_bytes + parts * _PART_BYTES + sums  # the gradient is like the sums
        result[:, TRAFFIC] = asking.sum()
        result[ranks, TRAFFIC] += (self.world_size - 1) * sums - asking
        return result

    def _bags(self, table: Table) -> int:
        return len(features_of(table)) * self.batch_size
