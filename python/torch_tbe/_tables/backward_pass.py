"""What a lookup needs to know of the backward pass that is running, and work left for its end."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._interrupts import uninterrupted
from .._torch_internals import (
    current_autograd_node,
    current_backward_pass,
    is_autograd_compiled,
    never_compile,
    queue_callback,
    will_execute_node,
)

Finish = Callable[[list[Any]], None]


def refuse_create_graph(sample_weights_need_gradient: bool) -> None:
    """For a backward, outside ``once_differentiable``, which turns gradients off."""
    if sample_weights_need_gradient and torch.is_grad_enabled():
        raise RuntimeError("create_graph=True is not supported with per_sample_weights")


def trains(anchor: Tensor, node: Any) -> bool:
    """Whether this pass would add to the ``grad`` of ``anchor``, whose node of the graph is given.

    ``autograd.grad`` adds to none, and ``backward(inputs=...)`` only to those of its inputs.
    """
    if is_autograd_compiled() or current_backward_pass() == -1:
        raise RuntimeError(
            "these tables need autograd's own engine; turn compiled_autograd and "
            "trace_autograd_ops off in torch._dynamo.config"
        )
    try:
        return anchor.requires_grad and will_execute_node(node)
    except RuntimeError:  # torch's answer for a parameter that is an input of autograd.grad
        if anchor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "autograd.grad, which make_graphed_callables captures, updates no fused table; "
                "capture loss.backward() with torch.cuda.graph"
            ) from None
        return False


def leave_for_the_end(key: Hashable, finish: Finish, item: object) -> None:
    """When the whole pass has succeeded, ``finish`` gets all the items that were left at ``key``.

    Keys are finished in the order of their first item, which is the same on every rank.
    """
    work = _work_of_this_pass()
    if key in work:
        work[key][1].append(item)
    else:
        work[key] = finish, [item]


def wait_at_the_end(wait: Callable[[], None]) -> None:
    """When the whole pass has succeeded, ``wait`` is called before any key is finished."""
    _work_of_this_pass().waits += (wait,)


def _work_of_this_pass() -> "_Work":
    this_pass = current_backward_pass()
    known = _work_by_pass.get(this_pass)
    if (work := None if known is None else known()) is None:
        work = _Work()
        _work_by_pass[this_pass] = weakref.ref(work, partial(_work_by_pass.pop, this_pass))
        queue_callback(work.end)
    return work


class _Work(dict[Hashable, tuple[Finish, list[Any]]]):
    """Only the engine refers to it, so the work of a pass that fails is dropped with the pass."""

    waits: tuple[Callable[[], None], ...] = ()

    @never_compile
    def end(self) -> None:
        # A pass that runs inside another, as under reentrant checkpointing, is part of that one.
        if (outer_node := current_autograd_node()) is not None:
            outer_node.register_hook(self._hand_to_outer_pass)
            return
        for wait in self.waits:
            wait()
        if len(self) == 1:
            ((finish, items),) = self.values()
            finish(items)
            return
        with uninterrupted():  # or some of a model's tables could be a step ahead of the others
            for finish, items in self.values():
                finish(items)

    def _hand_to_outer_pass(self, *_: object) -> None:
        for wait in self.waits:
            wait_at_the_end(wait)
        self.waits = ()
        for key, (finish, items) in self.items():
            for item in items:
                leave_for_the_end(key, finish, item)
        self.clear()  # the node keeps this hook


_work_by_pass: dict[int, "weakref.ref[_Work]"] = {}
