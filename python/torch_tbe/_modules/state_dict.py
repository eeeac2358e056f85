"""The state dict of tables in flat buffers. docs/formats.md describes it."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._config import checks
from .._config.entries import Entries, decode_text, encode_text, require_version
from .._config.optim_type import OptimType
from .._config.optimizer import MAX_STEP
from .._config.specs import TableSpec
from .._interop.fbgemm_state_dict import read_fbgemm
from .._interop.saved_buffers import (
    Expectation,
    Saved,
    read_location,
    refuse_further_states,
    require_shapes,
    table_views,
)
from .._storage.clock import Progress

FORMAT_VERSION = 2
HEADER = ("_format_version", "_table_specs", "_optimizer_name")

_OPTIMIZER_BYTES = 64
# A checkpoint that loads in place needs the shapes of version 1. So a digest of a table's name
# shares one integer with its location.
_LOCATIONS = 256


def encode_specs(specs: Sequence[TableSpec], names: Sequence[str] | None) -> Tensor:
    digests = [0] * len(specs) if names is None else map(_digest, names)
    pairs = zip(specs, digests, strict=True)
    return torch.tensor(
        [[s.rows, s.dim, s.location + _LOCATIONS * d] for s, d in pairs], device="cpu"
    )


def _digest(name: object) -> int:
    """55 bits, and never 0, which stands for a table without a name."""
    text = str(name).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:7], "little") >> 1 | 1


def encode_optimizer(optimizer: OptimType, starting_rate: float) -> Tensor:
    return encode_text(f"{optimizer.value} {starting_rate!r}", _OPTIMIZER_BYTES)


def read(state_dict: Mapping[str, Any], module: Expectation) -> Saved:
    """Reads our dict or FBGEMM's. Raises ValueError unless all of it fits the module."""
    entries = Entries(state_dict)
    is_fbgemm = "weights_offsets" in entries and HEADER[0] not in entries
    return read_fbgemm(entries, module) if is_fbgemm else _read_own(entries, module)


def _read_own(entries: Entries, module: Expectation) -> Saved:
    require_version("the state dict", entries.scalar("_format_version"), FORMAT_VERSION)
    tables = entries.integers("_table_specs", [None, 3])
    positions = _positions([table[2] // _LOCATIONS for table in tables], module)
    require_shapes([tables[position][:2] for position in positions], module)
    name, _, starting_rate = decode_text(entries.integers("_optimizer_name", [None])).partition(" ")
    if name != (own := module.options.config.type.value):
        raise ValueError(f"the state dict is of optimizer {name}, the module of {own}")

    order = sorted(range(len(positions)), key=positions.__getitem__)
    locations = [read_location(table[2] % _LOCATIONS) for table in tables]
    specs = [module.specs[t]._replace(location=at) for t, at in zip(order, locations, strict=True)]
    as_saved = module._replace(specs=specs, labels=[module.labels[table] for table in order])
    views = {}
    for quantity in module.options.quantities:
        saved = table_views(entries, as_saved, quantity, locations, quantity.split(specs).offsets)
        for view in saved:  # only FBGEMM keeps steps as floats
            if view.numel() and view.is_floating_point() and not quantity.dtype.is_floating_point:
                raise ValueError(f"{quantity.name} is {view.dtype}; it must hold integers")
        # A checkpoint loads into the module's own buffers, so tables that move are copied first.
        is_in_order = positions == sorted(positions)
        views[quantity] = saved if is_in_order else [saved[each].clone() for each in positions]
    refuse_further_states(entries, module, "_dev")
    progress = Progress(
        checks.integer(entries.scalar("iter"), "iter", 0, MAX_STEP),
        checks.non_negative(entries.scalar("learning_rate_tensor"), "learning_rate_tensor"),
        checks.integer(entries.scalar("seed"), "seed", -(2**63), 2**63 - 1),
        checks.non_negative(float(starting_rate), "the starting rate") if starting_rate else None,
    )
    return Saved(views, progress, list(entries.unread))


def _positions(digests: Sequence[int], module: Expectation) -> list[int]:
    """Where each of the module's tables is among the saved ones. Equal names keep their order."""
    if module.options.table_names is None or not any(digests) or len(digests) != len(module.specs):
        return list(range(len(digests)))
    free: dict[int, list[int]] = {}
    for position, digest in reversed(list(enumerate(digests))):
        free.setdefault(digest, []).append(position)
    positions = []
    for table, digest in enumerate(map(_digest, module.options.table_names)):
        if not free.get(digest):
            raise ValueError(
                f"the state dict has no table with the name of {module.labels[table]}; to load "
                "by position, pass the dict through a module without table_names"
            )
        positions.append(free[digest].pop())
    return positions
