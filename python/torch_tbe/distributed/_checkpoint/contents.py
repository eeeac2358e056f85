"""What a checkpoint holds of each thing in ``state``, and how that is given back to it.

Torch loads only the entries that it is asked for, and a new object may lack some that were saved.
But torch stores a tuple whole, so a value is put in one where that is possible. Any other value is
given its missing entries before it is loaded.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._config.entries import VERSION_KEY, is_loaded_apart, mark_loaded_apart
from ..._modules.base import TablesModule
from ..._tables.transaction import Transaction
from ..._torch_internals import module_inside_compiled
from ...optim._combined import CombinedOptimizer, prepare_optimizer_load, save_optimizer
from .._named_tables import NamedTables
from .per_rank import is_sharded
from .reader import Reader, plain_name

_SMALL_BYTES = 1 << 20


class Leaf(NamedTuple):
    """A place in nested state dicts."""

    parent: Any
    key: str | int

    @property
    def value(self) -> Any:
        return self.parent[self.key]


def leaves_of(container: Any, prefix: str) -> Iterator[tuple[str, Leaf]]:
    for key in container if isinstance(container, Mapping) else range(len(container)):
        if _is_container(container[key]):
            yield from leaves_of(container[key], f"{prefix}{key}.")
        else:
            yield plain_name(f"{prefix}{key}"), Leaf(container, key)


def _is_container(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(each, Tensor) or _is_container(each) for each in value)
    return isinstance(value, Mapping)


def _has(value: Any, test: Callable[[Any], bool]) -> bool:
    return any(test(leaf.value) for _, leaf in leaves_of([value], ""))


class Contents:
    """``dicts`` is to be saved or, with a ``reader``, filled from it for ``prepare()``."""

    def __init__(self, state: Mapping[str, Any], reader: Reader | None = None) -> None:
        if not isinstance(state, Mapping):
            raise ValueError(
                f'state is a {type(state).__name__}; give a dict such as {{"model": model}}'
            )
        self._reader = reader
        self._in_tuples: list[Leaf] = []
        self.dicts: dict[str, Any] = {}
        self._before: dict[str, dict[str, Any]] = {}  # of the modules, for a load that is undone
        self._state = {name: _unwrapped(value) for name, value in state.items()}
        for name, value in self._state.items():
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        dicts = self.dicts
        if isinstance(value, Optimizer):
            dicts[name] = save_optimizer(value)
            if self._reader is not None:
                _complete_optimizer(value, dicts[name], f"{name}.", self._reader)
        elif isinstance(value, nn.Module):
            dicts[name] = value.state_dict()
            for prefix, module in _modules_in(value, dicts[name], NamedTables):
                dicts[name].update(module.table_entries(prefix))
            if self._reader is not None:
                self._before[name] = _kept_for_undoing(dicts[name])
            for key, entry in dicts[name].items():
                if key.endswith("_extra_state") and _is_container(entry):
                    self._keep_whole(Leaf(dicts[name], key), plain_name(f"{name}.{key}"))
        elif hasattr(value, "load_state_dict"):
            dicts[name] = value.state_dict()
            self._keep_whole(Leaf(dicts, name), name)
        else:
            if value is None and self._reader is not None and name in self._reader:
                value = self._reader.blank(name)
            dicts[name] = value
            if _has(value, torch.is_tensor):  # these load in place
                self._complete(value, name)
            else:
                dicts[name] = (value,)
                self._in_tuples.append(Leaf(dicts, name))

    def _keep_whole(self, leaf: Leaf, name: str) -> None:
        """Version 1 stored these entry by entry."""
        if _has(leaf.value, is_sharded) or (self._reader is not None and name not in self._reader):
            self._complete(leaf.value, name)
        else:
            leaf.parent[leaf.key] = (leaf.value,)
            self._in_tuples.append(leaf)

    def _complete(self, container: Any, name: str) -> None:
        """Adds each saved entry that it lacks, to the innermost dict that the name leads to."""
        if self._reader is None or not isinstance(container, MutableMapping):
            return
        for key, inner in container.items():
            self._complete(inner, f"{name}.{key}")
        known = dict(leaves_of(container, f"{name}."))
        for saved in self._reader.names_under(f"{name}."):
            if saved not in known:
                container[saved.removeprefix(f"{name}.")] = self._reader.blank(saved)

    def unsharded_modules(self) -> Iterator[tuple[str, str, TablesModule[Any]]]:
        """Each with the name of the dict that it is in, and what its keys begin with there."""
        for name, value in self._modules().items():
            for prefix, module in _modules_in(value, self.dicts[name], TablesModule):
                yield name, prefix, module

    def named_tables(self) -> Iterator[NamedTables]:
        for name, value in self._modules().items():
            yield from (module for _, module in _modules_in(value, self.dicts[name], NamedTables))

    def _modules(self) -> dict[str, nn.Module]:
        return {name: each for name, each in self._state.items() if isinstance(each, nn.Module)}

    def copy_small_tensors(self) -> list[Tensor]:
        """Replaces the modules' small tensors by copies, which can be filled without harm."""
        copies = []
        for name in self._modules():
            entries = self.dicts[name]
            for key, entry in entries.items():
                if _is_small_tensor(entry):
                    entries[key] = entry.detach().clone()
                    copies.append(entries[key])
        return copies

    def prepare(self, state: MutableMapping[str, Any], transaction: Transaction) -> None:
        """Has the transaction give everything back, once it has filled the large tensors."""
        whole = {leaf.key for leaf in self._in_tuples if leaf.parent is self.dicts}
        for leaf in self._in_tuples:
            (leaf.parent[leaf.key],) = leaf.value
        # Modules come first, since an optimizer's learning rate holds over theirs.
        for name, module in self._modules().items():
            self._attempt_module(name, module, transaction)
            transaction.on_commit(module.load_state_dict, self.dicts[name])
        for name, target in self._state.items():
            if isinstance(target, nn.Module):
                continue
            saved = self.dicts[name]
            if isinstance(target, Optimizer):
                prepare_optimizer_load(target, saved, transaction)
            elif not hasattr(target, "load_state_dict"):
                transaction.on_commit(state.__setitem__, name, saved)
            elif name in whole:
                old = copy.deepcopy(target.state_dict())
                transaction.attempt(target.load_state_dict, saved, old)
            else:
                transaction.on_commit(target.load_state_dict, saved)

    def _attempt_module(self, name: str, module: nn.Module, transaction: Transaction) -> None:
        """A module that will refuse its state must do so before its large tensors are filled.

        So it first loads all but the tables. The large entries are still its own tensors.
        """
        new, old = copy.copy(self.dicts[name]), self._before[name]
        unsharded = [prefix for own, prefix, _ in self.unsharded_modules() if own == name]
        starts = (key.removesuffix(VERSION_KEY) for key in new if key.endswith(VERSION_KEY))
        for prefix in unsharded + [each for each in starts if is_loaded_apart(new, each)]:
            mark_loaded_apart(new, prefix)
            mark_loaded_apart(old, prefix)
        transaction.attempt(module.load_state_dict, new, old)


