"""Memory for rows, which are read at random and so gain from huge pages."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from .._config.checks import format_bytes


def allocate(name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised buffer, on huge pages if it is in host memory."""
    try:
        buffer = torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        if "alloc" not in str(error) and "overflow" not in str(error):
            raise
        size = format_bytes(math.prod(shape) * dtype.itemsize)
        raise torch.OutOfMemoryError(f"{name} needs {size}, more than {device} has") from error
    prefer_huge_pages(buffer)
    return buffer


def is_real(tensor: Tensor) -> bool:
    """Whether it is no fake tensor, nor another subclass."""
    return type(tensor.detach()) is Tensor


def prefer_huge_pages(buffer: Tensor) -> None:
    if is_real(buffer) and buffer.is_cpu:
        _native.prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
