"""How fast this machine can merely touch the rows that a batch needs."""

import ctypes
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

import torch_tbe

from .timing import seconds_of
from .workloads import Batch, Workload

# Ways to prefetch: how many cache lines ahead, and whether into the first level or the second.
_WAYS = [(lines, first_level) for lines in (64, 128, 256) for first_level in (False, True)]
_TRIALS = 3

Rows = tuple[Tensor, list[Tensor]]  # a description of each table's, and the ids that it points to


def row_bytes(workload: Workload, table_ids: list[Tensor]) -> int:
    widths = (dim * workload.dtype.itemsize for _, dim in workload.tables)
    return sum(len(ids) * width for ids, width in zip(table_ids, widths, strict=True))


def distinct_ids(batch: Batch) -> list[Tensor]:
    return [ids.unique() for ids in batch.table_ids]


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch_tbe.__file__).parent / "lib" / "libtbe_memory_limits.so"))


class BareLoop:
    """Reads the rows of some ids or, if ``writes``, reads and writes them.

    It prefetches in the way that is fastest on the ids that ``draw`` gives.
    """

    def __init__(
        self, tables: list[Tensor], writes: bool, draw: Callable[[], list[Tensor]]
    ) -> None:
        self._tables, self._writes, self._draw = tables, writes, draw
        calls = {str(way): partial(self._touch, *way) for way in _WAYS}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(_TRIALS):
            inputs = [self.draw() for _ in calls]  # each way finds its rows uncached
            for (name, call), rows in zip(calls.items(), inputs, strict=True):
                times[name].append(seconds_of(call, rows, torch.device("cpu")))
        self.run = calls[min(times, key=lambda name: statistics.median(times[name]))]

    def draw(self) -> Rows:
        return self.prepare(self._draw())

    def prepare(self, ids: list[Tensor]) -> Rows:
        """What ``run`` takes."""
        described = [
            [table.data_ptr(), table.shape[1] * table.itemsize, own.data_ptr(), len(own)]
            for table, own in zip(self._tables, ids, strict=True)
        ]
        return torch.tensor(described), ids

    def _touch(self, lines_ahead: int, into_first_level: bool, rows: Rows) -> None:
        tables = ctypes.c_void_p(rows[0].data_ptr()), len(rows[0])
        way = lines_ahead, into_first_level, torch.get_num_threads()
        _library().tbe_touch_rows(*tables, self._writes, *way)


@cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a large copy."""
    source = torch.rand(1 << 28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(seconds_of(target.copy_, source, device) for _ in range(5))
