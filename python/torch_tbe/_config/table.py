"""A named table, and the features that read it."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from .. import _native
from . import checks
from .enums import BackendType, EmbeddingLocation, PoolingMode, as_member
from .ids import as_int64
from .optim_type import OptimType
from .retention import Retention, read_retention
from .specs import HASHED, MAX_STORED_ROWS, TableSpec


@dataclass(frozen=True)
class Table:
    """A table, and the features that read it.

    Args:
        name: Any text without a ``.``.
        rows, dim: Its shape. ``None`` for the rows makes a hashed table, in which every int64 or
            uint64 is an id, and rows come into being as they are trained.
        features: The features that read it: their names, or a dict with the pooling of each. By
            default there is one, with the table's name.
        pooling: For features that are only named: ``"sum"``, ``"mean"``, or ``"none"`` for a row
            per id. A ``PoolingMode`` works too.
        padding_idx: An id that reads zeros, is not trained and does not count in a mean. As in
            ``nn.Embedding``, a negative one counts from the end; in a hashed table it is that id.
        optimizer, learning_rate: Its own, in place of the module's.
        fused_params: Any other of the module's options, for this table.
        weight_init_min, weight_init_max: The range of its first weights; by default, plus and
            minus the root of ``1 / rows`` or, if it is hashed or stored, 0.01.
        initializer: In place of that range, a function that fills a matrix, such as
            ``nn.init.normal_``. A table of over 64 MiB is filled in blocks of rows.
        storage: An ``EmbeddingLocation`` in memory; or, for rows that come into being as they are
            trained, a directory or ``BackendType.DRAM``.
        pooling_factor: The number of ids in a typical bag, for the planner.
        admit_after: An id of a hashed table trains once it has been seen so often in earlier steps.
            Until then it reads zeros, and has only a counter.
        expire_after: A row or a counter is gone once it has not been seen for so many steps.
        max_rows, max_counters: The most of each that it keeps. Those seen longest ago go first.

    Example:
        >>> from torch_tbe import EmbeddingTables, Table
        >>> items = Table("item", 20_000, 32, {"liked": "mean", "seen": "none"}, padding_idx=0)
        >>> EmbeddingTables([items]).feature_names
        ['liked', 'seen']
    """

    name: str
    rows: int | None
    dim: int
    features: Sequence[str] | Mapping[str, str | PoolingMode] | None = None
    pooling: str | PoolingMode = field(default=PoolingMode.SUM, kw_only=True)
    padding_idx: int | None = field(default=None, kw_only=True)
    optimizer: OptimType | None = field(default=None, kw_only=True)
    learning_rate: float | None = field(default=None, kw_only=True)
    fused_params: Mapping[str, Any] | None = field(default=None, kw_only=True)
    weight_init_min: float | None = field(default=None, kw_only=True)
    weight_init_max: float | None = field(default=None, kw_only=True)
    initializer: Callable[[Tensor], object] | None = field(default=None, kw_only=True, repr=False)
    storage: EmbeddingLocation | BackendType | str | os.PathLike[str] | None = field(
        default=None, kw_only=True
    )
    pooling_factor: float = field(default=1.0, kw_only=True)
    admit_after: int | None = field(default=None, kw_only=True)
    expire_after: int | None = field(default=None, kw_only=True)
    max_rows: int | None = field(default=None, kw_only=True)
    max_counters: int | None = field(default=None, kw_only=True)


class Feature(NamedTuple):
    """One feature's lookup of one table."""

    name: str  # of its output: the key or, if that reads several tables, "<key>@<table>"
    key: str  # of its input
    table: Table
    pooling: PoolingMode


def features_of(table: Table) -> dict[str, PoolingMode]:
    """Of a table that ``read_table`` has returned."""
    assert isinstance(table.features, dict)
    return table.features


def rows_of(table: Table) -> int:
    """As the ops take them."""
    return HASHED if table.rows is None else table.rows


def spec_of(table: Table) -> TableSpec:
    return TableSpec(rows_of(table), table.dim)


def retention_of(table: Table) -> Retention:
    return read_retention(vars(table), table.rows is None, f"of table {table.name!r}")


def list_features(tables: Sequence[Table]) -> list[Feature]:
    """Table after table."""
    readers = Counter(key for table in tables for key in features_of(table))
    return [
        Feature(key if readers[key] == 1 else f"{key}@{table.name}", key, table, pooling)
        for table in tables
        for key, pooling in features_of(table).items()
    ]


