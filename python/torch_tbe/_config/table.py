"""A named table, as sharding takes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .. import _native
from . import checks
from .enums import PoolingMode, as_member
from .specs import MAX_STORED_ROWS


@dataclass(frozen=True)
class Table:
    """A table, and the features that read it.

    Args:
        name: Any text without a ``.``.
        rows, dim: Its shape.
        features: The names of the features that read it. By default there is one, with its name.
        pooling: ``SUM``, ``MEAN``, or ``NONE`` for a sequence.
        fused_params: Overrides the module's ``fused_params`` for this table.
        weight_init_min, weight_init_max: The range of its first weights; by default, plus and
            minus the root of ``1 / rows``.
        pooling_factor: The number of ids in a typical bag, for the planner.

    Example:
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> items = Table("item", rows=20_000, dim=32, features=["item", "history"])
        >>> ShardedEmbeddingBags([items]).feature_names
        ['item', 'history']
    """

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
    """The range of its first weights. The default is TorchRec's."""
    bound = math.sqrt(1 / table.rows)
    low, high = table.weight_init_min, table.weight_init_max
    return -bound if low is None else low, bound if high is None else high


def read_table(position: int, table: Table) -> Table:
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
        rows=checks.integer(table.rows, f"rows {of}", 1, MAX_STORED_ROWS),
        dim=checks.integer(table.dim, f"dim {of}", 1, _native.MAX_DIM),
        features=tuple(features),
        pooling=as_member(PoolingMode, table.pooling, f"pooling {of}"),
        pooling_factor=checks.non_negative(table.pooling_factor, f"pooling_factor {of}"),
    )
