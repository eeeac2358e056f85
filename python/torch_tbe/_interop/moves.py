"""What ``to()``, ``half()`` and their like do to tables: they move them, and never cast them."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._config import checks
from .._config.enums import SPARSE_TYPES
from .._config.quantity import is_managed
from .._ops import prefer_huge_pages
from .._storage import pinned

_INTEGER_TYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def effect_of(
    fn: Callable[[Tensor], Tensor], like: Tensor, output_dtype: torch.dtype
) -> tuple[torch.device, torch.dtype]:
    """The device and the output's dtype that a module has after ``_apply(fn)``."""
    probes = [fn(like.new_empty(0, dtype=dtype)) for dtype in SPARSE_TYPES]
    is_cast = len({probe.dtype for probe in probes}) == 1
    if is_cast and probes[0].dtype not in SPARSE_TYPES:
        checks.warn(f"embeddings cannot be {probes[0].dtype}; they are left")
        is_cast = False
    return probes[0].device, probes[0].dtype if is_cast else output_dtype


def move(name: str, tensor: Tensor, fn: Callable[[Tensor], Tensor], target: torch.device) -> Tensor:
    """``tensor`` is the module's attribute of that name, or its gradient."""
    if target.type == "cuda" and is_managed(name):
        return pinned.pin(name, tensor, target)
    if tensor.is_sparse:
        return tensor.to(target)
    bits = tensor.view(_INTEGER_TYPES[tensor.itemsize])  # a cast leaves integers alone
    moved = fn(bits)
    if moved is bits or moved.dtype != bits.dtype:
        return tensor.to(target)
    prefer_huge_pages(moved)
    return moved.view(tensor.dtype)
