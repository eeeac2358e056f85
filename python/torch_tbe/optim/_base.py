"""The bases of this package's optimizers."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._tables.transaction import Peers, Transaction


class CheckedOptimizer(torch.optim.Optimizer):
    """Checks all of a state dict before it loads any of it."""

    def _prepare_load(self, saved: Mapping[str, Any], transaction: Transaction) -> None:
        """Raises ValueError unless ``saved`` fits. It leaves every change to the transaction."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in place. A dict that does not fit raises before any table's state changes."""
        peers = self.peers()
        with Transaction(peers) as transaction:
            state_dict = self.with_own_rows(state_dict)
            with nullcontext() if peers is None else peers.together():
                self.prepare_load(state_dict, transaction)

    def peers(self) -> Peers | None:
        """The ranks that load together, if it has sharded tables. For this package's own use."""
        return None

    def with_own_rows(self, saved: Any) -> Any:
        """The dict as if it had been saved under the present plan. For this package's own use.

        All ranks call it, so it must take a dict of any shape; the load then checks that.
        """
        return saved

    def prepare_load(self, saved: dict[str, Any], transaction: Transaction) -> None:
        """``load_state_dict`` as a part of a larger load. It is for this package's own use."""
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        try:
            self._prepare_load(saved, transaction)
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"the state dict is no {type(self).__name__}'s: {error!r}") from error
        for after in self._optimizer_load_state_dict_post_hooks.values():
            transaction.on_commit(after, self)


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
        'scaled gradient; give the tables update_on="step", or use bfloat16 without a scaler'
    )


def refuse_scaled_clipping(max_gradient: float | None) -> None:
    if max_gradient is not None:
        raise RuntimeError(
            "a GradScaler cannot take tables with gradient_clipping, which would clamp the scaled "
            "gradient; call clip_grad_value_ after unscale_ instead"
        )


def ask_about_grad_scaler(optimizers: Iterable[object]) -> bool:
    """A GradScaler reads this attribute before it steps. An optimizer that refuses one raises."""
    for optimizer in optimizers:
        getattr(optimizer, "_step_supports_amp_scaling", None)
    return False


def require_like(label: str, own: Tensor, saved: object) -> None:
    if not isinstance(saved, Tensor) or saved.is_meta or saved.layout != torch.strided:
        raise ValueError(f"{label} is not a dense tensor with data")
    if saved.shape != own.shape or saved.is_floating_point() != own.is_floating_point():
        raise ValueError(
            f"{label} is {saved.dtype} of shape {list(saved.shape)} in the state dict, but "
            f"{own.dtype} of shape {list(own.shape)} in the module"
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
