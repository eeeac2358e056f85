"""Tables in flat buffers: their views, moves and copies."""

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from . import _checks, _library, _managed, _parameters, _pinned, _specs
from ._cache import CacheOptions, RowCache
from ._cache_size import CacheSize
from ._enums import BoundsCheckMode, CacheAlgorithm
from ._layout import (
    Quantity,
    allocate,
    buffer_names,
    describe_tables,
    description,
    is_real,
    prefer_huge_pages,
)
from ._lookup import Lookup
from ._options import Options
from ._specs import TableSpec
from ._tables import Tables
from ._unfused import expect_sparse_gradient, reduce_gradient
from ._views import Watched, keep_memory_for_views, plain, with_own_storage
from ._wrappers import AveragedWeights, Replicas, WrapperReference

_Self = TypeVar("_Self", bound="TableStorage")


class TableStorage(Tables[Tensor]):
    def __init__(
        self,
        specs: list[TableSpec],
        options: Options,
        cache_size: CacheSize,
        cache_algorithm: CacheAlgorithm,
        device: torch.device,
    ) -> None:
        super().__init__(specs, options, device)
        self._require_placements(device)
        self._has_cache = self._is_fused and bool(_managed.cached_tables(specs))
        if not self._is_fused and _managed.cached_tables(specs):
            _checks.warn("MANAGED_CACHING acts as MANAGED: optimizer NONE updates rows in place")
        self._cache_arguments = cache_size, cache_algorithm
        self._cache: RowCache | None = None  # until it is needed
        self._buffer_names = buffer_names(self._quantities, specs)
        self._replicas: Replicas | None = None
        self._reductions: list[Any] = []  # the hooks that serve a DDP
        self._describe()
        self._allocate(device)
        self.reset_parameters()
        self._adopt_buffers()

    def _require_placements(self, device: torch.device) -> None:
        for table, spec in enumerate(self.embedding_specs):
            is_managed = _managed.is_managed(self._weights.buffer_name(spec))
            if is_managed and device.type == "cuda" and not self._is_fused:
                raise ValueError(
                    f"{self._label(table)} is at EmbeddingLocation.{spec.location.name}, which on "
                    "CUDA is not supported with optimizer NONE; allowed: DEVICE"
                )

    def _row_cache(self) -> RowCache:
        if (cache := self._cache) is not None:
            return cache
        with _managed.MAKING_A_CACHE:
            if self._cache is None:
                specs = self.embedding_specs
                options = CacheOptions(
                    specs,
                    _managed.cached_tables(specs),
                    self.feature_table_map,
                    self._quantities,
                    *self._cache_arguments,
                )
                self._cache = _managed.ManagedCache(options, self._buffers, self.current_device)
            return self._cache

    def _through_cache(self, lookup: Lookup) -> Lookup:
        weights: Any = self._buffers["weights_uvm"]
        before_use = getattr(weights, "before_use", None)
        if before_use is not None and before_use.args[0]() is not self:
            self._settle_buffers()
            return lookup  # functional_call has put in another module's buffers, with their cache
        # Torch calls every CUDA tensor shared.
        if type(lookup.step) is Tensor and weights.is_cpu and weights.is_shared():
            _checks.warn("MANAGED_CACHING acts as MANAGED: other processes cannot see a cache")
            self._settle_buffers()
            return lookup
        return super()._through_cache(lookup)

    def _settle_buffers(self) -> None:
        """Afterwards the buffers hold every update, and a lookup sees what is written to them."""
        if self._cache is not None:
            self._cache.empty()

    def _bytes_per_quantity(self) -> list[int]:
        specs = self.embedding_specs
        return [sum(q.buffer_sizes(specs).values()) * q.dtype.itemsize for q in self._quantities]

    def _allocate(self, device: torch.device) -> None:
        specs, scalars = self.embedding_specs, list(self._buffers)
        if device.type == "cpu":
            # The system grants any buffer that fits by itself, and kills whoever fills too many.
            allocate("this module", [sum(self._bytes_per_quantity())], torch.uint8, device)
        for quantity in self._quantities:
            for name, size in quantity.buffer_sizes(specs).items():
                if device.type == "cuda" and _managed.is_managed(name):
                    buffer = _pinned.allocate(name, size, quantity.dtype, device)
                else:
                    buffer = allocate(name, [size], quantity.dtype, device)
                if self._is_fused or name not in self._buffer_names:
                    self.register_buffer(name, buffer)
                else:
                    width = math.gcd(*(s.dim for s in specs if quantity.buffer_name(s) == name))
                    self.register_parameter(name, nn.Parameter(buffer.view(size // width, width)))
                self._own_names.add(name)
        for name in scalars:  # a state dict lists the tables first
            self._buffers[name] = self._buffers.pop(name)

    def _describe(self) -> None:
        specs, names, trainable = self.embedding_specs, self._buffer_names, self._trainable
        self._tables = describe_tables(specs, self._quantities, names, trainable)
        self._gradient_tables = [
            describe_tables(
                specs,
                self._quantities,
                names[i:] + names[:i],
                {t for t in trainable if self._weights.buffer_name(specs[t]) == name},
            )
            for i, name in enumerate([] if self._is_fused else names)
        ]

    def _plain_buffers(self) -> dict[str, Tensor]:
        """Those that hold weights and states."""
        names = [name for q in self._quantities for name in q.buffer_sizes(self.embedding_specs)]
        return {name: plain(getattr(self, name)) for name in names if name in self._buffers}

    def _adopt_buffers(self) -> None:
        """For buffers that are new, have moved, or are to be averaged."""
        for weights in self._weight_parameters().values():
            keep_memory_for_views(weights)
            expect_sparse_gradient(weights)
        if self._is_fused:
            _parameters.give_role(self.placeholder_autograd_tensor, _parameters.ANCHOR)
        for name, buffer in self._plain_buffers().items():
            keep_memory_for_views(buffer)
            if self._averaged_in is not None and name.startswith(self._weights.name):
                averaged: Any = AveragedWeights.of(buffer, self._before_use_of(name))
                averaged.wrapper = self._averaged_in
                self._buffers[name] = averaged
            else:
                self._buffers[name] = self._watched(name, buffer)
        self._drop_faults_of_dead_tables()

    def _drop_faults_of_dead_tables(self) -> None:
        """A late error waits at the address of the weights, and a warning at that of the counter.

        Tables that no longer exist may have left one there.
        """
        with contextlib.suppress(ValueError, RuntimeError):
            self._raise_late_error()
        counter = self.bounds_check_warning
        if _library.runs_cuda_source(counter) and is_real(counter) and not counter.any():
            with contextlib.suppress(ValueError, RuntimeError):
                _library.raise_late_error(counter)

    def _weight_parameters(self) -> dict[str, Tensor]:
        return {} if self._is_fused else {name: getattr(self, name) for name in self._buffer_names}

    def _views(self, quantity: Quantity) -> list[Tensor]:
        self._settle_buffers()
        return quantity.views(self.embedding_specs, lambda name: plain(getattr(self, name)))

    def _public_views(self, quantity: Quantity) -> list[Tensor]:
        self._raise_late_error()
        pairs = zip(self.embedding_specs, self._views(quantity), strict=True)
        return [self._watched(quantity.buffer_name(s), with_own_storage(view)) for s, view in pairs]

    def _watched(self, buffer_name: str, part: Tensor) -> Tensor:
        before_use = self._before_use_of(buffer_name)
        return part if before_use is None else Watched.of(part, before_use)

    def _before_use_of(self, buffer_name: str) -> Callable[[], None] | None:
        is_cached = self._has_cache and _managed.is_managed(buffer_name)
        return partial(_settle_buffers_of, weakref.ref(self)) if is_cached else None

    def _raise_late_error(self) -> None:
        weights = plain(getattr(self, self._buffer_names[0]))
        if self._bounds_check_mode != BoundsCheckMode.RAISE or torch.compiler.is_compiling():
            return
        try:
            if _library.runs_cuda_source(weights) and is_real(weights):
                _library.raise_late_error(weights)
        except (ValueError, RuntimeError) as error:
            self._name_tables_in(error)
            raise

    def _replicated_by(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        super()._replicated_by(wrapper, prefix)
        parameters = self._weight_parameters()
        # DDP takes a sparse gradient only from torch's own modules, so these are reduced here.
        # At the root, it spells a name with and without a dot in front.
        starts = {prefix, prefix or "."}
        wrapper.parameters_to_ignore.update(at + name for at in starts for name in parameters)
        self._replicas = Replicas(wrapper)
        for weights in parameters.values():
            self._replicas.copy_from_first_rank(weights)
        self._reduce_gradients()
        if parameters and all(
            any(p is w for w in parameters.values())
            for p in wrapper._module_parameters
            if p.requires_grad
        ):
            # DDP needs at least one parameter of its own.
            self.placeholder_autograd_tensor = nn.Parameter(self.iter.new_empty(0).float())
            self._own_names.add("placeholder_autograd_tensor")

    def _reduce_gradients(self) -> None:
        while self._reductions:
            self._reductions.pop().remove()
        if self._replicas is not None:
            for weights in self._weight_parameters().values():
                self._reductions.append(reduce_gradient(weights, self._replicas))

    def _averaged_by(self, wrapper: AveragedModel) -> None:
        if self._config.decays_globally:
            raise ValueError(
                "AveragedModel is not supported with weight_decay_mode DECOUPLE_GLOBAL, since it "
                "would average rows without the decay that they are owed; use DECOUPLE"
            )
        self._averaged_in = WrapperReference(wrapper)
        self._adopt_buffers()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Zeroes the weights and the step, and sets the optimizer's states to their start."""
        self._settle_buffers()
        for quantity in self._quantities:
            for name in quantity.buffer_sizes(self.embedding_specs):
                getattr(self, name).fill_(quantity.initial_value)
        self._reset_scalars()

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        was_meta, rate = self.iter.is_meta, self.get_learning_rate()
        self._require_placements(fn(self.iter.new_empty(0)).device)
        self._raise_late_error()
        self._settle_buffers()
        self._buffers.update(self._plain_buffers())
        try:
            super()._apply(fn, recurse)
        finally:
            self._adopt_buffers()
        if self.iter.is_meta:
            self._cache = None
        elif self._cache is not None:
            self._cache.move_to(self.current_device)
        if was_meta and not self.iter.is_meta:
            self.reset_parameters()
            self._store_learning_rate(rate)
        return self

    def _move(
        self, name: str, tensor: Tensor, fn: Callable[[Tensor], Tensor], target: torch.device
    ) -> Tensor:
        if target.type == "cuda" and _managed.is_managed(name):
            return _pinned.pin(name, tensor, target)
        return super()._move(name, tensor, fn, target)

    def __getstate__(self) -> dict[str, Any]:
        self._raise_late_error()
        self._settle_buffers()
        state: dict[str, Any] = super().__getstate__()
        # A deep copy of a pinned buffer's CUDA tensor would lie in GPU memory.
        buffers = {name: _pinned.host_view(each) for name, each in self._plain_buffers().items()}
        own: dict[str, Any] = {"_cache": None, "_reductions": []}
        return state | own | {"_buffers": self._buffers | buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in filter(_managed.is_managed, self._own_names if self.iter.is_cuda else []):
            setattr(self, name, _pinned.pin(name, getattr(self, name), self.iter.device))
        for name in self._buffer_names:
            prefer_huge_pages(getattr(self, name))
        # torch.load's map_location moves every tensor, the ops' descriptions too.
        self._embedding_specs = _specs.move_specs(self.embedding_specs, self.current_device)
        self._feature_tables = description(self.feature_table_map)
        if self._averaged_in is not None and self._averaged_in() is None:
            self._averaged_in = None
        self._describe()
        self._adopt_buffers()
        self._reduce_gradients()


def _settle_buffers_of(module: "weakref.ref[TableStorage]") -> None:
    if (alive := module()) is not None:
        alive._settle_buffers()
