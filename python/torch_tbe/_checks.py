"""Checks of single arguments, with messages that say what is allowed."""

import math
import operator
import sys
import warnings
from typing import Any

_LIBRARIES = ("torch_tbe", "torch")


def integer(value: Any, name: str, low: int, high: int) -> int:
    """``value`` as an int in [low, high]."""
    try:
        result = operator.index(value)
    except TypeError:
        result = None
    if result is None or isinstance(value, bool) or not low <= result <= high:
        raise ValueError(f"{name} is {value!r}; allowed are the integers {low} to {high}")
    return result


def non_negative(value: Any, name: str, limit: float = math.inf) -> float:
    """``value`` as a float in [0, limit)."""
    result = float(value) if hasattr(value, "__float__") else math.nan
    if not 0 <= result < limit:
        raise ValueError(f"{name} is {value!r}; allowed are the numbers in [0, {limit:g})")
    return result


def warn(message: str) -> None:
    """Points at the first caller that is neither in this package nor in torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
