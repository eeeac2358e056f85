"""Tables in flat buffers: their views, moves and state dicts."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _checks, _managed, _pinned, _specs, _state_dict
from ._autograd import Lookup
from ._cache import CacheOptions, RowCache
from ._cache_size import CacheSize
from ._enums import CacheAlgorithm
from ._layout import (
    Quantity,
    allocate,
    buffer_names,
    describe_tables,
    description,
    prefer_huge_pages,
)
from ._options import Options
from ._sparse import keep_coalesced
from ._specs import TableSpec
from ._tables import Tables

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
        self._describe()
        self._allocate(device)
        self.reset_parameters()
        self._watch_gradients()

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

    def _watch_gradients(self) -> None:
        for weights in self._weight_parameters().values():
            # Torch can neither add nor unscale sparse FP16 gradients.
            weights.grad_dtype = torch.float32
            if keep_coalesced in (weights._post_accumulate_grad_hooks or {}).values():
                continue
            requires_grad = weights.requires_grad
            weights.requires_grad_().register_post_accumulate_grad_hook(keep_coalesced)
            weights.requires_grad_(requires_grad)

    def _weight_parameters(self) -> dict[str, Tensor]:
        return {} if self._is_fused else {name: getattr(self, name) for name in self._buffer_names}

    def _views(self, quantity: Quantity) -> list[Tensor]:
        self._settle_buffers()
        return quantity.views(self.embedding_specs, lambda name: getattr(self, name))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Zeroes the weights and the step, and sets the optimizer's states to their start."""
        self._settle_buffers()
        for quantity in self._quantities:
            for name in quantity.buffer_sizes(self.embedding_specs):
                getattr(self, name).fill_(quantity.initial_value)
        self._reset_scalars()

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        was_meta = self.iter.is_meta
        self._require_placements(fn(self.iter.new_empty(0)).device)
        self._settle_buffers()
        super()._apply(fn, recurse)
        if self.iter.is_meta:
            self._cache = None
        elif self._cache is not None:
            self._cache.move_to(self.current_device)
        if was_meta and not self.iter.is_meta:
            self.reset_parameters()
        self._watch_gradients()
        return self

    def _move(
        self, name: str, tensor: Tensor, fn: Callable[[Tensor], Tensor], target: torch.device
    ) -> Tensor:
        if target.type == "cuda" and _managed.is_managed(name):
            return _pinned.pin(name, tensor, target)
        return super()._move(name, tensor, fn, target)

    def __getstate__(self) -> dict[str, Any]:
        self._settle_buffers()
        state: dict[str, Any] = super().__getstate__()
        # A deep copy of a pinned buffer's CUDA tensor would lie in GPU memory.
        buffers = {k: v if v is None else _pinned.host_view(v) for k, v in self._buffers.items()}
        return state | {"_cache": None, "_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in filter(_managed.is_managed, self._own_names if self.iter.is_cuda else []):
            setattr(self, name, _pinned.pin(name, getattr(self, name), self.iter.device))
        for name in self._buffer_names:
            prefer_huge_pages(getattr(self, name))
        # torch.load's map_location moves every tensor, the ops' descriptions too.
        self._embedding_specs = _specs.move_specs(self.embedding_specs, self.current_device)
        self._feature_tables = description(self.feature_table_map)
        self._describe()
        self._watch_gradients()

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        self._settle_buffers()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Of a CUDA tensor, torch.save would first copy all, and torch.load would put it on the GPU.
        for name in [] if keep_vars else filter(_managed.is_managed, self._own_names):
            destination[prefix + name] = _pinned.host_view(destination[prefix + name])
        for name in _state_dict.HEADER:
            destination[prefix + name] = getattr(self, name)

    # The header's entries are attributes, as torch.distributed.checkpoint expects of every key.
    @property
    def _format_version(self) -> Tensor:
        return torch.tensor([_state_dict.FORMAT_VERSION], device="cpu")

    @property
    def _table_specs(self) -> Tensor:
        return _state_dict.encode_specs(self.embedding_specs)

    @property
    def _optimizer_name(self) -> Tensor:
        return _state_dict.encode_text(self._config.type.value)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if not entries:
            missing_keys += self.state_dict(prefix=prefix)
            return
        try:
            saved = _state_dict.read(entries, self._expectation())
            if self.current_device.type == "meta":
                if not local_metadata.get("assign_to_params_buffers"):
                    raise ValueError("the module is on meta: use to_empty() first, or assign=True")
                self.to_empty(device=entries["iter"].device if "iter" in entries else saved.device)
        except ValueError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
            return
        self._load(saved)

        # Torch loads what a subclass has added, and reports the keys that are left.
        rest = nn.Module()
        rest._parameters |= {k: v for k, v in self._parameters.items() if k not in self._own_names}
        rest._buffers |= {k: v for k, v in self._buffers.items() if k not in self._own_names}
        rest._modules |= self._modules
        rest._non_persistent_buffers_set |= self._non_persistent_buffers_set
        others = {prefix + key: entries[key] for key in saved.unexpected_keys}
        extra_key = prefix + "_extra_state"
        has_extra = type(self).set_extra_state is not nn.Module.set_extra_state
        if has_extra:
            others.pop(extra_key, None)
        rest._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._parameters |= rest._parameters
        self._buffers |= rest._buffers
        if has_extra and extra_key in state_dict:
            self.set_extra_state(state_dict[extra_key])
        elif has_extra:
            missing_keys.append(extra_key)

    def _expectation(self) -> _state_dict.Expectation:
        return _state_dict.Expectation(
            self.embedding_specs,
            self.feature_table_map,
            self._config.type.value,
            self._quantities,
            self._label,
            {*self._parameters, *self._buffers, *self._modules} - self._own_names,
        )

    @torch.no_grad()
    def _load(self, saved: _state_dict.Saved) -> None:
        for quantity in self._quantities:
            for view, source in zip(self._views(quantity), saved.views[quantity.name], strict=True):
                view.copy_(source)
        self.iter.fill_(saved.step)
        if saved.learning_rate is not None:
            self._store_learning_rate(saved.learning_rate)
        if saved.seed is not None:
            self.seed.fill_(saved.seed)
        self._stop_decay(self.frozen_tables)
