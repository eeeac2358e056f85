"""A module's fused optimizer as a ``torch.optim.Optimizer``."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._enums import OptimType
from .._layout import PREV_ITER
from .._optimizer import MAX_STEP, learning_rate_of
from .._tables import Tables
from ._base import Commit, OptimizerView, read_entry, refuse_grad_scaler, require_header, spell_out

FORMAT_VERSION = 1


class _Group(MutableMapping[str, Any]):
    """A parameter group that keeps no hyper-parameter itself: it reads and sets the module's."""

    def __init__(self, module: Tables[Any]) -> None:
        self._module = module
        self._others: dict[str, Any] = {"params": []}  # and what schedulers add

    def hyper_parameters(self) -> dict[str, float]:
        return {"lr": self._module.get_learning_rate()} | self._module._config.tunable

    def __getitem__(self, name: str) -> Any:
        if name in self._others:
            return self._others[name]
        return read_entry(self.hyper_parameters(), name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            self._module.set_learning_rate(learning_rate_of(self._others, value))
        elif name == "betas" or name in self._module._config.values:
            self._module.update_hyper_parameters(spell_out(name, value))
        else:
            self._others[name] = value

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name == "initial_lr" and name not in self._others:
            default = self._module._begin_schedule()
        return super().setdefault(name, default)

    def __delitem__(self, name: str) -> None:
        del self._others[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._others, *self.hyper_parameters()])

    def __len__(self) -> int:
        return len(self._others) + len(self.hyper_parameters())

    def __repr__(self) -> str:
        return repr(dict(self))


class FusedOptimizer(OptimizerView):
    """What the fused optimizers share, wherever the rows lie."""

    def __init__(self, module: Tables[Any]) -> None:
        if not isinstance(module, Tables):
            raise ValueError(
                f"{type(self).__name__} cannot take a {type(module).__name__}; "
                "use a module's fused_optimizer"
            )
        if module.optimizer == OptimType.NONE:
            raise ValueError("the module's optimizer is NONE; train it with a SparseOptimizer")
        super().__init__()
        self._module = module
        self._group = _Group(module)
        self.defaults |= self._group.hyper_parameters()
        if "betas" in self._group:
            self.defaults["betas"] = self._group["betas"]
        tables = module.table_names or [f"table_{t}" for t in range(len(module.embedding_specs))]
        self._names = [f"{name}.weight" for name in _made_distinct(tables)]

    @property
    def optimizer_key(self) -> str | None:
        return self._module.optimizer_key

    @property
    def param_groups(self) -> list[Any]:  # type: ignore[override]
        return [self._group]

    @property
    def params(self) -> dict[str, Any]:
        """A view of each table's weights, by parameter name."""
        return dict(zip(self._names, self._module.split_embedding_weights(), strict=True))

    @property
    def state(self) -> dict[str, dict[str, Any]]:  # type: ignore[override]
        """Views of each table's states, by parameter name and state name."""
        states = [state.name for state in self._module._config.states]
        return {
            name: dict(zip(states, views, strict=True))
            for name, views in zip(self._names, self._module.split_optimizer_states(), strict=True)
        }

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler asks this before it steps."""
        refuse_grad_scaler()

    def _step(self) -> None:
        """Backward has made the update."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Has nothing to do: a fused update leaves no gradient."""

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return self.state

    def _header(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "optimizer": self._module.optimizer.value,
            "optimizer_key": self.optimizer_key,
        }

    def _save(self) -> dict[str, Any]:
        return self._header() | {
            "step": self._module.get_optimizer_step(),
            "state": self._saved_state(),
            "param_groups": [dict(self._group) | {"params": list(self._names)}],
        }

    def _prepare_load(self, saved: Mapping[str, Any]) -> Commit:
        require_header(saved, self._header())
        group = dict(saved["param_groups"][0])
        require_header(group, {"params": self._names})
        del group["params"]
        step = _checks.integer(saved["step"], "step", 0, MAX_STEP)
        group = self._module._config.read_group(group)

        frozen = self._module.frozen_tables
        copies: list[tuple[Tensor, Tensor]] = []
        for table, (name, own) in enumerate(self._saved_state().items()):
            found = saved["state"].get(name, {})
            if found.keys() != own.keys():
                raise ValueError(
                    f"{name} has the states {list(found)} in the state dict, but needs {list(own)}"
                )
            pairs = {s: self._pair(f"{s} of {name}", own[s], found[s]) for s in own}
            if table in frozen:  # loading its weights pays their decay, which is owed only once
                pairs.pop(PREV_ITER, None)
            copies += pairs.values()

        @torch.no_grad()
        def commit() -> None:
            for target, source in copies:
                target.copy_(source)
            self._module.set_optimizer_step(step)
            self._group.update(group)
            self._module._stop_decay(frozen)

        return commit

    def _pair(self, label: str, own: Any, saved: Any) -> tuple[Tensor, Tensor]:
        """The target and the source of the copy that loads one state."""
        require_like(label, own, saved)
        return own, saved


def _made_distinct(names: list[str]) -> list[str]:
    numbered = [f"{name}_{position}" for position, name in enumerate(names)]
    uses = Counter(names)
    plain = [name if uses[name] == 1 else numbered[t] for t, name in enumerate(names)]
    return plain if len(set(plain)) == len(plain) else numbered


def require_like(label: str, own: Tensor, saved: object) -> None:
    if not isinstance(saved, Tensor) or saved.is_meta or saved.layout != torch.strided:
        raise ValueError(f"{label} is not a dense tensor with data")
    if saved.shape != own.shape or saved.is_floating_point() != own.is_floating_point():
        raise ValueError(
            f"{label} is {saved.dtype} of shape {list(saved.shape)} in the state dict, but "
            f"{own.dtype} of shape {list(own.shape)} in the module"
        )


class EmbeddingFusedOptimizer(FusedOptimizer):
    """The optimizer of tables in memory, reached as ``module.fused_optimizer``.

    Backward makes the updates, so ``step()`` does nothing. What is set in ``param_groups[0]``
    holds from the next forward call on.
    """

    def __init__(self, module: Tables[Tensor]) -> None:
        super().__init__(module)
        if not isinstance(module.split_embedding_weights()[0], Tensor):
            raise ValueError("SSD tables need a KeyValueEmbeddingFusedOptimizer")


class KeyValueEmbeddingFusedOptimizer(FusedOptimizer):
    """The same for SSD tables. ``state`` holds lazy views.

    A row's states lie in the store beside its weights, and are saved with them: the state dict
    holds only the step and the hyper-parameters.
    """

    _module: Any

    def __init__(self, module: Tables[Any]) -> None:
        super().__init__(module)
        if isinstance(module.split_embedding_weights()[0], Tensor):
            raise ValueError("tables in memory need an EmbeddingFusedOptimizer")

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return {name: {} for name in self._names}

    def _prepare_load(self, saved: Mapping[str, Any]) -> Commit:
        commit, step = super()._prepare_load(saved), self._module.get_optimizer_step()
        if saved["step"] != step and not self._module._rows.is_being_loaded:
            raise ValueError(
                f"the state dict has step {saved['step']}, but the stored rows and their states "
                f"are of step {step}; first load those, from a snapshot or a checkpoint"
            )
        return commit
