"""The memory of the cache whose index lies on the device. src/core/device_cache.h describes it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _ops
from .._config.cache_size import MAX_SLOTS, ROWS_PER_SET
from .._config.quantity import Quantity
from .._config.specs import TableSpec
from .slots import IDS, place_of_slots

_ALIGNED_ELEMENTS = 8  # 16 bytes of the narrowest type, so that any row can be read in vectors
_WAY_WORDS, _STAMP, _MARKS = 4, 2, 3


class DeviceSlots:
    """Every slot is as wide as the widest of ``dims``, and so can hold a row of any table."""

    def __init__(
        self,
        quantities: Sequence[Quantity],
        dims: set[int],
        sets: int,
        overflow: int,
        counts: Tensor,
    ) -> None:
        self.sets, self.overflow = sets, overflow
        self._quantities = [*quantities, IDS]
        width = max(dims) if len(dims) == 1 else max(dims) + -max(dims) % _ALIGNED_ELEMENTS
        self._spec = TableSpec(sets * ROWS_PER_SET + overflow, width)
        if self._spec.rows > MAX_SLOTS:
            raise ValueError(
                f"a cache of {sets * ROWS_PER_SET} rows and a batch of {overflow} ids need more "
                f"than {MAX_SLOTS} slots; give it fewer cache_sets"
            )
        self.buffers = [
            _ops.allocate(f"the cache of {q.name}", q.shape(self._spec), q.dtype, counts.device)
            for q in self._quantities
        ]
        self._ways = counts.new_zeros([self._spec.rows, _WAY_WORDS], dtype=torch.int32)
        self.tensors = [*self.buffers, self._ways, counts]

    def place(self, dim: int, first_buffer: int) -> _ops.TablePlace:
        """The slots as a table of that dim, if ``buffers`` follow so many others."""
        widths = [quantity.width(self._spec) for quantity in self._quantities]
        places = [_ops.Place(first_buffer + i, 0, width) for i, width in enumerate(widths)]
        return place_of_slots(self._spec.rows, dim, places, self._quantities)

    def rows(self) -> int:
        return int(self._ways[:, _MARKS].count_nonzero())

    def rows_used_since(self, clock: int, calls: int) -> int:
        """In the sets, by the last so many calls."""
        ways = self._ways[: self.sets * ROWS_PER_SET]
        ages = (clock - ways[:, _STAMP].long()) % 2**32
        return int(((ways[:, _MARKS] != 0) & (ages < calls)).sum())
