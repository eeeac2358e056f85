"""A module whose tables are its buffers, which torch moves, copies, saves and wraps."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from .._config.entries import ANCHOR_NAME, entries_under, is_loaded_apart
from .._config.optim_type import OptimType
from .._config.options import Options
from .._config.quantity import WEIGHTS, is_managed
from .._config.specs import TableSpec, move_specs
from .._interop.replicas import Replicas
from .._interop.saved_buffers import Expectation, Saved
from .._interop.wrappers import AveragedWeights, WrapperReference
from .._storage import pinned
from .._storage.clock import LEARNING_RATE, STEP
from .._storage.flat import FlatStorage
from .._storage.watched import owner_of, plain
from .._tables import parameters
from .._tables.sparse_gradient import expect_sparse_gradient
from .._tables.table_set import TableSet
from .._tables.transaction import Transaction
from .._torch_internals import load_all_but, parameters_reduced_by
from . import state_dict as flat_state_dict
from .base import TablesModule

_Self = TypeVar("_Self", bound="FlatBuffersModule")


def require_placements(specs: list[TableSpec], options: Options, device: torch.device) -> None:
    if device.type != "cuda" or options.config.type != OptimType.NONE:
        return
    for table, spec in enumerate(specs):
        if is_managed(options.weights.buffer_name(spec)):
            raise ValueError(
                f"{options.label(table)} is at EmbeddingLocation.{spec.location.name}, which on "
                "CUDA is not supported with optimizer NONE; allowed: DEVICE"
            )


class FlatBuffersModule(TablesModule[Tensor]):
    def _hold(self, tables: TableSet, has_parameters: bool = True) -> None:
        super()._hold(tables, has_parameters)
        self._averaged_in: WrapperReference | None = None  # the AveragedModel that made this copy
        self._replicas: Replicas | None = None
        self._reductions: list[Any] = []  # the hooks that serve a DDP
        self.reset_parameters()
        self._adopt_buffers()

    @property
    def _storage(self) -> FlatStorage:
        assert isinstance(self.table_set.storage, FlatStorage)
        return self.table_set.storage

    def reset_parameters(self) -> None:
        """Zeroes the weights and the step, and sets the optimizer's states to their start."""
        self._storage.reset()
        self.table_set.clock.reset()
        for name in self.table_set.counters:
            self.get_buffer(name).zero_()

    def _adopt_buffers(self) -> None:
        """For buffers that are new, have moved, or are to be averaged."""
        storage = self._storage
        storage.adopt_buffers()
        for weights in storage.weight_parameters().values():
            expect_sparse_gradient(weights)
        if self.table_set.is_fused and ANCHOR_NAME in self._parameters:
            parameters.give_role(self.get_parameter(ANCHOR_NAME), parameters.ANCHOR)
        for name in storage.plain_buffers() if self._averaged_in is not None else []:
            if name.startswith(WEIGHTS):
                buffer = storage.tensors[name]
                averaged: Any = AveragedWeights.of(plain(buffer), owner_of(buffer))
                averaged.wrapper = self._averaged_in
                self._buffers[name] = averaged
        self.table_set.forget_late_errors()

    def _can_be_compiled(self) -> bool:
        return self._averaged_in is None and super()._can_be_compiled()

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        tables, was_meta, rate = self.table_set, self.iter.is_meta, self.get_learning_rate()
        require_placements(self.embedding_specs, tables.options, fn(self.iter.new_empty(0)).device)
        tables.raise_late_error()
        self._storage.empty_cache()
        self._buffers.update(self._storage.plain_buffers())
        try:
            super()._apply(fn, recurse)
        finally:
            self._adopt_buffers()
        if was_meta and not self.iter.is_meta:
            self.reset_parameters()
            tables.clock.set_rate(rate)
        return self

    # Copies and pickles. The TableSet has the same dict of buffers, and knows how to copy it.

    def __getstate__(self) -> dict[str, Any]:
        self.table_set.raise_late_error()
        self._storage.empty_cache()
        return dict(super().__getstate__()) | {"_buffers": None, "_reductions": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": state["table_set"].clock.tensors.buffers})
        self._embedding_specs = move_specs(self.embedding_specs, self.current_device)
        if self._averaged_in is not None and self._averaged_in() is None:
            self._averaged_in = None
        self._adopt_buffers()
        self._reduce_gradients()

    # Wrappers.

    def on_replicated(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        weights, pending = self._storage.weight_parameters(), self.table_set.updater.pending
        self._replicas, own = Replicas(wrapper), weights
        if pending is None:
            super().on_replicated(wrapper, prefix)
        else:  # The copies stay equal, so DDP need not send them round before every step.
            self._storage.empty_cache()
            own = {name: plain(self.get_buffer(name)) for name in self._own_names - {ANCHOR_NAME}}
            pending.replicas = self._replicas
            self.table_set.needs_backward_when_frozen = True  # DDP waits for the anchor
        # DDP takes a sparse gradient only from torch's own modules, so these are reduced here.
        # At the root, it spells a name with and without a dot in front.
        starts = {prefix, prefix or "."}
        wrapper.parameters_to_ignore.update(start + name for start in starts for name in own)
        for name in sorted(own):
            self._replicas.copy_from_first_rank(own[name])
        self._reduce_gradients()
        if weights and set(parameters_reduced_by(wrapper)) <= set(weights.values()):
            # DDP needs at least one parameter of its own.
            self.register_parameter(ANCHOR_NAME, nn.Parameter(self.iter.new_empty(0).float()))
            self._own_names.add(ANCHOR_NAME)

    def _reduce_gradients(self) -> None:
        while self._reductions:
            self._reductions.pop().remove()
        if self._replicas is not None:
            weights = self._storage.weight_parameters().values()
            self._reductions = [self._replicas.reduce_gradient(each) for each in weights]

    def on_averaged(self, wrapper: AveragedModel) -> None:
        if self.table_set.options.config.decays_globally:
            raise ValueError(
                "AveragedModel is not supported with weight_decay_mode DECOUPLE_GLOBAL, since it "
                "would average rows without the decay that they are owed; use DECOUPLE"
            )
        self._averaged_in = WrapperReference(wrapper)
        self._adopt_buffers()

    # The state dict. Its header's entries are attributes, since torch.distributed.checkpoint
    # expects that of every key.

    @property
    def _format_version(self) -> Tensor:
        return torch.tensor([flat_state_dict.FORMAT_VERSION], device="cpu")

    @property
    def _table_specs(self) -> Tensor:
        return flat_state_dict.encode_specs(self.embedding_specs, self.table_names)

    @property
    def _optimizer_name(self) -> Tensor:
        return flat_state_dict.encode_optimizer(self.optimizer, self.table_set.clock.starting_rate)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        storage = self._storage
        self.table_set.raise_late_error()
        storage.empty_cache()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            # torch.save would first copy a CUDA tensor, and torch.load would put it on the GPU.
            for name, buffer in storage.plain_buffers().items():
                destination[prefix + name] = storage.watched(
                    name, pinned.host_view(buffer.detach())
                )
            # A checkpoint fills this entry in place, before loading has chosen which rate holds.
            destination[prefix + LEARNING_RATE] = self.learning_rate_tensor.clone()
        if not self.table_set.is_fused:
            destination.pop(prefix + ANCHOR_NAME, None)
        for name in flat_state_dict.HEADER:
            destination[prefix + name] = getattr(self, name)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if is_loaded_apart(state_dict, prefix):
            return
        metadata, _, missing_keys, _, errors = rest
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *rest)
        if not (entries := entries_under(prefix, state_dict)):
            missing_keys += self.state_dict(prefix=prefix)
            return
        try:
            saved = self._read_state_dict(entries, metadata.get("assign_to_params_buffers"))
        except ValueError as error:
            errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
            return
        with Transaction() as transaction:
            for quantity, sources in saved.views.items():
                for array, source in zip(self._storage.arrays(quantity), sources, strict=True):
                    transaction.copy(array, source)
            transaction.resume(self.table_set, saved.progress)

        # Torch loads what a subclass has added, and reports the keys that are left.
        others = {prefix + key: entries[key] for key in saved.unexpected_keys}
        extra_key = prefix + "_extra_state"
        has_extra = type(self).set_extra_state is not nn.Module.set_extra_state
        if has_extra:
            others.pop(extra_key, None)
        load_all_but(self, self._own_names, others, prefix, *rest)
        if has_extra and extra_key in state_dict:
            self.set_extra_state(state_dict[extra_key])
        elif has_extra:
            missing_keys.append(extra_key)

    def check_state_dict(self, entries: dict[str, Any]) -> None:
        self._read_state_dict(entries, may_allocate=False)

    def _read_state_dict(self, entries: dict[str, Any], may_allocate: bool) -> Saved:
        options, specs = self.table_set.options, self.embedding_specs
        labels = [options.label(table) for table in range(len(specs))]
        added = {*self._parameters, *self._buffers, *self._modules} - self._own_names
        saved = flat_state_dict.read(entries, Expectation(specs, labels, options, added))
        if self.iter.is_meta:
            if not may_allocate:
                raise ValueError("the module is on meta: use to_empty() first, or assign=True")
            self.to_empty(device=entries.get(STEP, saved.views[options.weights][0]).device)
        return saved
