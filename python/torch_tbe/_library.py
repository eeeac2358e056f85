"""Loads ``torch.ops.tbe`` and gives its ops their fake kernels."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _native

torch.ops.load_library(str(Path(_native.__file__).parent / "lib" / "libtbe.so"))

_HOST = torch.device("cpu")

lookup = torch.ops.tbe.lookup.default
lookup_and_group = torch.ops._tbe.lookup_and_group.default
device_view = torch.ops._tbe.device_view.default
raise_late_error = torch.ops._tbe.raise_late_error.default
update = torch.ops.tbe.update.default
sparse_gradient = torch.ops.tbe.sparse_gradient.default
per_sample_weights_gradient = torch.ops.tbe.per_sample_weights_gradient.default


def build_info() -> dict[str, Any]:
    """What this build holds, and which back end and instruction set serve CPU tensors."""
    return _native.build_info()


@cache
def emulates_cuda() -> bool:
    """Whether the CUDA source serves CPU tensors, which must then be treated as a GPU's are."""
    return bool(build_info()["backend"] == "cuda-emulated")


def runs_cuda_source(tensor: Tensor) -> bool:
    return tensor.is_cuda or (tensor.is_cpu and emulates_cuda())


def _named(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, after checking their devices as the real op does."""
    named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    indices = named["indices"]
    if not all(isinstance(each, Tensor) for each in [indices, *named["buffers"]]):
        raise ValueError("indices and each of buffers must be a tensor")
    devices = [buffer.device for buffer in named["buffers"] if not buffer.is_cpu]
    device = next(iter(devices), indices.device if indices.is_cuda else _HOST)
    for name, value in named.items():
        wanted = _HOST if name in ("tables", "feature_tables", "row_ids", "grouping") else device
        for tensor in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(tensor, Tensor) or tensor.device == wanted:
                continue
            if not (name == "buffers" and tensor.is_cpu and device.type == "cuda"):  # pinned
                raise ValueError(f"{name} must be on {wanted}, not {tensor.device}")
    return named


def _fake_output(named: dict[str, Any]) -> Tensor:
    return torch.empty(
        named["output_shape"], dtype=named["output_dtype"], device=named["indices"].device
    )


def _fake_lookup(*args: Any, **kwargs: Any) -> Tensor:
    return _fake_output(_named(lookup, args, kwargs))


def _fake_lookup_and_group(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    named = _named(lookup_and_group, args, kwargs)
    grouping = torch.empty(1, dtype=torch.uint8, device=_HOST)
    return _fake_output(named), torch.empty_like(named["learning_rate"]), grouping


def _fake_update(*args: Any, **kwargs: Any) -> None:
    _named(update, args, kwargs)


def _fake_sparse_gradient(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    named = _named(sparse_gradient, args, kwargs)
    ids = named["indices"]
    entries = torch.library.get_ctx().new_dynamic_size()
    return (
        ids.new_empty((1, entries), dtype=torch.int64),
        ids.new_empty((entries, named["width"]), dtype=torch.float32),
    )


def _fake_per_sample_weights_gradient(*args: Any, **kwargs: Any) -> Tensor:
    indices = _named(per_sample_weights_gradient, args, kwargs)["indices"]
    return torch.empty(indices.shape, dtype=torch.float32, device=indices.device)


torch.library.register_fake(lookup, _fake_lookup)
torch.library.register_fake(lookup_and_group, _fake_lookup_and_group)
torch.library.register_fake(update, _fake_update)
torch.library.register_fake(sparse_gradient, _fake_sparse_gradient)
torch.library.register_fake(per_sample_weights_gradient, _fake_per_sample_weights_gradient)
