"""Ids as users give them, and as tables keep them. A uint64 is the int64 with the same bits."""

from typing import Any

import torch
from torch import Tensor

from .. import _native


def as_int64(value: Any) -> Any:
    """A number, or lists of them, with the integers that only a uint64 holds replaced."""
    if getattr(value, "ndim", None) == 0:  # a scalar of NumPy
        value = value.item()
    if isinstance(value, list | tuple):
        return [as_int64(each) for each in value]
    return value - 2**64 if isinstance(value, int) and 2**63 <= value < 2**64 else value


def tensor_of(value: Any, device: torch.device | str) -> Tensor:
    """As ``torch.tensor``, which refuses a single integer that only a uint64 holds."""
    try:
        return torch.tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return torch.tensor(as_int64(value), device=device)


def signed(ids: Any) -> Any:
    """Anything but a tensor of uint64 is left as it is."""
    return ids.view(torch.int64) if isinstance(ids, Tensor) and ids.dtype == torch.uint64 else ids


def keys_of(ids: Tensor) -> Tensor:
    """What a hashed table keeps these ids under. In a batch, -1 itself is the padding."""
    return ids.masked_fill(ids == -1, _native.MINUS_ONE_KEY)


def ids_of(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys == _native.MINUS_ONE_KEY, -1)
