"""Reads state dicts, ours and FBGEMM's, checking all of one before anything is loaded."""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks, _native
from ._enums import EmbeddingLocation
from ._layout import WEIGHTS, Quantity
from ._optimizer import MAX_STEP
from ._specs import TableSpec
from ._split_state import BUFFER_SUFFIXES

FORMAT_VERSION = 2
HEADER = ("_format_version", "_table_specs", "_optimizer_name")

# Every name takes the same room, since checkpoints that load in place compare shapes first.
_NAME_BYTES = 64

# For the same reason, a digest of a table's name shares one integer with its location.
_LOCATIONS = 256


class Expectation(NamedTuple):
    """What the loading module is."""

    specs: Sequence[TableSpec]
    table_names: Sequence[str] | None
    feature_table_map: Sequence[int]
    optimizer: str
    quantities: Sequence[Quantity]
    label: Callable[[int], str]
    added_names: Collection[str]  # the tensors and children of a subclass


class Saved(NamedTuple):
    views: dict[str, list[Tensor]]  # per quantity and table
    step: int
    learning_rate: float | None
    starting_rate: float | None
    seed: int | None
    unexpected_keys: list[str]

    @property
    def device(self) -> torch.device:
        return self.views[WEIGHTS][0].device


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


def encode_text(text: str, size: int = _NAME_BYTES) -> Tensor:
    return torch.tensor(list(text.encode().ljust(size)), dtype=torch.uint8, device="cpu")


def decode_text(encoded: Sequence[int]) -> str:
    return bytes(encoded).decode(errors="replace").strip()


def require_version(what: str, found: object, own: int) -> None:
    if found not in range(1, own + 1):
        raise ValueError(f"{what} has format version {found}; this release reads up to {own}")


class Entries:
    """The entries of a state dict, remembering which were asked for."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self.unread = dict.fromkeys(entries)
        self.unread.pop("placeholder_autograd_tensor", None)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def tensor(self, key: str) -> Tensor:
        if key not in self._entries:
            raise ValueError(f"the state dict has no {key!r}")
        self.unread.pop(key, None)
        return _checks.dense_tensor(self._entries[key], repr(key))

    def scalar(self, key: str) -> Any:
        tensor = self.tensor(key)
        if tensor.numel() != 1:
            raise ValueError(f"{key!r} has shape {list(tensor.shape)}, not one element")
        return tensor.item()

    def integers(self, key: str, shape: Sequence[int | None]) -> Any:
        """The values as nested lists. ``None`` in ``shape`` allows any size up to the limit."""
        tensor = self.tensor(key)
        fits = tensor.dim() == len(shape) and all(
            size <= _native.MAX_TABLES if wanted is None else size == wanted
            for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(
                f"{key!r} is {tensor.dtype} of shape {list(tensor.shape)}, but the module needs "
                f"integers of shape {['any' if size is None else size for size in shape]}"
            )
        return tensor.tolist()


def read(state_dict: Mapping[str, Any], module: Expectation) -> Saved:
    """Raises ValueError unless the whole dict fits the module."""
    entries = Entries(state_dict)
    is_fbgemm = "weights_offsets" in entries and HEADER[0] not in entries
    return _read_fbgemm(entries, module) if is_fbgemm else _read_own(entries, module)


def _read_own(entries: Entries, module: Expectation) -> Saved:
    require_version("the state dict", entries.scalar("_format_version"), FORMAT_VERSION)
    tables = entries.integers("_table_specs", [None, 3])
    positions = _positions([table[2] // _LOCATIONS for table in tables], module)
    order = sorted(range(len(positions)), key=positions.__getitem__)
    _require_shapes([tables[position][:2] for position in positions], module)
    name, _, starting_rate = decode_text(entries.integers("_optimizer_name", [None])).partition(" ")
    if name != module.optimizer:
        raise ValueError(f"the state dict is of optimizer {name}, the module of {module.optimizer}")

    locations = [_location(table[2] % _LOCATIONS) for table in tables]
    specs = [module.specs[t]._replace(location=at) for t, at in zip(order, locations, strict=True)]
    as_saved = module._replace(specs=specs, label=lambda position: module.label(order[position]))
    views = {}
    for q in module.quantities:
        saved = _table_views(entries, as_saved, q, locations, q.split(specs).offsets)
        # A checkpoint loads into the module's own buffers, so tables that move are copied first.
        views[q.name] = (
            saved if positions == sorted(positions) else [saved[p].clone() for p in positions]
        )
    for quantity in module.quantities:  # only FBGEMM keeps steps as floats
        for view in views[quantity.name]:
            if view.numel() and view.is_floating_point() and not quantity.dtype.is_floating_point:
                raise ValueError(f"{quantity.name} is {view.dtype}; it must hold integers")
    _refuse_further_states(entries, module, "_dev")
    return Saved(
        views,
        _checks.integer(entries.scalar("iter"), "iter", 0, MAX_STEP),
        _checks.non_negative(entries.scalar("learning_rate_tensor"), "learning_rate_tensor"),
        _checks.non_negative(float(starting_rate), "the starting rate") if starting_rate else None,
        _checks.integer(entries.scalar("seed"), "seed", -(2**63), 2**63 - 1),
        list(entries.unread),
    )


def _positions(digests: Sequence[int], module: Expectation) -> list[int]:
    """Where each of the module's tables is among the saved ones. Equal names keep their order."""
    if module.table_names is None or not any(digests) or len(digests) != len(module.specs):
        return list(range(len(digests)))
    free: dict[int, list[int]] = {}
    for position, digest in reversed(list(enumerate(digests))):
        free.setdefault(digest, []).append(position)
    positions = []
    for table, digest in enumerate(map(_digest, module.table_names)):
        if not free.get(digest):
            raise ValueError(
                f"the state dict has no table with the name of {module.label(table)}; to load "
                "by position, pass the dict through a module without table_names"
            )
        positions.append(free[digest].pop())
    return positions


