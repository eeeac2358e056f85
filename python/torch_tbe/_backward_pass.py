"""What a lookup needs to know of the backward pass that is running, and work left for its end."""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ._uncompiled import uncompiled

_ENGINE = torch.autograd.Variable._execution_engine

Finish = Callable[[list[Any]], None]


def trains(anchor: Tensor, node: Any) -> bool:
    """Whether this pass would add to the ``grad`` of ``anchor``, whose node of the graph is given.

    ``autograd.grad`` adds to none, and ``backward(inputs=...)`` only to those of its inputs.
    """
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    is_compiled = compiler is not None and compiler.in_compiled_autograd_region
    if is_compiled or torch._C._current_graph_task_id() == -1:
        raise RuntimeError(
            "these tables need autograd's own engine; turn compiled_autograd and "
            "trace_autograd_ops off in torch._dynamo.config"
        )
    try:
        return anchor.requires_grad and torch._C._will_engine_execute_node(node)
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
    _current_work().by_key.setdefault(key, (finish, []))[1].append(item)


class _Work:
    """Only the engine refers to it, so the work of a pass that fails is dropped with the pass."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, tuple[Finish, list[Any]]] = {}

    def end(self) -> None:
        # A pass that runs inside another, as under reentrant checkpointing, is part of that one.
        if (outer_node := torch._C._current_autograd_node()) is not None:
            outer_node.register_hook(self._hand_to_outer_pass)
        else:
            _finish(self._take())

    def _hand_to_outer_pass(self, *_: object) -> None:
        for key, (finish, items) in self._take().items():
            for item in items:
                leave_for_the_end(key, finish, item)

    def _take(self) -> dict[Hashable, tuple[Finish, list[Any]]]:
        taken, self.by_key = self.by_key, {}
        return taken


@uncompiled
def _finish(by_key: dict[Hashable, tuple[Finish, list[Any]]]) -> None:
    with torch.no_grad():
        for finish, items in by_key.values():
            finish(items)


_work_by_pass: "weakref.WeakValueDictionary[int, _Work]" = weakref.WeakValueDictionary()


def _current_work() -> _Work:
    this_pass = torch._C._current_graph_task_id()
    if (work := _work_by_pass.get(this_pass)) is None:
        work = _work_by_pass[this_pass] = _Work()
        _ENGINE.queue_callback(work.end)
    return work
