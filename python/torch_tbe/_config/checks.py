"""Checks of single arguments, with messages that say what is allowed."""

import inspect
import math
import operator
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
    try:
        result = float(value) if hasattr(value, "__float__") else math.nan
    except (OverflowError, TypeError, ValueError, RuntimeError):  # a huge integer, or an array
        result = math.nan
    if not 0 <= result < limit:
        raise ValueError(f"{name} is {value!r}; allowed are the numbers in [0, {limit:g})")
    return result


def local_path(value: object, name: str, kind: str = "directory") -> str:
    """``value`` as the path of a directory, or of another ``kind`` of thing."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{name} is {value!r}; it must be the path of a {kind}")
    if isinstance(value, str) and re.match(r"[A-Za-z][\w+.:-]*://", value):
        raise ValueError(f"{name} is {value!r}, but a URL is not supported; give a path")
    return os.path.realpath(value)


def device(given: torch.device | str | int | None) -> torch.device:
    """With its index, as a tensor's has."""
    chosen = torch.get_default_device() if given is None else torch.device(given)
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {chosen}; allowed are cpu and cuda")
    return torch.empty(0, device=chosen).device


def dense_tensor(value: Any, name: str) -> Tensor:
    """``value``, if its elements can be read. Torch crashes on a tensor that lost its storage."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is not a dense tensor, but of type {type(value).__name__}")
    if value.is_meta or value.is_nested or value.layout != torch.strided or _is_shrunk(value):
        raise ValueError(f"{name} is not a dense tensor with data")
    return value


def _is_shrunk(tensor: Tensor) -> bool:
    is_plain = not torch.compiler.is_compiling() and type(tensor) in (Tensor, torch.nn.Parameter)
    if not is_plain or tensor.numel() == 0:
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
    return end > tensor.untyped_storage().nbytes()


def name_tables_in(error: Exception, label: Callable[[int], str]) -> None:
    """The ops know tables by number only."""
    if error.args and isinstance(error.args[0], str):
        text = re.sub(r"(?<=, )table (\d+)", lambda m: label(int(m[1])), error.args[0])
        error.args = (text, *error.args[1:])


def warn(message: str) -> None:
    """Points at the first caller that is neither in this package nor in torch."""
    frame: Any = inspect.currentframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def format_bytes(size: int) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size} B" if power == 0 else f"{size / 1024**power:.1f} {units[power]}"