def _read_fbgemm(entries: Entries, module: Expectation) -> Saved:
    """FBGEMM describes tables per feature, and saves neither learning rate nor seed."""
    features = list(module.feature_table_map)
    first_features = {table: feature for feature, table in reversed(list(enumerate(features)))}
    if len(first_features) < len(module.specs):
        raise ValueError("FBGEMM's state dict has only tables that a feature uses")

    def per_table(key: str) -> list[int]:
        values = entries.integers(key, [len(features)])
        for feature, table in enumerate(features):
            if values[feature] != values[first_features[table]]:
                raise ValueError(f"the state dict's features do not share {module.label(table)}")
        return [values[first_features[table]] for table in range(len(module.specs))]

    _require_shapes(
        list(zip(per_table("rows_per_table"), per_table("feature_dims"), strict=True)), module
    )
    views = {}
    for quantity in module.quantities:
        locations = [_location(value) for value in per_table(f"{quantity.name}_placements")]
        offsets = per_table(f"{quantity.name}_offsets")
        views[quantity.name] = _table_views(entries, module, quantity, locations, offsets)
    _refuse_further_states(entries, module, "_placements")
    step = _checks.integer(entries.scalar("iter"), "iter", 0, MAX_STEP) if "iter" in entries else 0
    return Saved(views, step, None, None, None, [])


def _location(value: int) -> EmbeddingLocation:
    if value not in BUFFER_SUFFIXES:
        raise ValueError(f"the state dict has a table at the unknown location {value}")
    return EmbeddingLocation(value)


def _require_shapes(shapes: Sequence[Sequence[int]], module: Expectation) -> None:
    if len(shapes) != len(module.specs):
        raise ValueError(f"the state dict has {len(shapes)} tables, the module {len(module.specs)}")
    for table, (shape, spec) in enumerate(zip(shapes, module.specs, strict=True)):
        if list(shape) != [spec.rows, spec.dim]:
            raise ValueError(
                f"{module.label(table)} has shape {list(shape)} in the state dict, but "
                f"{[spec.rows, spec.dim]} in the module"
            )


def _table_views(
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
                f"{module.label(table)} {list(quantity.shape(spec))}"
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
                f"the {quantity.name} of {module.label(table)} lie outside their buffer"
            )
        views.append(buffer[offset : offset + math.prod(shape)].view(shape))
    return views


def _refuse_further_states(entries: Entries, module: Expectation, suffix: str) -> None:
    for key in entries.unread:
        if key.endswith(suffix) and key.partition(".")[0] not in module.added_names:
            state = key.removesuffix(suffix)
            raise ValueError(f"the state dict has the state {state!r}, which the module has not")
