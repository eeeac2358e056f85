"""Several optimizers as one, each under its key."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._interrupts import uninterrupted
from .._tables.parameters import PENDING, remove_pending, role_of
from .._tables.transaction import Peers, Transaction
from ._base import CheckedOptimizer, OptimizerView, ask_about_grad_scaler, require_header
from ._fused import FusedOptimizer

FORMAT_VERSION = 1

Keyed = tuple[str | None, Optimizer]


class CombinedOptimizer(OptimizerView):
    """Steps, saves and loads fused and dense optimizers together.

    Args:
        optims: Optimizers, and pairs ``(key, optimizer)``. An optimizer that has a key already
            keeps it, however deeply it is nested; the pair's key goes to those that have none.

    Example:
        >>> import torch
        >>> from torch_tbe import TableBatchedEmbeddingBags
        >>> from torch_tbe.optim import CombinedOptimizer
        >>> tables = TableBatchedEmbeddingBags([(1000, 16)], optimizer_key="tables")
        >>> dense = torch.optim.Adam(torch.nn.Linear(16, 1).parameters())
        >>> CombinedOptimizer([tables.fused_optimizer, ("dense", dense)]).optimizer_keys
        ['tables', 'dense']
    """

    def __init__(self, optims: Iterable[Optimizer | Keyed]) -> None:
        super().__init__()
        # As they were given, where ``optimizers`` flattens them. It is no public name.
        self.members = [_read_member(position, each) for position, each in enumerate(optims)]
        leaves = [optimizer for _, optimizer in self.optimizers]
        if len(set(leaves)) < len(leaves):
            raise ValueError("optims holds one optimizer twice, which would step it twice")
        for leaf in leaves:
            remove_pending(leaf)
        self._steps_tables = len(leaves) > 1 and any(
            role_of(each) == PENDING for group in self.param_groups for each in group["params"]
        )
        # Torch's schedulers look here for what every group has.
        for name, value in leaves[0].defaults.items() if leaves else ():
            if all(name in leaf.defaults for leaf in leaves):
                self.defaults[name] = value

    @property
    def optimizers(self) -> list[Keyed]:
        """The key and the optimizer of each one joined, with nested ones in their place."""
        result: list[Keyed] = []
        for given, member in self.members:
            if isinstance(member, CombinedOptimizer):
                inner = member.optimizers
            else:
                inner = [(getattr(member, "optimizer_key", None), member)]
            result += [(given if key is None else key, leaf) for key, leaf in inner]
        return result

    @property
    def optimizer_keys(self) -> list[str | None]:
        """The distinct keys. ``None`` stands for the optimizers without one."""
        return list(dict.fromkeys(key for key, _ in self.optimizers))

    def by_key(self, key: str | None) -> Optimizer:
        """The optimizer with a key or, if there are several, a combination of them.

        Args:
            key: One of ``optimizer_keys``.
        """
        chosen = [keyed for keyed in self.optimizers if keyed[0] == key]
        if not chosen:
            raise ValueError(f"no optimizer has the key {key!r}; known are {self.optimizer_keys}")
        return chosen[0][1] if len(chosen) == 1 else CombinedOptimizer(chosen)

    @property
    def param_groups(self) -> list[Any]:  # type: ignore[override]
        """The groups of all members."""
        return [group for _, member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        """The states of all members. A name that is taken gets its member's position in front."""
        result: dict[Any, Any] = {}
        for position, (_, optimizer) in enumerate(self.optimizers):
            for name, state in optimizer.state.items():
                result[f"{position}.{name}" if name in result else name] = state
        return result

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return ask_about_grad_scaler(member for _, member in self.members)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for _, member in self.members:
            member.zero_grad(set_to_none)

    def _step(self) -> None:
        if not self._steps_tables:
            self._step_members()
            return
        # Neither a failed read nor Ctrl-C may leave a part of the model a step ahead of the rest.
        fused = (each for _, each in self.optimizers if isinstance(each, FusedOptimizer))
        rows = [each.fetch_rows() for each in fused]
        with uninterrupted():
            self._step_members()
        del rows

    def _step_members(self) -> None:
        for _, member in self.members:
            member.step()

    def _header(self) -> dict[str, Any]:
        keys = [key for key, _ in self.optimizers]
        return {"format_version": FORMAT_VERSION, "optimizer_keys": keys}

    def _save(self) -> dict[str, Any]:
        return self._header() | {"optimizers": [save_optimizer(m) for _, m in self.members]}

    def peers(self) -> Peers | None:
        checked = [member for _, member in self.members if isinstance(member, CheckedOptimizer)]
        return next(filter(None, (member.peers() for member in checked)), None)

    def with_own_rows(self, saved: Any) -> Any:
        entries = saved.get("optimizers") if isinstance(saved, Mapping) else None
        given = entries if isinstance(entries, list) and len(entries) == len(self.members) else None
        moved = [
            member.with_own_rows(entry) if isinstance(member, CheckedOptimizer) else entry
            for (_, member), entry in zip(
                self.members, given or [None] * len(self.members), strict=True
            )
        ]
        return {**saved, "optimizers": moved} if given else saved

    def _prepare_load(self, saved: Mapping[str, Any], transaction: Transaction) -> None:
        require_header(saved, self._header())
        if len(saved["optimizers"]) != len(self.members):
            raise ValueError("the state dict's optimizers are nested in another way")
        for (_, member), entry in zip(self.members, saved["optimizers"], strict=True):
            prepare_optimizer_load(member, entry, transaction)

    def __repr__(self) -> str:
        lines = [f"  {key!r}: {type(optimizer).__name__}" for key, optimizer in self.optimizers]
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])


def _read_member(position: int, given: object) -> Keyed:
    key, optimizer = given if isinstance(given, tuple) and len(given) == 2 else (None, given)
    if not (isinstance(optimizer, Optimizer) and isinstance(key, str | None)):
        raise ValueError(
            f"optims[{position}] is {given!r}; allowed are an optimizer and (key, optimizer)"
        )
    return key, optimizer


def save_optimizer(optimizer: Optimizer) -> Any:
    """Its state dict, in a form that ``torch.distributed.checkpoint`` restores in full.

    That library loads only the entries that exist already, and torch's optimizers have none before
    their first step. It stores a tuple whole, so the dict is put in one, unless the parameters are
    sharded and each rank must save its own part.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    is_plain = all(type(parameter) in (Tensor, nn.Parameter) for parameter in parameters)
    saved = optimizer.state_dict()
    return (saved,) if is_plain and not isinstance(optimizer, OptimizerView) else saved


def prepare_optimizer_load(optimizer: Optimizer, entry: Any, transaction: Transaction) -> None:
    """Checks what ``save_optimizer`` gave, and has the transaction load it."""
    saved = entry[0] if isinstance(entry, tuple) else entry
    if isinstance(optimizer, CheckedOptimizer):
        optimizer.prepare_load(saved, transaction)
        return
    if "param_groups" in saved:
        found, own = (
            [len(group["params"]) for group in groups]
            for groups in (saved["param_groups"], optimizer.param_groups)
        )
        if found != own:
            raise ValueError(
                f"the state dict has groups of {found} parameters, but the "
                f"{type(optimizer).__name__} of {own}"
            )
    if isinstance(entry, tuple):
        transaction.attempt(optimizer.load_state_dict, saved, optimizer.state_dict())
    else:  # Its states are sharded, and a checkpoint fills them in place.
        transaction.on_commit(optimizer.load_state_dict, saved)
