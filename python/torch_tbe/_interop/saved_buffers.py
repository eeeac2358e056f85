"""Finds tables in the flat buffers of a state dict. Ours and FBGEMM's lay them out alike."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._config.entries import Entries
from .._config.enums import EmbeddingLocation
from .._config.options import Options
from .._config.quantity import Quantity
from .._config.specs import TableSpec
from .._config.split_state import BUFFER_SUFFIXES
from .._storage.clock import Progress


class Expectation(NamedTuple):
    """What the loading module is."""

    specs: Sequence[TableSpec]
    labels: Sequence[str]  # of its tables, for messages
    options: Options
    added_names: Collection[str]  # the tensors and children of a subclass


class Saved(NamedTuple):
    """A state dict that has been checked whole."""

    views: dict[Quantity, list[Tensor]]  # per table, in the module's order
    progress: Progress
    unexpected_keys: list[str]


def read_location(value: int) -> EmbeddingLocation:
    if value not in BUFFER_SUFFIXES:
        raise ValueError(f"the state dict has a table at the unknown location {value}")
    return EmbeddingLocation(value)


def require_shapes(shapes: Sequence[Sequence[int]], module: Expectation) -> None:
    if len(shapes) != len(module.specs):
        raise ValueError(f"the state dict has {len(shapes)} tables, the module {len(module.specs)}")
    for table, (shape, spec) in enumerate(zip(shapes, module.specs, strict=True)):
        if list(shape) != [spec.rows, spec.dim]:
            raise ValueError(
                f"{module.labels[table]} has shape {list(shape)} in the state dict, but "
                f"{[spec.rows, spec.dim]} in the module"
            )


def table_views(
    entries: Entries,
    module: Expectation,
    quantity: Quantity,
    locations: Sequence[EmbeddingLocation],
    offsets: Sequence[int],
) -> list[Tensor]:
    specs = [s._replace(location=at) for s, at in zip(module.specs, locations, strict=True)]
    flat = {}
    for name, size in quantity.buffer_sizes(specs).items():
        if size == 0 and name not in entries:  # Accelerate takes empty tensors for copies of one
            flat[name] = torch.empty(0, dtype=quantity.dtype, device="cpu")
            continue
        buffer = entries.tensor(name)
        if buffer.numel() != size:
            shapes = [
                f"{module.labels[table]} {list(quantity.shape(spec))}"
                for table, spec in enumerate(specs)
                if quantity.buffer_name(spec) == name
            ]
            raise ValueError(
                f"{name!r} has {buffer.numel()} elements, but needs {size} for: "
                f"{', '.join(shapes) or 'no table'}"
            )
        is_unusable = quantity.dtype.is_floating_point and not buffer.is_floating_point()
        if size > 0 and (is_unusable or buffer.is_complex()):
            raise ValueError(f"{name!r} is {buffer.dtype}, which cannot be {quantity.dtype}")
        flat[name] = buffer.detach().reshape(-1)

    views = []
    for table, (spec, offset) in enumerate(zip(specs, offsets, strict=True)):
        buffer, shape = flat[quantity.buffer_name(spec)], quantity.shape(spec)
        if not 0 <= offset <= len(buffer) - math.prod(shape):
            raise ValueError(
                f"the {quantity.name} of {module.labels[table]} lie outside their buffer"
            )
        views.append(buffer[offset : offset + math.prod(shape)].view(shape))
    return views


def refuse_further_states(entries: Entries, module: Expectation, suffix: str) -> None:
    for key in entries.unread:
        if key.endswith(suffix) and key.partition(".")[0] not in module.added_names:
            state = key.removesuffix(suffix)
            raise ValueError(f"the state dict has the state {state!r}, which the module has not")
