"""Which tables share one fused optimizer, and so one ``TableSet`` on each rank."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ... import _native
from ..._config import checks
from ..._config.enums import BackendType, BoundsCheckMode, EmbeddingLocation
from ..._config.options import DEFAULT_LEARNING_RATE, Options, read_options
from ..._config.retention import Retention
from ..._config.specs import TableSpec
from ..._config.store_options import StoreOptions, read_store_options
from ..._config.table import (
    Table,
    features_of,
    initial_range,
    list_features,
    location_of,
    read_table,
    retention_of,
    spec_of,
)
from ..._interop import fbgemm_arguments

_PUT_ON_SSD = ("ssd_storage_directory", "backend_type")
_STORE_PREFIXES = ("ssd_", "cache_", "backend_")
_OF_MANAGED_CACHING = ("cache_algorithm", "cache_load_factor", "cache_sets")
_SHARED_ONLY = ("output_dtype", "bounds_check_mode", "track_changes")
_SET_ELSEWHERE = {
    "pooling_mode": "Table's pooling",
    "table_names": "Table's name",
    "feature_table_map": "Table's features",
    "device": "the argument device",
    **{name: f"Table's {name}" for name in Retention._fields},
}


@dataclass
class Group:
    """Tables with equal fused parameters."""

    options: Options
    store_options: StoreOptions | None  # Set only for SSD tables.
    is_sharded: bool
    names_optimizer: bool  # If not, it can load the rows of any run.
    cache_arguments: dict[str, Any] = field(default_factory=dict)  # for MANAGED_CACHING tables
    tables: list[Table] = field(default_factory=list)

    @property
    def on_ssd(self) -> bool:
        return self.store_options is not None

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.tables]

    @property
    def specs(self) -> list[TableSpec]:
        return list(map(spec_of, self.tables))

    @property
    def retentions(self) -> list[Retention]:
        return list(map(retention_of, self.tables))

    def row_bytes(self, columns: int) -> int:
        return sum(
            (1 if q.per_row else columns) * q.dtype.itemsize for q in self.options.quantities
        )

    def settings(self) -> str:
        """What the fused parameters come to, however they were spelled."""
        config, rate = self.options.config, self.options.learning_rate
        rate = DEFAULT_LEARNING_RATE if rate is None else rate
        spelled_out = {"config": (config.arguments, config.states), "learning_rate": rate}
        return repr(vars(self.options) | spelled_out)

    def options_of_shards(self) -> Options:
        """Shards only sum good ids: the rank that owns a batch checks, clips and casts."""
        features = [t for t, table in enumerate(self.tables) for _ in features_of(table)]
        options = replace(self.options, feature_table_map=features, table_names=self.names)
        if not self.is_sharded:
            return options
        return replace(
            options,
            output_dtype=torch.float32,
            bounds_check_mode=BoundsCheckMode.IGNORE,
            max_gradient=None,
        )


def read_tables(
    tables: Sequence[Table], fused_params: Mapping[str, Any] | None, is_sharded: bool = True
) -> tuple[list[Table], list[Group]]:
    """The checked tables, in their order and in groups."""
    if not isinstance(tables, Sequence) or len(tables) == 0:
        raise ValueError(f"tables is {tables!r}; it needs a list of at least one Table")
    checked = [read_table(position, table) for position, table in enumerate(tables)]
    _require_distinct("table", [table.name for table in checked])
    _require_distinct("feature", [feature.name for feature in list_features(checked)])
    if not isinstance(shared := fused_params or {}, Mapping):
        raise ValueError("fused_params must be a dict of arguments by name")
    arguments = [_arguments_of(table, shared) for table in checked]
    # An argument for caches or stores goes to the tables that have them, and must reach one.
    for name in shared.keys() - {name for own in arguments for name in own}:
        raise ValueError(f"{name} is for SSD tables; give {' or '.join(_PUT_ON_SSD)}, or a storage")
    groups: dict[str, Group] = {}
    for table, own in zip(checked, arguments, strict=True):
        try:
            key, group = _group_of(table, own, is_sharded)
        except ValueError as error:
            raise ValueError(f"table {table.name!r}: {error}") from None
        groups.setdefault(key, group).tables.append(table)
        groups[key].names_optimizer |= group.names_optimizer
    return checked, list(groups.values())


def _arguments_of(table: Table, shared: Mapping[str, Any]) -> dict[str, Any]:
    """Its own, and those of the module that suit its storage."""
    own = table.fused_params or {}
    if table.storage is None and {**shared, **own}.keys() & _PUT_ON_SSD:
        return {**shared, **own}
    if table.rows is None:
        return {**shared, **own, "backend_type": BackendType.DRAM}
    allowed = _OF_MANAGED_CACHING if table.storage == EmbeddingLocation.MANAGED_CACHING else ()
    suited = {n: v for n, v in shared.items() if n in allowed or not n.startswith(_STORE_PREFIXES)}
    return {**suited, **own}


def _require_distinct(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} {kind}s are named {name!r}; each needs a name of its own")


def _group_of(table: Table, arguments: dict[str, Any], is_sharded: bool) -> tuple[str, Group]:
    """An empty group, and a key that is equal for the tables that belong in it."""
    for name in (table.fused_params or {}).keys() & _SHARED_ONLY:
        raise ValueError(f"{name} holds for all tables; set it in the module's fused_params")
    if is_sharded and (location := location_of(table)) != EmbeddingLocation.DEVICE:
        raise ValueError(f"storage {location.name} is not supported: shards lie on their device")
    for name in arguments.keys() & _SET_ELSEWHERE:
        raise ValueError(f"{name} is no fused parameter; use {_SET_ELSEWHERE[name]}")
    store = {n: arguments.pop(n) for n in list(arguments) if n.startswith(_STORE_PREFIXES)}
    options = read_options([TableSpec(0, table.dim)], **arguments)
    group = Group(
        options, None, is_sharded, "optimizer" in arguments or bool(options.config.states)
    )
    if table.storage == EmbeddingLocation.MANAGED_CACHING:
        group.cache_arguments = {n: store.pop(n) for n in _OF_MANAGED_CACHING if n in store}

    if store.keys() & _PUT_ON_SSD:
        if table.storage is not None:
            raise ValueError(f"storage is given beside {' or '.join(_PUT_ON_SSD)}")
        if table.initializer is not None:
            raise ValueError(
                "initializer is not supported for a stored table, whose rows are made one by one; "
                "use weight_init_min and weight_init_max"
            )
        bounds = {"lower": table.weight_init_min, "upper": table.weight_init_max}
        store |= {f"ssd_uniform_init_{end}": b for end, b in bounds.items() if b is not None}
        ours = fbgemm_arguments.OF_SSD_MODULE.remove_from(store)
        group.store_options = read_store_options(group.options.weights_precision, **ours)
    elif store:
        raise ValueError(f"{', '.join(store)} is for SSD tables; give {' or '.join(_PUT_ON_SSD)}")
    else:
        checks.integer(table.rows, "rows, in memory,", 1, _native.MAX_ROWS)
        low, high = initial_range(table)
        if not -math.inf < low <= high < math.inf:
            raise ValueError(f"weight_init_min {low} to weight_init_max {high} is no finite range")
    # Directories are numbered by group, so what counts as the same store arguments must not change.
    key = group.settings() + repr(sorted(store.items()))
    if table.storage == EmbeddingLocation.MANAGED_CACHING:  # whose lookups cannot be compiled
        key += repr(sorted(group.cache_arguments.items()))
    return key, group