def _modules_in(model: nn.Module, saved: Any, kind: type[Any]) -> Iterator[tuple[str, Any]]:
    """Those of that kind whose entries are in ``saved``, with what their keys begin with."""
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(module, kind) and prefix + VERSION_KEY in saved:
            yield prefix, module


def _is_small_tensor(entry: object) -> bool:
    if not isinstance(entry, Tensor) or is_sharded(entry) or entry.layout != torch.strided:
        return False
    return entry.nbytes <= _SMALL_BYTES


def _kept_for_undoing(entries: dict[str, Any]) -> dict[str, Any]:
    result = copy.copy(entries)
    for key, entry in entries.items():
        if _is_small_tensor(entry):
            result[key] = entry.detach().clone()
        elif not _has(entry, is_sharded) and not isinstance(entry, Tensor):
            result[key] = copy.deepcopy(entry)
    return result


def _complete_optimizer(optimizer: Optimizer, own: Any, prefix: str, reader: Reader) -> None:
    """Before its first step, one with sharded parameters has none of the states that were saved."""
    if isinstance(optimizer, CombinedOptimizer):
        for position, (_, member) in enumerate(optimizer.members):
            at = f"{prefix}optimizers.{position}."
            _complete_optimizer(member, own["optimizers"][position], at, reader)
    elif isinstance(own, Mapping) and "format_version" not in own and "state" in own:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for name in reader.names_under(f"{prefix}state."):
            index, _, key = name.removeprefix(f"{prefix}state.").partition(".")
            if not index.isdecimal() or int(index) >= len(parameters):
                continue  # an optimizer that goes by names has all its states from the start
            parameter, states = (
                parameters[int(index)],
                own["state"].setdefault(int(index), {}),
            )
            if key not in states:
                is_alike = reader.shape(name) == list(parameter.shape) and key != "step"
                states[key] = torch.zeros_like(parameter) if is_alike else reader.blank(name)
        for position, group in enumerate(own.get("param_groups", [])):  # what schedulers add
            for name in reader.names_under(at := f"{prefix}param_groups.{position}."):
                group.setdefault(name.removeprefix(at), reader.blank(name))


def _unwrapped(value: Any) -> Any:
    """The module inside DDP and ``torch.compile``, in whichever order they were applied."""
    if isinstance(value, nn.parallel.DistributedDataParallel):
        return _unwrapped(value.module)
    if isinstance(value, nn.Module) and (inside := module_inside_compiled(value)) is not None:
        return _unwrapped(inside)
    return value
