"""The memory of a row cache: tables like any other to the ops, with a row for each slot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._enums import ComputeDevice, EmbeddingLocation
from ._layout import Quantity, allocate, buffer_names, describe_tables, description
from ._row_layout import RowLayout
from ._specs import TableSpec

NOT_CACHED = -1

# Stochastic rounding must go by a row's id, not by its slot.
_IDS = Quantity("ids", torch.int64, per_row=True)
_ALIGNED_ROWS = 32


def slot_bytes(layout: RowLayout) -> int:
    return sum(end - begin for begin, end in layout.spans.values()) + _IDS.dtype.itemsize


class Slots:
    def __init__(
        self, layouts: Sequence[RowLayout], counts: Sequence[int], device: torch.device
    ) -> None:
        quantities = [*layouts[0].quantities, _IDS]
        rounded = [-(-count // _ALIGNED_ROWS) * _ALIGNED_ROWS for count in counts]
        pools = [
            TableSpec(rows, layout.dim, EmbeddingLocation.DEVICE, ComputeDevice.CPU)
            for rows, layout in zip(rounded, layouts, strict=True)
        ]
        names = buffer_names(quantities, pools)
        buffers = {
            name: allocate(f"the cache of {q.name}", [q.split(pools).dev_size], q.dtype, device)
            for name, q in zip(names, quantities, strict=True)
        }
        self.buffers = list(buffers.values())
        self._streams: list[Any] = [None]  # one entry, shared with the movers
        self._rounds = any(quantity.dtype.itemsize == 2 for quantity in quantities)
        self._pools = describe_tables(pools, quantities, names, ()).tolist()
        self._layouts = layouts
        self._arrays = list(
            zip(*(q.views(pools, buffers.__getitem__) for q in quantities), strict=True)
        )

    def memory(self, pool: int) -> tuple[Any, ...]:
        *arrays, ids = self._arrays[pool]
        return self._layouts[pool].columns(arrays), ids.data_ptr(), ids.device.index

    def follow_current_stream(self) -> None:
        """Rows move on the stream of the lookups, so that they are in order with its kernels."""
        if not self.buffers[0].is_cuda:
            return
        stream = torch.cuda.current_stream(self.buffers[0].device)
        if self._streams[0] not in (None, stream):
            stream.wait_stream(self._streams[0])
        self._streams[0] = stream

    def describe(
        self, tables: Tensor, table_pools: Sequence[int], first_buffer: int
    ) -> tuple[Tensor, Tensor | None]:
        """The ops' ``tables`` and ``row_ids``, with each cached table replaced by its pool."""
        rows, ids = tables.tolist(), [[NOT_CACHED, 0, 0] for _ in table_pools]
        for table, pool in enumerate(table_pools):
            if pool != NOT_CACHED:
                slots, dim, _, *places = self._pools[pool]
                places[::3] = [first_buffer + buffer for buffer in places[::3]]
                rows[table] = [slots, dim, rows[table][2], *places[:-3]]
                ids[table] = places[-3:]
        return description(rows), description(ids) if self._rounds else None
