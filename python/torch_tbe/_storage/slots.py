"""The memory of the slots: tables like any other to the ops, with a row for each slot."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native, _ops
from .._config.quantity import Quantity, buffer_names
from .._config.row_layout import RowLayout
from .._config.specs import TableSpec

# Stochastic rounding must go by a row's id, not by its slot.
IDS = Quantity("ids", torch.int64, per_row=True)
_ALIGNED_ROWS = 32


def slot_bytes(layout: RowLayout) -> int:
    return sum(end - begin for begin, end in layout.spans.values()) + IDS.dtype.itemsize


def aligned(slots: int) -> int:
    return -(-slots // _ALIGNED_ROWS) * _ALIGNED_ROWS


def place_of_slots(
    rows: int, dim: int, places: Sequence[_ops.Place], quantities: Sequence[Quantity]
) -> _ops.TablePlace:
    """The last of ``places`` is that of the ids."""
    rounds = any(quantity.dtype.itemsize == 2 for quantity in quantities)
    return _ops.TablePlace(rows, dim, places[:-1], places[-1] if rounds else None)


class StoreSlots:
    """The arrays of a store in memory. They span all the rows that it may ever have."""

    def __init__(
        self, layouts: Sequence[RowLayout], counts: Sequence[int], store: _native.MemoryStore
    ) -> None:
        self._pools = [(each, n) for each, n in zip(layouts, counts, strict=True) if each.dim > 0]
        self.buffers = [
            torch.frombuffer(array, dtype=quantity.dtype)
            for pool, (layout, _) in enumerate(self._pools)
            for quantity, array in zip([*layout.quantities, IDS], store.arrays(pool), strict=False)
        ]

    def places(self, first_buffer: int) -> list[_ops.TablePlace]:
        result = []
        for layout, rows in self._pools:
            widths = [q.width(TableSpec(rows, layout.dim)) for q in [*layout.quantities, IDS]]
            places = [_ops.Place(first_buffer + i, 0, width) for i, width in enumerate(widths)]
            result.append(place_of_slots(rows, layout.dim, places, layout.quantities))
            first_buffer += len(places)
        return result

    def follow_current_stream(self) -> None:
        pass


class CacheSlots:
    """A pool of ``counts[i]`` slots for the rows of ``layouts[i]``.

    The pool of counters, which comes last, has nothing that the kernels see.
    """

    def __init__(
        self, layouts: Sequence[RowLayout], counts: Sequence[int], device: torch.device
    ) -> None:
        self._layouts, self._counts = layouts, counts
        self._quantities = quantities = [*layouts[0].quantities, IDS]
        self._pools = pools = [
            TableSpec(aligned(count), layout.dim)
            for count, layout in zip(counts, layouts, strict=True)
            if layout.dim > 0
        ]
        self.buffers = [
            _ops.allocate(f"the cache of {q.name}", [q.split(pools).dev_size], q.dtype, device)
            for q in quantities
        ]
        self._stream: Any = None

    def native_pools(self, capacities: Sequence[int]) -> list[_native.Pool]:
        pairs = zip(self._quantities, self.buffers, strict=True)
        views = [q.views(self._pools, lambda name, own=buffer: own) for q, buffer in pairs]  # type: ignore[misc]
        pools = []
        for pool, layout in enumerate(self._layouts):
            memory: tuple[list[tuple[int, int, int]], int, int | None] = [], 0, None
            if layout.dim > 0:
                *arrays, ids = (each[pool] for each in views)
                memory = layout.columns(arrays), ids.data_ptr(), ids.device.index
            sizes = capacities[pool], self._counts[pool], layout.bytes
            pools.append(_native.Pool(*sizes, *memory, layout.has_usage))
        return pools

    def places(self, first_buffer: int) -> list[_ops.TablePlace]:
        """Each pool as a table, if ``buffers`` follow so many others."""
        names = [""] * first_buffer + buffer_names(self._quantities, self._pools)
        return [
            place_of_slots(rows, dim, places, self._quantities)
            for rows, dim, places, _ in _ops.places_in_flat_buffers(
                self._pools, self._quantities, names
            )
        ]

    def follow_current_stream(self) -> None:
        """Work on the slots may move to another stream, which must then wait for the last one."""
        if not self.buffers[0].is_cuda:
            return
        stream = torch.cuda.current_stream(self.buffers[0].device)
        if self._stream not in (None, stream):
            stream.wait_stream(self._stream)
        self._stream = stream
