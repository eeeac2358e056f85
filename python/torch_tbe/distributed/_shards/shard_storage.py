"""Shards in memory. Each has tensors of its own, so that it can stay while others move."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _ops
from ..._config.quantity import Quantity
from ..._config.specs import TableSpec
from ..._storage.protocol import ArrayStorage, LeasedRows


class ShardStorage(ArrayStorage):
    """A table of which the rank holds nothing has no rows here, so positions agree on all ranks.

    The weights start uninitialised.
    """

    def __init__(
        self,
        specs: list[TableSpec],
        names: list[str],
        quantities: list[Quantity],
        device: torch.device,
    ) -> None:
        self.specs, self._names, self._device = specs, names, device
        self.tensors = [self.allocate(t, spec, quantities[:1]) for t, spec in enumerate(specs)]
        self.set_quantities(quantities)

    @torch.inference_mode(False)  # or the shards could not be written outside it
    def allocate(self, table: int, spec: TableSpec, quantities: Sequence[Quantity]) -> list[Tensor]:
        return [
            _ops.allocate(
                f"{q.name} of table {self._names[table]!r}", q.shape(spec), q.dtype, self._device
            )
            for q in quantities
        ]

    def set_quantities(self, quantities: list[Quantity]) -> None:
        """Keeps the weights, and starts the states anew."""
        states, tensors = quantities[1:], {}
        for table, spec in enumerate(self.specs):
            pairs = zip(self.allocate(table, spec, states), states, strict=True)
            tensors[table] = [self.tensors[table][0], *(t.fill_(q.initial_value) for t, q in pairs)]
        self.quantities = quantities
        self.replace(tensors)

    def replace(self, tensors: Mapping[int, list[Tensor]]) -> None:
        """Gives some tables other tensors, one for each quantity."""
        self.tensors = [tensors.get(table, old) for table, old in enumerate(self.tensors)]
        self.specs = [TableSpec(len(weights), weights.shape[1]) for weights, *_ in self.tensors]
        self._buffers = [tensor for of_table in self.tensors for tensor in of_table]

    def places(self) -> list[_ops.TablePlace]:
        return _ops.places_in_own_tensors(self.tensors)

    def lease(
        self, tensors: Mapping[str, Any], layout: _ops.TableLayout, pins: bool, writes: bool
    ) -> LeasedRows:
        return self._buffers, layout, None

    def array(self, table: int, quantity: Quantity) -> Tensor:
        return self.tensors[table][self.quantities.index(quantity)]
