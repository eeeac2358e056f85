"""All that describes served tables but their rows. A file has it as JSON."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from .._config.enums import SPARSE_TYPES, PoolingMode, SparseType, as_member
from .._config.options import Options
from .._config.specs import HASHED
from .._config.table import Feature, Table

ROW_TYPES = ["fp32", "fp16", "bf16", "int8", "int4", "int2"]  # as the native code numbers them

TableKey = str | int
RowTypes = str | SparseType | torch.dtype | Mapping[Any, str | SparseType | torch.dtype] | None


class FirstRows(NamedTuple):
    """What a stored table that is not hashed reads where it has no row."""

    precision: str
    key: int  # as an int64
    lower: float
    upper: float


class ServedTable(NamedTuple):
    name: str | None
    rows: int | None  # None if it is hashed
    dim: int
    dtype: str
    is_stored: bool  # If so it has only some rows, and lists their ids.
    first_rows: FirstRows | None = None
    padding_idx: int | None = None

    @property
    def code_bits(self) -> int:
        """0 unless it is quantised."""
        return int(self.dtype.removeprefix("int")) if self.dtype.startswith("int") else 0

    @property
    def stride(self) -> int:
        """The bytes from one row to the next."""
        return _native.packed_row_bytes(ROW_TYPES.index(self.dtype), self.dim)

    def columns(self) -> list[int]:
        """The first of those that the op takes for a table."""
        shape = [HASHED if self.rows is None else self.rows, self.dim, ROW_TYPES.index(self.dtype)]
        if (first := self.first_rows) is None:
            return [*shape, -1, 0, 0, 0]
        bounds = struct.unpack("<2q", struct.pack("<2d", first.lower, first.upper))
        return [*shape, ROW_TYPES.index(first.precision), first.key, *bounds]


class ServedFeature(NamedTuple):
    name: str
    key: str
    table: int
    pooling: str

    @property
    def pooling_mode(self) -> PoolingMode:
        return PoolingMode[self.pooling.upper()]


class Schema(NamedTuple):
    call: str  # which module it was made from: "flat", "named" or "sharded"
    tables: list[ServedTable]
    features: list[ServedFeature]
    output_dtype: str
    bounds_check_mode: str
    output_order: list[str] | None = None  # Set if it is not that of the features.

    @classmethod
    def of(
        cls,
        call: str,
        tables: list[ServedTable],
        features: Sequence[tuple[str, str, int, str]],
        output_dtype: torch.dtype,
        options: Options,
    ) -> "Schema":
        own = [ServedFeature(*each) for each in features]
        return cls(
            call, tables, own, SPARSE_TYPES[output_dtype].value, options.bounds_check_mode.name
        )

    def encode(self) -> dict[str, Any]:
        tables = [table._asdict() for table in self.tables]
        return self._asdict() | {"tables": tables, "features": [f._asdict() for f in self.features]}

    @classmethod
    def decode(cls, saved: dict[str, Any]) -> "Schema":
        tables = [ServedTable(**each) for each in saved["tables"]]
        tables = [t._replace(first_rows=t.first_rows and FirstRows(*t.first_rows)) for t in tables]
        features = [ServedFeature(**each) for each in saved["features"]]
        return cls(**saved)._replace(tables=tables, features=features)

    def label(self, table: int) -> str:
        """How a message names a table."""
        name = self.tables[table].name
        if self.call != "flat":
            return f"table {name!r}"
        return f"table {table}" + ("" if name is None else f" ({name!r})")

    def table_keys(self) -> dict[TableKey, int]:
        """The position of each table, by all that names it alone."""
        counts = Counter(table.name for table in self.tables)
        keys: dict[TableKey, int] = {}
        for position, (name, *_) in enumerate(self.tables):
            keys |= {position: position} if self.call == "flat" else {}
            keys |= {name: position} if name is not None and counts[name] == 1 else {}
        return keys

    def named_tables(self) -> list[Table]:
        """As the readers of a dict of features take them."""
        return [
            Table(each.name or str(position), each.rows, each.dim, padding_idx=each.padding_idx)
            for position, each in enumerate(self.tables)
        ]

    def named_features(self) -> list[Feature]:
        tables = self.named_tables()
        return [Feature(f.name, f.key, tables[f.table], f.pooling_mode) for f in self.features]

    def with_dtypes(self, dtype: RowTypes) -> "Schema":
        """A table that is given none keeps its own."""
        if isinstance(dtype, Mapping):
            keys = self.table_keys()
            chosen = {}
            for key, value in dtype.items():
                table = find_table(keys, key)
                chosen[table] = _read_row_type(value, f"the dtype of {self.label(table)}")
        elif dtype is None:
            return self
        else:
            chosen = dict.fromkeys(range(len(self.tables)), _read_row_type(dtype, "dtype"))
        tables = [t._replace(dtype=chosen.get(p, t.dtype)) for p, t in enumerate(self.tables)]
        return self._replace(tables=tables)

    def difference(self, other: "Schema", fields: Sequence[str]) -> str | None:
        """How ``other`` differs in its features, or in these fields of a table."""
        is_named = self.call != "flat", other.call != "flat"
        if is_named[0] != is_named[1] or len(self.tables) != len(other.tables):
            return "its tables are those of another module"
        if self.features != other.features:
            return "it has other features"
        for table, (own, found) in enumerate(zip(self.tables, other.tables, strict=True)):
            for field in ("name", "dim", "padding_idx", "is_stored", *fields):
                if getattr(own, field) != getattr(found, field):
                    return (
                        f"it has the {field} {getattr(found, field)!r} for {self.label(table)}, "
                        f"not {getattr(own, field)!r}"
                    )
        return None


def find_table(keys: Mapping[TableKey, int], table: object) -> int:
    if not isinstance(table, str | int) or table not in keys:
        raise ValueError(f"no table is named {table!r}; the tables are {list(keys)}")
    return keys[table]


def _read_row_type(value: object, name: str) -> str:
    try:
        found = SPARSE_TYPES.get(value) or as_member(SparseType, value, name)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        found = None
    if found is None or found.value not in ROW_TYPES:
        raise ValueError(f"{name} is {value!r}; allowed are {', '.join(map(repr, ROW_TYPES))}")
    return str(found.value)
