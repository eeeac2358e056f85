"""Tables that lie end to end in a module's flat buffers, one for each quantity and location."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _ops
from .._config.optim_type import OptimType
from .._config.options import Options
from .._config.quantity import Quantity, buffer_names, is_managed
from .._config.specs import TableSpec
from . import pinned
from .cache import CacheStats
from .clock import STEP
from .module_tensors import ModuleTensors
from .protocol import ArrayStorage, LeasedRows
from .views import keep_memory_for_views, with_own_storage
from .watched import plain


class FlatStorage(ArrayStorage):
    """It adds its buffers to ``tensors``, uninitialised.

    Without a fused optimizer, those that hold weights are parameters. Each is then a matrix whose
    width divides the dims of its tables, so that it can have a sparse gradient.
    """

    def __init__(
        self, specs: list[TableSpec], options: Options, tensors: ModuleTensors, device: torch.device
    ) -> None:
        self.specs = specs
        self.quantities = options.quantities
        self.tensors = tensors
        self.names = [name for q in self.quantities for name in q.buffer_sizes(specs)]
        self._used_names = buffer_names(self.quantities, specs)  # the others are empty
        self._places = _ops.places_in_flat_buffers(specs, self.quantities, self._used_names)
        if device.type == "cpu":
            # The system grants any buffer that fits by itself, and kills whoever fills too many.
            _ops.allocate("this module", [sum(self.bytes_per_quantity())], torch.uint8, device)
        for quantity in self.quantities:
            for name, size in quantity.buffer_sizes(specs).items():
                if device.type == "cuda" and is_managed(name):
                    buffer = pinned.allocate(name, size, quantity.dtype, device)
                else:
                    buffer = _ops.allocate(name, [size], quantity.dtype, device)
                if options.config.type != OptimType.NONE or name not in self._used_names:
                    tensors.buffers[name] = buffer
                else:
                    width = math.gcd(*(s.dim for s in specs if quantity.buffer_name(s) == name))
                    tensors.parameters[name] = nn.Parameter(buffer.view(size // width, width))

    def places(self) -> list[_ops.TablePlace]:
        return self._places

    def lease(
        self, tensors: Mapping[str, Any], layout: _ops.TableLayout, pins: bool, writes: bool
    ) -> LeasedRows:
        return [tensors[name] for name in self._used_names], layout, None

    def raise_late_error(self) -> None:
        """The error waits at the address of the first weights."""
        weights = plain(self.tensors[self._used_names[0]])
        if _ops.runs_cuda_source(weights) and _ops.is_real(weights):
            _ops.raise_late_error(weights)

    def array(self, table: int, quantity: Quantity) -> Tensor:
        self.empty_cache()
        spec = self.specs[table]
        _, offset, width = self._places[table].quantities[self.quantities.index(quantity)]
        flat = plain(self.tensors[quantity.buffer_name(spec)]).detach().reshape(-1)
        return flat[offset : offset + spec.rows * width].view(quantity.shape(spec))

    def view(self, table: int, quantity: Quantity) -> Tensor:
        name = quantity.buffer_name(self.specs[table])
        return self.watched(name, with_own_storage(self.array(table, quantity)))

    def bytes_per_quantity(self) -> list[int]:
        return [
            sum(q.buffer_sizes(self.specs).values()) * q.dtype.itemsize for q in self.quantities
        ]

    def weight_parameters(self) -> dict[str, Tensor]:
        """Empty with a fused optimizer."""
        parameters = self.tensors.parameters
        return {name: parameters[name] for name in self._used_names if name in parameters}

    def plain_buffers(self) -> dict[str, Tensor]:
        """The other tensors that hold weights and states. A cache may have newer rows."""
        buffers = self.tensors.buffers
        return {name: plain(buffers[name]) for name in self.names if name in buffers}

    @torch.no_grad()
    def reset(self) -> None:
        self.empty_cache()
        for quantity in self.quantities:
            for name in quantity.buffer_sizes(self.specs):
                self.tensors[name].fill_(quantity.initial_value)

    def adopt_buffers(self) -> None:
        """To be called when the buffers are new, or have moved."""
        for weights in self.weight_parameters().values():
            keep_memory_for_views(weights)
        for name, buffer in self.plain_buffers().items():
            keep_memory_for_views(buffer)
            self.tensors.buffers[name] = self.watched(name, buffer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        device, buffers = self.tensors[STEP].device, self.tensors.buffers
        for name in filter(is_managed, self.names if device.type == "cuda" else []):
            buffers[name] = pinned.pin(name, buffers[name], device)
        for name in self._used_names:
            _ops.prefer_huge_pages(self.tensors[name])
        self.adopt_buffers()

    # CachedStorage overrides the rest.

    def empty_cache(self) -> None:
        """Afterwards the buffers hold every update, and a lookup sees what is written to them."""

    def watched(self, buffer_name: str, part: Tensor) -> Tensor:
        """A part of that buffer as users get it."""
        return part

    def cache_stats(self) -> CacheStats:
        return CacheStats()
