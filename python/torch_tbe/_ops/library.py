"""Loads the native ops, and says which back end serves them."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _native

torch.ops.load_library(str(Path(_native.__file__).parent / "lib" / "libtbe.so"))


def find_op(name: str) -> Any:
    """``name`` is ``tbe::<op>`` for a documented op, and ``_tbe::<op>`` for this package's own."""
    namespace, _, op = name.partition("::")
    return getattr(getattr(torch.ops, namespace), op).default


def fake_of(op: Any) -> Callable[[Callable[..., object]], object]:
    """Registers the function that tells the compiler the shapes of that op's results."""
    return lambda function: torch.library.register_fake(op, function)


def build_info() -> dict[str, Any]:
    """What this build holds, and which back end and instruction set serve CPU tensors.

    docs/install.md lists the keys. ``python -m torch_tbe`` prints the same.

    Example:
        >>> import torch_tbe
        >>> torch_tbe.build_info()["version"] == torch_tbe.__version__
        True
    """
    return _native.build_info()


@cache
def emulates_cuda() -> bool:
    """Whether the CUDA source serves CPU tensors, which must then be treated as a GPU's are."""
    return bool(build_info()["backend"] == "cuda-emulated")


def runs_cuda_source(tensor: Tensor) -> bool:
    return tensor.is_cuda or (emulates_cuda() and tensor.is_cpu)
