"""The stages of a learning-rate schedule, under TorchRec's names."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from .._config import checks
from .._config.enums import as_member

_MAX_ITERS = 2**63


class WarmupPolicy(enum.Enum):
    """The shape of one stage of a schedule. docs/optimizers.md has the formulas.

    Example:
        >>> from torch_tbe.optim import WarmupPolicy, WarmupStage
        >>> halving = WarmupStage(WarmupPolicy.STEP, max_iters=1000, value=0.5, decay_iters=100)
    """

    NONE = "none"
    LINEAR = "linear"
    CONSTANT = "constant"
    POLY = "poly"
    STEP = "step"
    INVSQRT = "inv_sqrt"
    COSINE_ANNEALING_WARM_RESTARTS = "cosine_annealing_warm_restarts"
    INTERPOLATE = "interpolate"


@dataclass(frozen=True)
class WarmupStage:
    """One stage of a learning-rate schedule, which gives a factor on the base rate.

    Args:
        policy: The shape of the factor.
        max_iters: The stage's last iteration. Iterations count from the start of the schedule.
        value: The policy's own number, such as the factor at which ``LINEAR`` starts.
        lr_scale: A further factor, for the whole stage.
        decay_iters: For ``POLY``, where the factor reaches 0. For ``STEP``, the length of a step.
        sgdr_period: The iterations between two warm restarts.
        start_interpolating_iters, end_value: Where ``INTERPOLATE`` starts, and its last factor.

    Example:
        >>> from torch_tbe.optim import WarmupPolicy, WarmupStage
        >>> from_zero = WarmupStage(WarmupPolicy.LINEAR, max_iters=100, value=0.0)
    """

    policy: WarmupPolicy = WarmupPolicy.LINEAR
    max_iters: int = 1
    value: float = 1.0
    lr_scale: float = 1.0
    decay_iters: int = -1
    sgdr_period: int = 1
    start_interpolating_iters: int | None = None
    end_value: float | None = None


# The fields that only some policies read.
_READERS = {
    "value": set(WarmupPolicy) - {WarmupPolicy.NONE, WarmupPolicy.INVSQRT},
    "decay_iters": {WarmupPolicy.POLY, WarmupPolicy.STEP},
    "sgdr_period": {WarmupPolicy.COSINE_ANNEALING_WARM_RESTARTS},
    "start_interpolating_iters": {WarmupPolicy.INTERPOLATE},
    "end_value": {WarmupPolicy.INTERPOLATE},
}


def read_stages(label: str, stages: Sequence[Any]) -> list[WarmupStage]:
    """Checked copies of our stages or TorchRec's."""
    if not isinstance(stages, Sequence):
        raise ValueError(f"{label} is {stages!r}; allowed is a list of WarmupStage")
    result: list[WarmupStage] = []
    for position, stage in enumerate(stages):
        previous_end = result[-1].max_iters if result else None
        result.append(_read_stage(f"{label}[{position}]", stage, previous_end))
    return result


def _read_stage(label: str, given: Any, previous_end: int | None) -> WarmupStage:
    if type(given).__name__ != WarmupStage.__name__:
        raise ValueError(f"{label} is {given!r}, not a WarmupStage")
    values = {field.name: getattr(given, field.name) for field in fields(WarmupStage)}
    policy = values["policy"] = as_member(WarmupPolicy, given.policy, f"{label}.policy")
    for name, readers in _READERS.items():
        if policy not in readers and values[name] != getattr(WarmupStage, name):
            checks.warn(f"{label}.{name}={values[name]} has no effect with policy {policy.name}")

    end = checks.integer(given.max_iters, f"{label}.max_iters", (previous_end or 0) + 1, _MAX_ITERS)
    checks.non_negative(given.value, f"{label}.value")
    checks.non_negative(given.lr_scale, f"{label}.lr_scale")
    checks.integer(given.sgdr_period, f"{label}.sgdr_period", 1, _MAX_ITERS)
    if checks.integer(given.decay_iters, f"{label}.decay_iters", -1, _MAX_ITERS) < 1:
        values["decay_iters"] = 1 if policy == WarmupPolicy.STEP else end
    stage = WarmupStage(**values)
    if policy == WarmupPolicy.INTERPOLATE:
        name = f"{label}.start_interpolating_iters"
        checks.integer(stage.start_interpolating_iters, name, 0, end - 1)
        checks.non_negative(stage.end_value, f"{label}.end_value")
        first = 0 if previous_end is None else previous_end + 1
        if _shape(stage, first) < 0:
            raise ValueError(f"{label} gives a negative rate at iteration {first}")
    return stage


def multiplier(stages: Sequence[WarmupStage], iteration: int) -> float:
    """The factor on the base rate after that many steps; 1 once the stages are over."""
    for stage in stages:
        if iteration <= stage.max_iters:
            return stage.lr_scale * _shape(stage, iteration)
    return 1.0


def _shape(stage: WarmupStage, iteration: int) -> float:
    value = stage.value
    match stage.policy:
        case WarmupPolicy.NONE:
            return 1.0
        case WarmupPolicy.LINEAR:
            return _between(value, 1.0, iteration / stage.max_iters)
        case WarmupPolicy.CONSTANT:
            return value
        case WarmupPolicy.POLY:
            return math.pow(max(1 - iteration / stage.decay_iters, 0), value)
        case WarmupPolicy.STEP:
            return value ** (iteration // stage.decay_iters)
        case WarmupPolicy.INVSQRT:
            return 1 / math.sqrt(max(iteration, 1))
        case WarmupPolicy.COSINE_ANNEALING_WARM_RESTARTS:
            phase = iteration % stage.sgdr_period / stage.sgdr_period
            return _between(value, 1.0, (1 + math.cos(math.pi * phase)) / 2)
        case WarmupPolicy.INTERPOLATE:
            start = stage.start_interpolating_iters or 0
            share = (iteration - start) / (stage.max_iters - start)
            return _between(value, stage.end_value or 0.0, share)


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share
