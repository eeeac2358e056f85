"""Reads the arguments that describe tables, features and the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from . import checks
from .enums import ComputeDevice, EmbeddingLocation, as_member

MAX_STORED_ROWS = 2**63 - 1
HASHED = -1  # the rows of a table in which every integer is an id; users write None


class TableSpec(NamedTuple):
    rows: int
    dim: int
    location: EmbeddingLocation = EmbeddingLocation.DEVICE
    compute_device: ComputeDevice = ComputeDevice.CPU

    @property
    def is_hashed(self) -> bool:
        return self.rows == HASHED

    @property
    def most_rows(self) -> int:
        return MAX_STORED_ROWS if self.is_hashed else self.rows

    @property
    def declared_rows(self) -> int | None:
        """As the user gave them."""
        return None if self.is_hashed else self.rows


_COMPUTE_DEVICES = {"cpu": ComputeDevice.CPU, "cuda": ComputeDevice.CUDA}


def read_specs(
    embedding_specs: Sequence[Sequence[Any]],
    device: torch.device | str | int | None,
    max_rows: int = _native.MAX_ROWS,
) -> tuple[list[TableSpec], torch.device]:
    """Completes ``(rows, dim)`` specs, and finds the device that all tables are on."""
    checks.integer(len(embedding_specs), "the number of embedding_specs", 1, _native.MAX_TABLES)
    named = set()
    for table, spec in enumerate(embedding_specs):
        if not isinstance(spec, Sequence) or len(spec) not in (2, 4):
            raise ValueError(
                f"embedding_specs[{table}] is {spec!r}; allowed are (rows, dim) and "
                "(rows, dim, EmbeddingLocation, ComputeDevice)"
            )
        if len(spec) == 4:
            named.add(as_member(ComputeDevice, spec[3], f"the compute device of table {table}"))
    compute_device, device = _choose_device(named, device)

    specs = []
    for table, spec in enumerate(embedding_specs):
        given = spec[2] if len(spec) == 4 else EmbeddingLocation.DEVICE
        location = as_member(EmbeddingLocation, given, f"the location of table {table}")
        _require_location(table, location, compute_device)
        rows = _read_rows(table, spec[0], max_rows)
        dim = checks.integer(spec[1], f"the dim of table {table}", 1, _native.MAX_DIM)
        specs.append(TableSpec(rows, dim, location, compute_device))
    return specs, device


def _read_rows(table: int, rows: object, max_rows: int) -> int:
    if rows is not None:
        return checks.integer(rows, f"the number of rows of table {table}", 0, max_rows)
    if max_rows < MAX_STORED_ROWS:
        raise ValueError(
            f"the number of rows of table {table} is None, but a hashed table needs "
            "EmbeddingTables or SSDTableBatchedEmbeddingBags"
        )
    return HASHED


def _choose_device(
    named: set[ComputeDevice], given: torch.device | str | int | None
) -> tuple[ComputeDevice, torch.device]:
    if len(named) > 1 or ComputeDevice.MTIA in named:
        names = " and ".join(sorted(member.name for member in named))
        raise ValueError(f"embedding_specs name {names}; all must be ComputeDevice.CPU or all CUDA")
    device = torch.get_default_device() if given is None else torch.device(given)
    compute_device = next(iter(named), _COMPUTE_DEVICES.get(device.type, ComputeDevice.CPU))
    if device.type == "meta" or _COMPUTE_DEVICES.get(device.type) == compute_device:
        return compute_device, device
    if not named:
        raise ValueError(f"device is {device}; allowed are cpu, cuda and meta")
    if given is not None:
        raise ValueError(f"device is {device}, but the tables are for {compute_device.name}")
    return compute_device, torch.device(compute_device.name.lower())


def _require_location(table: int, location: EmbeddingLocation, device: ComputeDevice) -> None:
    allowed = [
        EmbeddingLocation.DEVICE,
        EmbeddingLocation.MANAGED,
        EmbeddingLocation.MANAGED_CACHING,
    ]
    if device == ComputeDevice.CPU:
        allowed.append(EmbeddingLocation.HOST)
    if location not in allowed:
        raise ValueError(
            f"table {table} is at EmbeddingLocation.{location.name}, which is not supported with "
            f"ComputeDevice.{device.name}; allowed: {', '.join(a.name for a in allowed)}"
        )


def move_specs(specs: list[TableSpec], device: torch.device) -> list[TableSpec]:
    """The specs of the same tables on ``device``. Refuses what the constructor would."""
    if device.type == "meta":
        return specs
    compute_device, _ = _choose_device(set(), device)
    for table, spec in enumerate(specs):
        _require_location(table, spec.location, compute_device)
    return [spec._replace(compute_device=compute_device) for spec in specs]


def read_features(feature_table_map: Sequence[int] | None, tables: int) -> list[int]:
    if feature_table_map is None:
        return list(range(tables))
    checks.integer(len(feature_table_map), "the length of feature_table_map", 1, _native.MAX_TABLES)
    return [
        checks.integer(table, f"feature_table_map[{feature}]", 0, tables - 1)
        for feature, table in enumerate(feature_table_map)
    ]


def read_names(table_names: Sequence[str] | None, tables: int) -> list[str] | None:
    if table_names is None:
        return None
    if isinstance(table_names, str) or len(table_names) != tables:
        raise ValueError(
            f"table_names is {table_names!r}; it needs a name for each of {tables} tables"
        )
    return list(table_names)


def require_equal_dims(specs: Sequence[TableSpec]) -> None:
    for table, spec in enumerate(specs):
        if spec.dim != specs[0].dim:
            raise ValueError(
                f"pooling_mode NONE needs equal dims, but table {table} has {spec.dim} and "
                f"table 0 has {specs[0].dim}"
            )