def initial_range(table: Table) -> tuple[float, float]:
    """The range of its first weights. The default is TorchRec's."""
    bound = math.sqrt(1 / rows_of(table))
    low, high = table.weight_init_min, table.weight_init_max
    return -bound if low is None else low, bound if high is None else high


def location_of(table: Table) -> EmbeddingLocation:
    is_given = isinstance(table.storage, EmbeddingLocation)
    return EmbeddingLocation(table.storage) if is_given else EmbeddingLocation.DEVICE  # type: ignore[arg-type]


def read_table(position: int, table: Table) -> Table:
    """Checked, with its features as a dict, and all its own options in ``fused_params``."""
    if not isinstance(table, Table):
        raise ValueError(f"tables[{position}] is {table!r}, not a Table")
    if not isinstance(table.name, str) or not table.name or "." in table.name:
        raise ValueError(f"tables[{position}] is named {table.name!r}; allowed is text without '.'")
    of = f"of table {table.name!r}"
    rows, padding = _read_rows_and_padding(table, of)
    retention_of(table)
    if table.initializer is not None:
        if not callable(table.initializer):
            raise ValueError(f"initializer {of} is {table.initializer!r}; allowed is a function")
        if not (table.weight_init_min is table.weight_init_max is None):
            raise ValueError(f"initializer {of} is given beside weight_init_min or weight_init_max")
    pooling = _read_pooling(table.pooling, f"pooling {of}")
    return replace(
        table,
        rows=rows,
        dim=checks.integer(table.dim, f"dim {of}", 1, _native.MAX_DIM),
        features=_read_features(table, pooling, of),
        pooling=PoolingMode.SUM,
        padding_idx=padding,
        optimizer=None,
        learning_rate=None,
        fused_params=_own_options(table, of),
        storage=table.storage if isinstance(table.storage, EmbeddingLocation) else None,
        pooling_factor=checks.non_negative(table.pooling_factor, f"pooling_factor {of}"),
    )


def _read_rows_and_padding(table: Table, of: str) -> tuple[int | None, int | None]:
    padding, name = table.padding_idx, f"padding_idx {of}"
    if table.rows is not None:
        rows = checks.integer(table.rows, f"rows {of}", 1, MAX_STORED_ROWS)
        return rows, None if padding is None else checks.integer(
            padding, name, -rows, rows - 1
        ) % rows
    if isinstance(table.storage, EmbeddingLocation):
        raise ValueError(
            f"storage {of} is {table.storage.name}, which a hashed table does not take; leave it "
            "out, or give a directory"
        )
    if padding is None:
        return None, None
    return None, as_int64(checks.integer(padding, name, -(2**63), 2**64 - 1))


def _read_pooling(value: object, name: str) -> PoolingMode:
    if not isinstance(value, str):
        return as_member(PoolingMode, value, name)
    if value.upper() not in PoolingMode.__members__:
        raise ValueError(f'{name} is {value!r}; allowed are "sum", "mean" and "none"')
    return PoolingMode[value.upper()]


def _read_features(table: Table, pooling: PoolingMode, of: str) -> dict[str, PoolingMode]:
    given = [table.name] if table.features is None else table.features
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not (names and all(isinstance(name, str) for name in names)):
        raise ValueError(
            f"features {of} is {given!r}; allowed is a list of names, or a dict with their pooling"
        )
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"{count} features are named {name!r} in table {table.name!r}")
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, pooling)
    if pooling != PoolingMode.SUM:
        raise ValueError(f"pooling {of} would have no effect: features has that of each feature")
    return {name: _read_pooling(given[name], f"the pooling of {name!r} {of}") for name in names}


def _own_options(table: Table, of: str) -> dict[str, Any]:
    if not isinstance(table.fused_params or {}, Mapping):
        raise ValueError(f"fused_params {of} must be a dict of arguments by name")
    own: dict[str, Any] = {"optimizer": table.optimizer, "learning_rate": table.learning_rate}
    if isinstance(table.storage, BackendType):
        own["backend_type"] = table.storage
    elif isinstance(table.storage, str | os.PathLike):
        own["ssd_storage_directory"] = table.storage
    elif not isinstance(table.storage, EmbeddingLocation | None):
        raise ValueError(
            f"storage {of} is {table.storage!r}; allowed are an EmbeddingLocation, a directory "
            "and BackendType.DRAM"
        )
    own = {name: value for name, value in own.items() if value is not None}
    for name in own.keys() & (table.fused_params or {}):
        raise ValueError(f"{name} {of} is given twice: as a field, and in its fused_params")
    return {**(table.fused_params or {}), **own}
