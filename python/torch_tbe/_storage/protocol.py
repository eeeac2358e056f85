"""What a ``TableSet`` needs of the place where its rows lie."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._config.quantity import Quantity
from .._config.specs import TableSpec
from .._ops import Batch, TableLayout, TablePlace
from .cache import CacheLease
from .device_cache import DeviceLease

# The most bytes that work on a whole table handles at once.
BYTES_AT_ONCE = 16 << 20

# The ops' buffers and their layout; and, if rows come through a cache, what turns ids into slots.
# With a DeviceLease, the first two are those of the tables themselves, and it replaces them later.
LeasedRows = tuple[list[Tensor], TableLayout, CacheLease | DeviceLease | None]


class Storage(Protocol):
    """Tables go by position. Ids are int64, and inside their table."""

    specs: list[TableSpec]
    quantities: list[Quantity]  # the weights, and then the states
    has_cache: bool = False  # whether ids are turned into slots, as they also are in a store
    has_hashed_tables: bool = False

    def places(self) -> list[TablePlace]:
        """Where each table lies in the buffers that ``lease`` gives, before any cache."""

    def lease(
        self, tensors: Mapping[str, Any], layout: TableLayout, pins: bool, writes: bool
    ) -> LeasedRows:
        """The rows for one lookup. Without a cache, they are simply where ``layout`` says.

        ``tensors`` are the module's as they are now. With ``pins`` the rows stay in the cache until
        the backward, and with ``writes`` that backward will change them.
        """

    def prefetch(self, layout: TableLayout, batch: Batch, forward_stream: Any) -> None:
        """A hint that this batch will be looked up, on that stream if it is not ``None``."""
        return

    def raise_late_error(self) -> None:
        """Raises the error that a bad batch has left on the GPU, if there is one."""
        return

    def skip_to(self, step: int, frozen: Collection[int]) -> None:
        """The step is about to be set by hand, which ages the rows of hashed tables."""
        return

    def ids(self, table: int) -> Iterator[Tensor]:
        """The ids of the rows that exist, some at a time."""

    def read(self, table: int, ids: Tensor, quantities: Sequence[Quantity]) -> list[Tensor]:
        """A copy of each of these quantities of the rows."""

    def write(
        self, table: int, ids: Tensor, values: Mapping[Quantity, Tensor], is_edit: bool = True
    ) -> None:
        """Sets some quantities of the rows. Paying their decay is no edit: they read the same."""

    def views(self, quantity: Quantity) -> list[Any]:
        """For users: each table's rows of that quantity, always current."""


class ArrayStorage(Storage):
    """Tables whose rows all exist, with one tensor for each quantity."""

    def array(self, table: int, quantity: Quantity) -> Tensor:
        raise NotImplementedError

    def arrays(self, quantity: Quantity) -> list[Tensor]:
        return [self.array(table, quantity) for table in range(len(self.specs))]

    def view(self, table: int, quantity: Quantity) -> Tensor:
        """The array as users get it."""
        return self.array(table, quantity)

    def views(self, quantity: Quantity) -> list[Tensor]:
        return [self.view(table, quantity) for table in range(len(self.specs))]

    def ids(self, table: int) -> Iterator[Tensor]:
        weights = self.array(table, self.quantities[0])
        rows, size = len(weights), BYTES_AT_ONCE // (weights.shape[1] * weights.itemsize)
        for first in range(0, rows, size):
            yield torch.arange(first, min(first + size, rows), device=weights.device)

    def read(self, table: int, ids: Tensor, quantities: Sequence[Quantity]) -> list[Tensor]:
        arrays = [self.array(table, quantity) for quantity in quantities]
        return [array.index_select(0, ids.to(array.device)) for array in arrays]

    def write(
        self, table: int, ids: Tensor, values: Mapping[Quantity, Tensor], is_edit: bool = True
    ) -> None:
        for quantity, new in values.items():
            array = self.array(table, quantity)
            array[ids.to(array.device)] = new.to(array)
