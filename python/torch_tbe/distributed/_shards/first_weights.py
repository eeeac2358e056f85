"""The first weights of a table in memory. They do not depend on who holds which rows."""

import zlib

import torch
from torch import Tensor

from ..._config.optimizer import MAX_STEP
from ..._config.table import Table, initial_range, rows_of
from .._planning.placements import Box, overlap, within

# Every block of rows has a seed of its own. Changing its size changes every table's values.
_ELEMENTS_PER_SEED = 1 << 18
# An initializer may go by the shape that it is given, so it gets all but a large table whole.
_ELEMENTS_PER_INITIALIZER = 1 << 24


def draw_seed() -> int:
    return int(torch.randint(MAX_STEP, (1,), device="cpu"))


@torch.no_grad()
def initialise(weights: Tensor, table: Table, box: Box, seed: int) -> None:
    """``weights`` is that box of the table."""
    if not box.rows:
        return
    elements = _ELEMENTS_PER_SEED if table.initializer is None else _ELEMENTS_PER_INITIALIZER
    size = max(elements // table.dim, 1)
    first_seed = zlib.crc32(f"{seed} {table.name}".encode())
    values = torch.empty(0, dtype=torch.float32, device="cpu")
    for block in range(box.rows.start // size, (box.rows.stop - 1) // size + 1):
        rows = range(rows_of(table))[block * size : (block + 1) * size]
        _fill(values.resize_(len(rows), table.dim), table, first_seed + block)
        own = overlap(rows, box.rows)
        columns = within(box.columns, range(table.dim))
        weights[within(own, box.rows)] = values[within(own, rows), columns]
    if table.padding_idx is not None and table.padding_idx in box.rows:
        weights[table.padding_idx - box.rows.start] = 0


def _fill(values: Tensor, table: Table, seed: int) -> None:
    if table.initializer is None:
        values.uniform_(*initial_range(table), generator=torch.Generator().manual_seed(seed))
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        table.initializer(values.fill_(torch.nan))
    if values.isnan().any():
        raise ValueError(f"initializer of table {table.name!r} must fill its argument in place")
