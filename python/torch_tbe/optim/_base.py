"""The bases of this package's optimizers."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

Commit = Callable[[], None]


class CheckedOptimizer(torch.optim.Optimizer):
    """Checks all of a state dict before it loads any of it."""

    def _prepare_load(self, saved: Mapping[str, Any]) -> Commit:
        """Raises ValueError unless ``saved`` fits. Only the function returned changes anything."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in place. A dict that does not fit raises before any table's state changes."""
        self._prepare_load_with_hooks(state_dict)()

    def _prepare_load_with_hooks(self, saved: dict[str, Any]) -> Commit:
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        try:
            commit = self._prepare_load(saved)
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"the state dict is no {type(self).__name__}'s: {error!r}") from error

        def load() -> None:
            commit()
            for after in self._optimizer_load_state_dict_post_hooks.values():
                after(self)

        return load


class OptimizerView(CheckedOptimizer):
    """Its groups and state belong to something else: they are properties, and never stale."""

    def __init__(self) -> None:
        # Sets up the hooks. Optimizer.__init__ would also assign groups and state.
        self.__setstate__({"defaults": {}})

    def _step(self) -> None:
        raise NotImplementedError

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError(
            f"{type(self).__name__} takes no further groups; join optimizers in a CombinedOptimizer"
        )

    def state_dict(self) -> dict[str, Any]:
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        saved = self._save()
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def __getstate__(self) -> dict[str, Any]:
        """Like torch's, without hooks and the ``step`` that a scheduler has put in."""
        return {k: v for k, v in vars(self).items() if k != "step" and not k.endswith("_hooks")}


def refuse_grad_scaler() -> NoReturn:
    raise RuntimeError(
        "a GradScaler cannot take a fused optimizer, whose update is made in backward with the "
        "scaled gradient; use bfloat16 without a scaler, or optimizer=OptimType.NONE with a "
        "SparseOptimizer"
    )


def require_header(saved: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    for name, own in header.items():
        if (found := saved.get(name)) != own:
            raise ValueError(f"the state dict has {name} {found!r}, but this optimizer {own!r}")


def read_entry(values: Mapping[str, Any], name: str) -> Any:
    """One of a group's hyper-parameters, or ``betas``, as torch's schedulers call the pair."""
    return (values["beta1"], values["beta2"]) if name == "betas" else values[name]


def spell_out(name: str, value: Any) -> dict[str, Any]:
    """What assigning to a group's ``name`` sets."""
    return dict(zip(("beta1", "beta2"), value, strict=True)) if name == "betas" else {name: value}
