"""The update rules as a ``torch.optim.Optimizer``, applied to sparse gradients."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks, _library
from .._enums import OptimType, PoolingMode, SparseType, WeightDecayMode
from .._layout import allocate, buffer_names, describe_tables
from .._module import TableBatchedEmbeddingBags
from .._optimizer import OptimizerConfig, learning_rate_of
from .._options import DEFAULT_LEARNING_RATE
from .._sparse import GradientLayout
from .._uncompiled import uncompiled
from .._views import keep_memory_for_views, with_own_storage
from ._base import CheckedOptimizer, Commit, read_entry, require_header, spell_out

FORMAT_VERSION = 1


class _Group(dict[str, Any]):
    """Also answers to ``betas``."""

    def __missing__(self, name: str) -> Any:
        return read_entry(dict(self), name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update(spell_out(name, value))


class _Batch(NamedTuple):
    """Presents gradients to the update op: a feature for each table, a bag for each row."""

    trainable: set[int]
    layouts: list[GradientLayout]
    buffer_names: list[str]
    tables: Tensor
    feature_tables: Tensor


def _describe_batch(module: TableBatchedEmbeddingBags, config: OptimizerConfig) -> _Batch:
    specs, quantities = module.embedding_specs, [module._weights, *config.states]
    layouts = [GradientLayout(specs, module._weights, name) for name in module._weight_parameters()]
    names = buffer_names(quantities, specs)
    return _Batch(
        module._trainable,
        layouts,
        names,
        describe_tables(specs, quantities, names, module._trainable),
        torch.tensor([table for layout in layouts for table in layout.tables], device="cpu"),
    )


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def read_unfused_rule(
    optimizer: OptimType,
    weight_decay_mode: WeightDecayMode,
    state_dtypes: Mapping[str, object] | None,
    accumulator: float,
    values: Mapping[str, float],
) -> OptimizerConfig:
    config = OptimizerConfig(optimizer, weight_decay_mode, None, state_dtypes, accumulator, values)
    if config.type == OptimType.NONE:
        raise ValueError("optimizer is NONE; it must name an update rule")
    if config.decays_globally:
        raise ValueError(
            "weight_decay_mode DECOUPLE_GLOBAL needs a fused optimizer: lookups read its state"
        )
    return config


class SparseOptimizer(CheckedOptimizer):
    """Applies a fused optimizer's rule to the gradients of a module with ``OptimType.NONE``.

    The other arguments mean what they mean to the module, whose ``stochastic_rounding`` and seed
    apply. ``hyper_parameters`` (``eps``, ``weight_decay``, ...) and ``lr`` are in
    ``param_groups[0]``, and may change between steps.
    """

    def __init__(
        self,
        module: TableBatchedEmbeddingBags,
        optimizer: OptimType,
        lr: float = DEFAULT_LEARNING_RATE,
        *,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        optimizer_state_dtypes: Mapping[str, SparseType | torch.dtype] | None = None,
        initial_accumulator_value: float = 0.0,
        **hyper_parameters: float,
    ) -> None:
        if hasattr(module, "reshard"):
            raise ValueError("sharded tables need torch_tbe.distributed.ShardedSparseOptimizer")
        if module.optimizer != OptimType.NONE:
            raise ValueError(f"the module's optimizer is {module.optimizer.name}; it must be NONE")
        config = read_unfused_rule(
            optimizer,
            weight_decay_mode,
            optimizer_state_dtypes,
            initial_accumulator_value,
            hyper_parameters,
        )
        self._module = module
        self._config = config
        self._batch = _describe_batch(module, config)
        group = _Group(params=list(module._weight_parameters().values()))
        super().__init__([group], {"lr": _checks.non_negative(lr, "lr"), **config.tunable})
        if "beta1" in group:
            self.defaults["betas"] = group["betas"]
        self._start_states()

    def _start_states(self) -> None:
        """Gives each weight buffer the state buffers of the same placement."""
        module = self._module
        for name, weights in module._weight_parameters().items():
            state = self.state[weights]
            for quantity in self._config.states:
                buffer = name.replace(module._weights.name, quantity.name)
                size = quantity.buffer_sizes(module.embedding_specs)[buffer]
                state[buffer] = allocate(buffer, [size], quantity.dtype, weights.device)
                keep_memory_for_views(state[buffer].fill_(quantity.initial_value))
        self._first_state()["step"] = torch.zeros_like(module.iter)

    def _first_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[self.param_groups[0]["params"][0]]
        return state

    def _state_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for state in self.state.values() for name, tensor in state.items()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("a SparseOptimizer has one group, the weights of its module")
        super().add_param_group(param_group)

    @uncompiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if any(weights.grad is not None for weights in self.param_groups[0]["params"]):
            self._update()
        return loss

    def _update(self) -> None:
        module, group = self._module, self.param_groups[0]
        tunable = self._config.tunable
        if changed := {name: group[name] for name in tunable if group[name] != tunable[name]}:
            self._config.set(changed)
        rule = self._config.arguments
        if self._batch.trainable != module._trainable:
            self._batch = _describe_batch(module, self._config)
        batch = self._batch
        tensors = module._weight_parameters() | self._state_tensors()

        gradients = [layout.read(tensors[layout.name]) for layout in batch.layouts]
        rows = _join([gradient.rows for gradient in gradients])
        _library.update(
            [tensors[name] for name in batch.buffer_names],
            batch.tables,
            batch.feature_tables,
            rows,
            torch.arange(len(rows) + 1, device=rows.device),
            None,
            list(itertools.chain.from_iterable(gradient.row_counts for gradient in gradients)),
            PoolingMode.SUM.value,
            _join([gradient.values for gradient in gradients]),
            None,
            rule.optimizer,
            rule.parameters,
            torch.full_like(module.learning_rate_tensor, learning_rate_of(group, group["lr"])),
            tensors["step"],
            module.seed if module.stochastic_rounding else None,
            *rule[2:],
        )

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each state."""
        specs, tensors = self._module.embedding_specs, self._state_tensors()
        states = [state.views(specs, tensors.__getitem__) for state in self._config.states]
        return [[with_own_storage(views[table]) for views in states] for table in range(len(specs))]

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        saved["param_groups"][0] |= self._header()
        return saved

    def _header(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "optimizer": self._config.type.value,
            "tables": [[s.rows, s.dim, s.location.value] for s in self._module.embedding_specs],
        }

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> Commit:
        """Copies in place, where torch's own would cast the states to the weights' dtype."""
        group, header = state_dict["param_groups"][0], self._header()
        require_header(group, header)
        group = self._config.read_group(group)
        tensors = self._state_tensors()
        saved = {name: t for state in state_dict["state"].values() for name, t in state.items()}
        shapes = [{name: list(t.shape) for name, t in each.items()} for each in (saved, tensors)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the state dict has {shapes[0]}, but this optimizer {shapes[1]}")
        values = {name: value for name, value in group.items() if name not in ("params", *header)}

        def commit() -> None:
            for name, tensor in tensors.items():
                tensor.copy_(saved[name])
            self.param_groups[0] |= values

        return commit

    def __getstate__(self) -> dict[str, Any]:
        own = {"_module": self._module, "_config": self._config}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for tensor in self._state_tensors().values():
            keep_memory_for_views(tensor)
        self._batch = _describe_batch(self._module, self._config)
