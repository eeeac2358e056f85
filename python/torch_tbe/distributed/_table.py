"""What a sharded table is, and which tables share one fused optimizer."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import _checks, _native
from .._enums import ComputeDevice, EmbeddingLocation, PoolingMode, as_member
from .._layout import WEIGHTS, Quantity
from .._options import Options, read_options
from .._specs import MAX_STORED_ROWS, TableSpec

_PUT_ON_SSD = ("ssd_storage_directory", "backend_type")
_STORE_PREFIXES = ("ssd_", "cache_", "backend_")
_SHARED_ONLY = ("output_dtype", "bounds_check_mode")
_SET_ELSEWHERE = {
    "pooling_mode": "Table's pooling",
    "table_names": "Table's name",
    "feature_table_map": "Table's features",
    "device": "the argument device",
}


@dataclass(frozen=True)
class Table:
    """A table, and the features that read it. docs/distributed.md describes the fields."""

    name: str
    rows: int
    dim: int
    features: Sequence[str] | None = None
    pooling: PoolingMode = field(default=PoolingMode.SUM, kw_only=True)
    fused_params: Mapping[str, Any] | None = field(default=None, kw_only=True)
    weight_init_min: float | None = field(default=None, kw_only=True)
    weight_init_max: float | None = field(default=None, kw_only=True)
    pooling_factor: float = field(default=1.0, kw_only=True)


def features_of(table: Table) -> list[str]:
    return [table.name] if table.features is None else list(table.features)


def initial_range(table: Table) -> tuple[float, float]:
    """By default TorchRec's."""
    bound = math.sqrt(1 / table.rows)
    low, high = table.weight_init_min, table.weight_init_max
    return -bound if low is None else low, bound if high is None else high


def spec_of(rows: int, dim: int, device: torch.device | None = None) -> TableSpec:
    is_cuda = device is not None and device.type == "cuda"
    compute_device = ComputeDevice.CUDA if is_cuda else ComputeDevice.CPU
    return TableSpec(rows, dim, EmbeddingLocation.DEVICE, compute_device)


@dataclass
class Group:
    """Tables with equal fused parameters. They share one TBE, and so its step."""

    options: Options
    arguments: dict[str, Any]  # those of read_options, as given
    store_arguments: dict[str, Any]  # those for SSD tables; empty for tables in memory
    tables: list[Table] = field(default_factory=list)

    @property
    def on_ssd(self) -> bool:
        return bool(self.store_arguments)

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.tables]

    @property
    def feature_table_map(self) -> list[int]:
        return [t for t, table in enumerate(self.tables) for _ in features_of(table)]

    @property
    def quantities(self) -> list[Quantity]:
        return [Quantity(WEIGHTS, self.options.weights_dtype), *self.options.config.states]

    def row_bytes(self, columns: int) -> int:
        return sum((1 if q.per_row else columns) * q.dtype.itemsize for q in self.quantities)

    def settings(self) -> str:
        """What the fused parameters come to, however they were spelled."""
        config = self.options.config
        plain = self.options._asdict() | {"config": (config.arguments, config.states)}
        del plain["is_rate_given"]
        return repr(plain)


def read_tables(
    tables: Sequence[Table], fused_params: Mapping[str, Any] | None
) -> tuple[list[Table], list[Group]]:
    """The checked tables, in their order and in groups."""
    if not isinstance(tables, Sequence) or len(tables) == 0:
        raise ValueError(f"tables is {tables!r}; it needs a list of at least one Table")
    checked = [_read_table(position, table) for position, table in enumerate(tables)]
    _require_distinct("table", [table.name for table in checked])
    _require_distinct("feature", [name for table in checked for name in features_of(table)])

    groups: dict[str, Group] = {}
    for table in checked:
        try:
            group = _group_of(table, fused_params or {})
        except ValueError as error:
            raise ValueError(f"table {table.name!r}: {error}") from None
        key = group.settings() + repr(sorted(group.store_arguments.items()))
        groups.setdefault(key, group).tables.append(table)
    return checked, list(groups.values())


def _require_distinct(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} {kind}s are named {name!r}; each needs a name of its own")


def _read_table(position: int, table: Table) -> Table:
    if not isinstance(table, Table):
        raise ValueError(f"tables[{position}] is {table!r}, not a Table")
    if not isinstance(table.name, str) or not table.name or "." in table.name:
        raise ValueError(f"tables[{position}] is named {table.name!r}; allowed is text without '.'")
    of = f"of table {table.name!r}"
    features = features_of(table)
    is_list = features and not isinstance(table.features, str)
    if not (is_list and all(isinstance(name, str) for name in features)):
        raise ValueError(f"features {of} is {table.features!r}; allowed is a list of names")
    return replace(
        table,
        rows=_checks.integer(table.rows, f"rows {of}", 1, MAX_STORED_ROWS),
        dim=_checks.integer(table.dim, f"dim {of}", 1, _native.MAX_DIM),
        features=tuple(features),
        pooling=as_member(PoolingMode, table.pooling, f"pooling {of}"),
        pooling_factor=_checks.non_negative(table.pooling_factor, f"pooling_factor {of}"),
    )


def _group_of(table: Table, shared: Mapping[str, Any]) -> Group:
    own = table.fused_params or {}
    if not (isinstance(own, Mapping) and isinstance(shared, Mapping)):
        raise ValueError("fused_params must be a dict of arguments by name")
    for name in own.keys() & _SHARED_ONLY:
        raise ValueError(f"{name} holds for all tables; set it in the module's fused_params")
    arguments = {**shared, **own}
    for name in arguments.keys() & _SET_ELSEWHERE:
        raise ValueError(f"{name} is no fused parameter; use {_SET_ELSEWHERE[name]}")

    store = {n: arguments.pop(n) for n in list(arguments) if n.startswith(_STORE_PREFIXES)}
    if store.keys() & _PUT_ON_SSD:
        bounds = {"lower": table.weight_init_min, "upper": table.weight_init_max}
        store |= {f"ssd_uniform_init_{end}": b for end, b in bounds.items() if b is not None}
    elif store:
        raise ValueError(f"{', '.join(store)} is for SSD tables; give {' or '.join(_PUT_ON_SSD)}")
    else:
        _checks.integer(table.rows, "rows, in memory,", 1, _native.MAX_ROWS)
        low, high = initial_range(table)
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"weight_init_min {low} to weight_init_max {high} is no finite range")
    return Group(read_options([spec_of(0, table.dim)], **arguments), arguments, store)
