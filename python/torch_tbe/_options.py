"""The arguments that all modules share, wherever their rows lie."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import _checks, _specs
from ._enums import (
    BoundsCheckMode,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    as_member,
    float_dtype,
)
from ._optimizer import HYPER_PARAMETERS, OptimizerConfig

DEFAULT_LEARNING_RATE = 0.01


class Options(NamedTuple):
    feature_table_map: list[int]
    table_names: list[str] | None
    weights_dtype: torch.dtype
    output_dtype: torch.dtype
    pooling_mode: PoolingMode
    bounds_check_mode: BoundsCheckMode
    config: OptimizerConfig
    learning_rate: float
    is_rate_given: bool
    stochastic_rounding: bool
    max_gradient: float | None
    optimizer_key: str | None


def read_options(
    specs: Sequence[_specs.TableSpec],
    feature_table_map: Sequence[int] | None = None,
    *,
    table_names: Sequence[str] | None = None,
    weights_precision: object = SparseType.FP32,
    output_dtype: object = SparseType.FP32,
    pooling_mode: object = PoolingMode.SUM,
    bounds_check_mode: object = BoundsCheckMode.RAISE,
    optimizer: object = OptimType.EXACT_SGD,
    learning_rate: float | None = None,
    stochastic_rounding: bool = True,
    gradient_clipping: bool | None = None,
    max_gradient: float | None = None,
    weight_decay_mode: object = WeightDecayMode.NONE,
    global_weight_decay: Any = None,
    optimizer_state_dtypes: Mapping[str, object] | None = None,
    initial_accumulator_value: float = 0.0,
    optimizer_key: str | None = None,
    **hyper_parameters: float | None,
) -> Options:
    for name in hyper_parameters.keys() - HYPER_PARAMETERS:
        parameters = inspect.signature(read_options).parameters.values()
        known = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY] + [*HYPER_PARAMETERS]
        raise ValueError(f"unknown option {name!r}; known are {', '.join(known)}")
    pooling = as_member(PoolingMode, pooling_mode, "pooling_mode")
    if pooling == PoolingMode.NONE:
        _specs.require_equal_dims(specs)
    config = OptimizerConfig(
        optimizer,
        weight_decay_mode,
        global_weight_decay,
        optimizer_state_dtypes,
        initial_accumulator_value,
        hyper_parameters,
    )
    is_rate_given = learning_rate is not None
    learning_rate = _checks.non_negative(
        learning_rate if is_rate_given else DEFAULT_LEARNING_RATE, "learning_rate"
    )
    if config.type == OptimType.NONE and learning_rate != DEFAULT_LEARNING_RATE:
        _checks.warn(f"learning_rate={learning_rate} has no effect: the optimizer is NONE")
    if not (optimizer_key is None or isinstance(optimizer_key, str)):
        raise ValueError(f"optimizer_key is {optimizer_key!r}; allowed are a string and None")
    return Options(
        _specs.read_features(feature_table_map, len(specs)),
        _specs.read_names(table_names, len(specs)),
        float_dtype(weights_precision, "weights_precision"),
        float_dtype(output_dtype, "output_dtype"),
        pooling,
        as_member(BoundsCheckMode, bounds_check_mode, "bounds_check_mode"),
        config,
        learning_rate,
        is_rate_given,
        bool(stochastic_rounding),
        _read_clipping(gradient_clipping, max_gradient),
        optimizer_key,
    )


def _read_clipping(is_on: bool | None, max_gradient: float | None) -> float | None:
    """The limit, if there is one. FBGEMM's defaults, False and 1, say that there is not."""
    limit = 1.0 if max_gradient is None else _checks.non_negative(max_gradient, "max_gradient")
    if max_gradient is not None and not is_on and (is_on is None or limit != 1):
        raise ValueError(f"max_gradient={limit} would have no effect; add gradient_clipping=True")
    return limit if is_on else None
