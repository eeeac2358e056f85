"""The arguments that all modules share, wherever their rows lie."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import torch

from . import checks
from .enums import BoundsCheckMode, PoolingMode, as_member, float_dtype
from .optim_type import OptimType
from .optimizer import CONSTRUCTOR_HYPER_PARAMETERS, OptimizerConfig, read_optimizer
from .quantity import WEIGHTS, Quantity
from .specs import TableSpec, read_features, read_names, require_equal_dims

DEFAULT_LEARNING_RATE = 0.01


def _checked_by(check: Callable[[Any, str], object]) -> dict[str, object]:
    """Makes a field an argument of that name. ``check(value, name)`` returns what is kept."""
    return {"check": check}


def _optional_rate(value: object, name: str) -> float | None:
    return None if value is None else checks.non_negative(value, name)


def _optional_text(value: object, name: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise ValueError(f"{name} is {value!r}; allowed are a string and None")


def _update_on(value: object, name: str) -> str:
    if isinstance(value, str) and value in ("backward", "step"):
        return value
    raise ValueError(f'{name} is {value!r}; allowed are "backward" and "step"')


def _flag(value: object, name: str) -> bool:
    return bool(value)


@dataclass(frozen=True)
class Options:
    # ``read_options`` works these out, each from several arguments.
    feature_table_map: list[int]
    table_names: list[str] | None
    config: OptimizerConfig
    max_gradient: float | None

    weights_precision: torch.dtype = field(default=torch.float32, metadata=_checked_by(float_dtype))
    output_dtype: torch.dtype = field(default=torch.float32, metadata=_checked_by(float_dtype))
    pooling_mode: PoolingMode = field(
        default=PoolingMode.SUM, metadata=_checked_by(partial(as_member, PoolingMode))
    )
    bounds_check_mode: BoundsCheckMode = field(
        default=BoundsCheckMode.RAISE, metadata=_checked_by(partial(as_member, BoundsCheckMode))
    )
    # None if it was not given, in which case a loaded rate always replaces the default.
    learning_rate: float | None = field(default=None, metadata=_checked_by(_optional_rate))
    stochastic_rounding: bool = field(default=True, metadata=_checked_by(_flag))
    optimizer_key: str | None = field(default=None, metadata=_checked_by(_optional_text))
    update_on: str = field(default="backward", metadata=_checked_by(_update_on))
    skip_non_finite: bool = field(default=False, metadata=_checked_by(_flag))
    track_changes: bool = field(default=False, metadata=_checked_by(_flag))

    @property
    def weights(self) -> Quantity:
        return Quantity(WEIGHTS, self.weights_precision)

    @property
    def quantities(self) -> list[Quantity]:
        return [self.weights, *self.config.states]

    def label(self, table: int) -> str:
        """How a message names a table."""
        name = "" if self.table_names is None else f" ({self.table_names[table]!r})"
        return f"table {table}{name}"

    def choose_tables(self, tables: Iterable[int | str] | None, count: int) -> set[int]:
        """The positions of the tables given by position or name; ``None`` means all ``count``."""
        if tables is None:
            return set(range(count))
        by_name: dict[str, list[int]] = {}
        for position, name in enumerate(self.table_names or []):
            by_name.setdefault(name, []).append(position)
        chosen: set[int] = set()
        for table in [tables] if isinstance(tables, str | int) else tables:
            if not isinstance(table, str):
                chosen.add(checks.integer(table, "the table", 0, count - 1))
            elif table in by_name:
                chosen.update(by_name[table])
            else:
                raise ValueError(f"no table is named {table!r}; table_names is {self.table_names}")
        return chosen


def read_options(
    specs: Sequence[TableSpec],
    /,
    feature_table_map: Sequence[int] | None = None,
    *,
    table_names: Sequence[str] | None = None,
    gradient_clipping: bool | None = None,
    max_gradient: float | None = None,
    **arguments: Any,
) -> Options:
    """``arguments`` are the other fields of ``Options``, and those of ``read_optimizer``."""
    for name in arguments.keys() - _NAMES:
        raise ValueError(f"unknown option {name!r}; known are {', '.join(_NAMES)}")
    plain = {
        name: check(arguments.pop(name), name)
        for name, check in _CHECKS.items()
        if name in arguments
    }
    options = Options(
        read_features(feature_table_map, len(specs)),
        read_names(table_names, len(specs)),
        read_optimizer(**arguments),
        _read_clipping(gradient_clipping, max_gradient),
        **plain,
    )
    if options.pooling_mode == PoolingMode.NONE:
        require_equal_dims(specs)
    rate = options.learning_rate
    if options.config.type == OptimType.NONE and rate not in (None, DEFAULT_LEARNING_RATE):
        checks.warn(f"learning_rate={rate} has no effect: the optimizer is NONE")
    if options.config.type == OptimType.NONE:
        for name in "update_on", "skip_non_finite":
            if (value := getattr(options, name)) != getattr(Options, name):
                raise ValueError(f"{name}={value!r} needs an optimizer other than NONE")
    return options


def _read_clipping(is_on: bool | None, max_gradient: float | None) -> float | None:
    """The limit, if there is one. FBGEMM's defaults, False and 1, say that there is not."""
    limit = 1.0 if max_gradient is None else checks.non_negative(max_gradient, "max_gradient")
    if max_gradient is not None and not is_on and (is_on is None or limit != 1):
        raise ValueError(f"max_gradient={limit} would have no effect; add gradient_clipping=True")
    return limit if is_on else None


def keyword_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]


_CHECKS = {each.name: each.metadata["check"] for each in fields(Options) if each.metadata}
_NAMES = [
    *keyword_names(read_options),
    *_CHECKS,
    *keyword_names(read_optimizer),
    *CONSTRUCTOR_HYPER_PARAMETERS,
]
