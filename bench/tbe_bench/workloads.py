"""Shapes of tables and batches, and random batches of those shapes."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice

import torch
from torch import Tensor

# A prime above any number of rows: multiplying by it scatters the hot ids over the table.
_SCATTER = 2**31 - 1


@dataclass(frozen=True)
class Batch:
    indices: Tensor
    offsets: Tensor
    batch_sizes: list[list[int]] | None
    table_ids: list[Tensor]  # the indices again, table by table
    table_offsets: list[Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    tables: tuple[tuple[int, int], ...]
    batch: int
    bag: tuple[int, int]  # the least and the greatest length
    skew: float = 0  # the exponent of Zipf's law; 0 is uniform
    dtype: torch.dtype = torch.float32
    batch_sizes: tuple[tuple[int, ...], ...] | None = None  # per table and rank, in place of batch
    hot_share: float = 0  # of all ids, on one row of each table
    is_sequence: bool = False  # no pooling; needs bags of one length

    def bags(self) -> list[int]:
        if self.batch_sizes is None:
            return [self.batch] * len(self.tables)
        return [sum(sizes) for sizes in self.batch_sizes]

    def output_shape(self) -> tuple[int, ...]:
        if self.is_sequence:
            return (sum(self.bags()) * self.bag[0], self.tables[0][1])
        if self.batch_sizes is None:
            return (self.batch, sum(dim for _, dim in self.tables))
        return (sum(bags * dim for bags, (_, dim) in zip(self.bags(), self.tables, strict=True)),)

    def expected_ids(self) -> float:
        return sum(self.bags()) * sum(self.bag) / 2

    def random_batch(self, device: torch.device) -> Batch:
        lengths = [torch.randint(self.bag[0], self.bag[1] + 1, [bags]) for bags in self.bags()]
        ids = [
            self._random_ids(rows, int(each.sum()), device)
            for (rows, _), each in zip(self.tables, lengths, strict=True)
        ]
        return Batch(
            torch.cat(ids),
            _offsets(torch.cat(lengths)).to(device),
            None if self.batch_sizes is None else [list(sizes) for sizes in self.batch_sizes],
            ids,
            [_offsets(each).to(device) for each in lengths],
        )

    def _random_ids(self, rows: int, count: int, device: torch.device) -> Tensor:
        if self.skew == 0:
            ids = torch.randint(rows, [count], device=device)
        else:
            shares = torch.rand(count, dtype=torch.float64, device=device)
            ranks = torch.searchsorted(_zipf_distribution(rows, self.skew, device), shares)
            ids = (ranks.clamp(max=rows - 1) + 1) * _SCATTER % rows
        return ids.masked_fill(torch.rand(count, device=device) < self.hot_share, rows // 2)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


@cache
def _zipf_distribution(rows: int, skew: float, device: torch.device) -> Tensor:
    totals = (torch.arange(1, rows + 1, dtype=torch.float64, device=device) ** -skew).cumsum(0)
    return totals / totals[-1]


def _mixed_tables() -> tuple[tuple[int, int], ...]:
    rows = [round(10 * 200_000 ** (table / 39)) for table in range(40)]
    dims = islice(cycle([8, 128, 16, 96, 256, 24, 64, 32, 192, 48]), 40)
    return tuple(zip(rows, dims, strict=True))


def _rank_sizes(tables: int, ranks: int) -> tuple[tuple[int, ...], ...]:
    sizes = torch.randint(64, 1025, [tables, ranks], generator=torch.Generator().manual_seed(0))
    return tuple(map(tuple, sizes.tolist()))


MULTI_HOT = Workload("multi-hot", 8 * ((1_000_000, 64),), 2048, (20, 20))

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("one-hot", 26 * ((200_000, 128),), 4096, (1, 1), 1.05),
        MULTI_HOT,
        replace(MULTI_HOT, name="skewed", skew=1.15),
        Workload("narrow", 32 * ((1_000_000, 16),), 2048, (10, 10), 1.05),
        Workload("mixed", _mixed_tables(), 1024, (0, 100), 1.05),
        replace(MULTI_HOT, name="half", tables=8 * ((1_000_000, 128),), dtype=torch.float16),
        replace(MULTI_HOT, name="VBE", skew=1.05, batch_sizes=_rank_sizes(8, 4)),
        Workload("small", 8 * ((100_000, 32),), 32, (5, 5)),
    ]
}

# Large enough to fill a GPU. C has 2**24 rows and 2**20 ids in all.
GPU_WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("A", 8 * ((1_000_000, 128),), 8192, (20, 20)),
        Workload("B", 32 * ((1_000_000, 32),), 8192, (20, 20), dtype=torch.float16),
        Workload("C", 10 * ((2**24 // 10, 128),), 2**20 // 10, (1, 1), 1.05, is_sequence=True),
        WORKLOADS["one-hot"],
    ]
}
