"""Keeps ``torch.compile`` away from code that is written for real tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Like ``torch.compiler.disable``, without the seconds that importing the compiler takes.

    Asking ``is_compiling()`` is not enough. Where the compiler gives up on a function, as it does
    after too many recompilations, it still compiles each function that this one calls.
    """
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

    return cast(_Function, call)


def never_compile(function: _Function) -> _Function:
    """Costs a call nothing, but does not keep the compiler from tracing into it from a caller."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
