"""The parameters of tables, and what a torch optimizer that is given them does.

Fused tables are buffers. But autograd calls a backward only on the way to something that requires
a gradient, so their module has an empty parameter, its anchor.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

ANCHOR, WEIGHTS, SHARDED_GRADIENT = "anchor", "weights", "sharded gradient"  # a parameter's roles

_TAKE_SPARSE_GRADIENTS = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
_SPARSE_OPTIMIZERS = {WEIGHTS: "SparseOptimizer", SHARDED_GRADIENT: "ShardedSparseOptimizer"}


def give_role(parameter: Tensor, role: str) -> None:
    """A copy of the parameter needs its role anew."""
    _watch_optimizers()
    vars(parameter)["_role_in_tables"] = role


def _role_of(parameter: object) -> str | None:
    return getattr(parameter, "_role_in_tables", None)


def dense_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The model's parameters except those of unfused tables: the ones for a torch optimizer.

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
    return (each for each in model.parameters() if _role_of(each) not in _SPARSE_OPTIMIZERS)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


# With the number of groups that were searched.
_ours_by_optimizer: MutableMapping[Optimizer, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()


def _ours_in(optimizer: Optimizer) -> list[Any]:
    if torch.compiler.is_compiling() or type(optimizer).__module__.startswith("torch_tbe."):
        return []
    groups, ours = _ours_by_optimizer.get(optimizer, (0, []))
    if groups != len(optimizer.param_groups):
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        ours = list(filter(_role_of, parameters))
        _ours_by_optimizer[optimizer] = len(optimizer.param_groups), ours
    return ours


def _before_step(optimizer: Optimizer, *_: object) -> None:
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    for parameter in _ours_in(optimizer):
        role, gradient = _role_of(parameter), parameter.grad
        if role == ANCHOR:
            # set_state_dict wants a state for every parameter, and a state needs a gradient.
            takes_one = is_torchs and not isinstance(optimizer, torch.optim.SparseAdam)
            if takes_one and parameter.requires_grad and parameter not in optimizer.state:
                parameter.grad = torch.zeros_like(parameter)
        elif gradient is not None:
            takes_it = not is_torchs or isinstance(optimizer, _TAKE_SPARSE_GRADIENTS)
            if role == SHARDED_GRADIENT or (gradient.is_sparse and not takes_it):
                raise RuntimeError(
                    f"{type(optimizer).__name__} cannot train tables with optimizer NONE; give it "
                    "torch_tbe.optim.dense_parameters(model), and the tables to a "
                    + _SPARSE_OPTIMIZERS[str(role)]
                )


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """An anchor keeps no gradient, since clipping by the infinity norm fails on an empty one."""
    for parameter in _ours_in(optimizer):
        if _role_of(parameter) == ANCHOR:
            parameter.grad = None
