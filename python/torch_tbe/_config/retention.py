"""Which ids of a hashed table get a row, and which rows it keeps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _native
from . import checks
from .specs import TableSpec

DEFAULT_MAX_COUNTERS = 1 << 22


class Retention(NamedTuple):
    """The options of these names. 0 stands for no rule."""

    admit_after: int = 0
    expire_after: int = 0
    max_rows: int = 0
    max_counters: int = 0

    @property
    def forgets(self) -> bool:
        return self.expire_after > 0 or self.max_rows > 0

    def of_counters(self) -> "Retention":
        """The counters of the ids that wait for admission are kept as a table of their own."""
        return Retention(0, self.expire_after, self.max_counters or DEFAULT_MAX_COUNTERS)


def read_retention(given: Mapping[str, Any], is_hashed: bool, of: str) -> Retention:
    """``given`` has any of the options, with ``None`` for one that is not set."""
    values = {}
    for name in Retention._fields:
        if (value := given.get(name)) is None:
            continue
        if not is_hashed:
            raise ValueError(f"{name} {of} is for hashed tables; give None for its rows")
        least = 0 if name == "admit_after" else 1
        values[name] = checks.integer(value, f"{name} {of}", least, _native.MAX_HASHED_STEP)
    retention = Retention(**values)
    if retention.max_counters and not retention.admit_after:
        raise ValueError(f"max_counters {of} would have no effect without admit_after")
    return retention


def read_retentions(specs: Sequence[TableSpec], **given: Any) -> list[Retention]:
    """Each option is one value for all hashed tables, or a list with one for each table."""
    has_hashed = any(spec.is_hashed for spec in specs)
    takes_shared = [spec.is_hashed or not has_hashed for spec in specs]
    by_table = {}
    for name, value in given.items():
        if not isinstance(value, list | tuple):
            value = [value if takes else None for takes in takes_shared]
        if len(value) != len(specs):
            raise ValueError(f"{name} has {len(value)} entries, but there are {len(specs)} tables")
        by_table[name] = value
    return [
        read_retention({n: own[t] for n, own in by_table.items()}, spec.is_hashed, f"of table {t}")
        for t, spec in enumerate(specs)
    ]
