"""The parameters of tables, and what a torch optimizer that is given them does.

Fused tables are buffers. But autograd calls a backward only on the way to something that requires
a gradient, so their module has an empty parameter, its anchor.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# A parameter's roles. The last two have a pending gradient: in step mode, and of unfused shards.
ANCHOR, WEIGHTS, PENDING, SHARDED_GRADIENT = "anchor", "weights", "pending", "sharded gradient"

_TAKE_SPARSE_GRADIENTS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
_SPARSE_OPTIMIZERS = {WEIGHTS: "SparseOptimizer", SHARDED_GRADIENT: "ShardedSparseOptimizer"}


def give_role(parameter: Tensor, role: str) -> None:
    """A copy of the parameter needs its role anew."""
    _watch_optimizers()
    vars(parameter)["_role_in_tables"] = role


def role_of(parameter: object) -> str | None:
    return getattr(parameter, "_role_in_tables", None)


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The model's parameters except those that stand for tables: the ones for a torch optimizer.

    Args:
        model: Any module, with or without tables in it.

    Example:
        >>> import torch
        >>> from torch_tbe import OptimType, TableBatchedEmbeddingBags
        >>> from torch_tbe.optim import dense_parameters
        >>> tables = TableBatchedEmbeddingBags([(1000, 16)], optimizer=OptimType.NONE)
        >>> model = torch.nn.ModuleList([tables, torch.nn.Linear(16, 1)])
        >>> [list(each.shape) for each in dense_parameters(model)]
        [[1, 16], [1]]
    """
    return (each for each in model.parameters() if role_of(each) in (None, ANCHOR))


def remove_pending(optimizer: Optimizer) -> None:
    """Takes the tables' pending gradients from an optimizer that was given all parameters."""
    pending = [each for each in _ours_in(optimizer) if role_of(each) == PENDING]
    for group in optimizer.param_groups if pending else []:
        own = [name for name, value in optimizer.defaults.items() if group[name] != value]
        if own and group["params"] and all(map(role_of, group["params"])):
            raise ValueError(
                f"a group of the {type(optimizer).__name__} has only tables, so its {own[0]} would "
                "have no effect; set that in their constructor, or on their fused_optimizer"
            )
    for parameter in pending:
        optimizer.state.pop(parameter, None)
        for group in optimizer.param_groups:
            kept = [each is not parameter for each in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = list(itertools.compress(group[key], kept))
    if pending:
        _removed_from.setdefault(optimizer, []).extend(pending)
        del _ours_by_optimizer[optimizer]


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


# With the number of groups that were searched.
_ours_by_optimizer: MutableMapping[Optimizer, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()
_removed_from: MutableMapping[Optimizer, list[Any]] = weakref.WeakKeyDictionary()


def _ours_in(optimizer: Optimizer) -> list[Any]:
    # A wrapper, such as Lightning's or Accelerate's, shows the groups of another optimizer.
    if torch.compiler.is_compiling() or "param_groups" not in vars(optimizer):
        return []
    if type(optimizer).__module__.startswith("torch_tbe."):
        return []
    groups, ours = _ours_by_optimizer.get(optimizer, (0, []))
    if groups != len(optimizer.param_groups):
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        ours = list(filter(role_of, parameters))
        _ours_by_optimizer[optimizer] = len(optimizer.param_groups), ours
    return ours


def _before_step(optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    for parameter in _ours_in(optimizer):
        role = role_of(parameter)
        if role == PENDING:
            optimizer.state.setdefault(parameter, {})
        elif role == ANCHOR:
            # set_state_dict wants a state for every parameter, and a state needs a gradient.
            takes_one = is_torchs and not isinstance(optimizer, torch.optim.SparseAdam)
            if takes_one and parameter.requires_grad and parameter not in optimizer.state:
                parameter.grad = torch.zeros_like(parameter)
        elif (gradient := parameter.grad) is not None:
            takes_it = not is_torchs or isinstance(optimizer, _TAKE_SPARSE_GRADIENTS)
            if role == SHARDED_GRADIENT or (gradient.is_sparse and not takes_it):
                raise RuntimeError(
                    f"{type(optimizer).__name__} cannot train tables with optimizer NONE; give it "
                    "torch_tbe.optim.dense_parameters(model), and the tables to a "
                    + _SPARSE_OPTIMIZERS[str(role)]
                )
    if not _show_pending(optimizer, False):
        return None
    closure = keywords.get("closure") or next(iter(arguments[1:]), None)
    if closure is None:
        return None
    return arguments[:1], keywords | {"closure": partial(_with_pending, optimizer, closure)}


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """An anchor keeps no gradient, since clipping by the infinity norm fails on an empty one."""
    if torch.compiler.is_compiling():
        return
    _show_pending(optimizer, True)
    for parameter in [*_ours_in(optimizer), *_removed_from.get(optimizer, ())]:
        if role_of(parameter) == ANCHOR:
            parameter.grad = None
        elif role_of(parameter) == PENDING:
            parameter.pending.note_dense_step()


def _show_pending(optimizer: Optimizer, is_shown: bool) -> bool:
    """A torch optimizer would apply a pending gradient to its empty parameter.

    So while it steps, it has a stand-in without a gradient. Returns whether it needs any.
    """
    pending = [each for each in _ours_in(optimizer) if role_of(each) == PENDING]
    for parameter in pending:
        stand_in = vars(parameter).setdefault("_stand_in", parameter.detach())
        old, new = (stand_in, parameter) if is_shown else (parameter, stand_in)
        for group in optimizer.param_groups:
            group["params"][:] = [new if each is old else each for each in group["params"]]
    return bool(pending)


def _with_pending(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    """A step's closure may zero or clip the optimizer's gradients."""
    _show_pending(optimizer, True)
    loss = closure()
    _show_pending(optimizer, False)
    return loss
