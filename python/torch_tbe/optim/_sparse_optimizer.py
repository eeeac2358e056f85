"""The update rules as a ``torch.optim.Optimizer``, applied to sparse gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._config import checks
from .._config.enums import SparseType, WeightDecayMode
from .._config.optim_type import OptimType
from .._config.optimizer import OptimizerConfig, learning_rate_of, read_optimizer
from .._config.options import DEFAULT_LEARNING_RATE
from .._config.quantity import WEIGHTS, buffer_names
from .._storage.clock import LEARNING_RATE
from .._storage.flat import FlatStorage
from .._storage.views import keep_memory_for_views, with_own_storage
from .._tables.gradient_layout import GradientLayout
from .._tables.sparse_gradient import mark_applied, unapplied_gradient
from .._tables.table_set import HasTableSet
from .._tables.transaction import Transaction
from .._torch_internals import uncompiled
from ._base import CheckedOptimizer, read_entry, refuse_scaled_clipping, require_header, spell_out

FORMAT_VERSION = 1


class _Group(dict[str, Any]):
    """Also answers to ``betas``."""

    def __missing__(self, name: str) -> Any:
        return read_entry(dict(self), name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update(spell_out(name, value))


def read_unfused_rule(**arguments: Any) -> OptimizerConfig:
    """Takes the arguments of ``read_optimizer``."""
    config = read_optimizer(**arguments)
    if config.type == OptimType.NONE:
        raise ValueError("optimizer is NONE; it must name an update rule")
    if config.decays_globally:
        raise ValueError(
            "weight_decay_mode DECOUPLE_GLOBAL needs a fused optimizer: lookups read its state"
        )
    return config


class SparseOptimizer(CheckedOptimizer):
    """Applies an update rule to the gradients of a module whose own optimizer is ``NONE``.

    ``step()`` applies a gradient once: a second step does nothing, and the next backward starts a
    new gradient. Clipping and stochastic rounding are set on the module.

    Args:
        module: A ``TableBatchedEmbeddingBags``, already on its device.
        optimizer: The rule.
        lr: The learning rate.
        weight_decay_mode, optimizer_state_dtypes, initial_accumulator_value: As for the module,
            but ``DECOUPLE_GLOBAL`` is refused.
        hyper_parameters: The rule's own, ``weight_decay`` and ``max_norm``. Like ``lr``, they are
            in ``param_groups[0]``, and may change between steps.

    Example:
        >>> from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
        >>> from torch_tbe.optim import SparseOptimizer
        >>> tbe = TableBatchedEmbeddingBags([(1000, 2)], optimizer=OptimType.NONE)
        >>> optimizer = SparseOptimizer(tbe, OptimType.EXACT_SGD, lr=0.5)
        >>> tbe(*pack_bags([[7]])).sum().backward()
        >>> optimizer.step()
        >>> tbe.split_embedding_weights()[0][7]
        tensor([-0.5000, -0.5000])
    """

    def __init__(
        self,
        module: HasTableSet,
        optimizer: OptimType,
        lr: float = DEFAULT_LEARNING_RATE,
        *,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        optimizer_state_dtypes: Mapping[str, SparseType | torch.dtype] | None = None,
        initial_accumulator_value: float = 0.0,
        **hyper_parameters: float,
    ) -> None:
        if not isinstance(module, HasTableSet):
            raise ValueError(
                f"module is a {type(module).__name__}, not a TableBatchedEmbeddingBags; sharded "
                "tables need torch_tbe.distributed.ShardedSparseOptimizer"
            )
        tables = self._tables = module.table_set
        if tables.is_fused:
            name = tables.options.config.type.name
            raise ValueError(f"the module's optimizer is {name}; it must be NONE")
        self._config = read_unfused_rule(
            optimizer=optimizer,
            weight_decay_mode=weight_decay_mode,
            optimizer_state_dtypes=optimizer_state_dtypes,
            initial_accumulator_value=initial_accumulator_value,
            **hyper_parameters,
        )
        group = _Group(params=list(self._weights().values()))
        super().__init__([group], {"lr": checks.non_negative(lr, "lr"), **self._config.tunable})
        if "beta1" in group:
            self.defaults["betas"] = group["betas"]
        self._start_states()
        self._describe()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler asks this before it steps."""
        refuse_scaled_clipping(self._tables.options.max_gradient)
        return False

    def _weights(self) -> dict[str, Tensor]:
        assert isinstance(self._tables.storage, FlatStorage)
        return self._tables.storage.weight_parameters()

    def _start_states(self) -> None:
        """Gives each weight buffer the state buffers of the same placement."""
        for name, weights in self._weights().items():
            state = self.state[weights]
            for quantity in self._config.states:
                buffer = name.replace(WEIGHTS, quantity.name)
                size = quantity.buffer_sizes(self._tables.storage.specs)[buffer]
                state[buffer] = _ops.allocate(buffer, [size], quantity.dtype, weights.device)
                keep_memory_for_views(state[buffer].fill_(quantity.initial_value))
        first = self.param_groups[0]["params"][0]
        self.state[first]["step"] = torch.zeros_like(self._tables.clock.step)

    def _describe(self) -> None:
        """The update sees a feature for each table, in the order of the gradients."""
        specs, weights = self._tables.storage.specs, self._tables.options.weights
        quantities = [weights, *self._config.states]
        self._gradient_layouts = [GradientLayout(specs, weights, name) for name in self._weights()]
        self._buffer_names = buffer_names(quantities, specs)
        places = _ops.places_in_flat_buffers(specs, quantities, self._buffer_names)
        features = [table for each in self._gradient_layouts for table in each.tables]
        self._layout = _ops.TableLayout.of(places, features)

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
        weights = self._weights()
        gradients = {name: unapplied_gradient(each) for name, each in weights.items()}
        if new := [each for each in gradients.values() if each is not None]:
            layouts = self._gradient_layouts
            self._update(
                _ops.RowGradients.join(e.read(weights[e.name], gradients[e.name]) for e in layouts)
            )
        for gradient in new:
            mark_applied(gradient)
        return loss

    def _update(self, gradients: _ops.RowGradients) -> None:
        tables, group, tunable = self._tables, self.param_groups[0], self._config.tunable
        changed = {name: group[name] for name in tunable if group[name] != tunable[name]}
        self._config = self._config.with_values(changed)
        tensors = self._weights() | self._state_tensors()
        rate = learning_rate_of(group, group["lr"])
        _ops.update(
            [tensors[name] for name in self._buffer_names],
            self._layout.with_frozen(tables.frozen) if tables.frozen else self._layout,
            gradients.as_batch(),
            gradients.values,
            rule=self._config.arguments,
            learning_rate=torch.full_like(tables.clock.tensors[LEARNING_RATE], rate),
            step=tensors["step"],
            seed=tables.clock.seed if tables.options.stochastic_rounding else None,
        )

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each state."""
        specs, tensors = self._tables.storage.specs, self._state_tensors()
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
            "tables": [[s.rows, s.dim, s.location.value] for s in self._tables.storage.specs],
        }

    def _prepare_load(self, state_dict: Mapping[str, Any], transaction: Transaction) -> None:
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
        for name, tensor in tensors.items():
            transaction.copy(tensor, saved[name])
        transaction.on_commit(self.param_groups[0].update, values)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": self._tables, "_config": self._config}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for tensor in self._state_tensors().values():
            keep_memory_for_views(tensor)
        self._describe()
