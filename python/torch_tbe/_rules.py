"""The declarations of the C++ update rules: the only source of an optimizer's states."""

from dataclasses import dataclass

from . import _native
from ._enums import OptimType, WeightDecayMode


@dataclass(frozen=True)
class StateSpec:
    name: str
    torch_name: str
    per_row: bool
    is_accumulator: bool = False


@dataclass(frozen=True)
class Rule:
    states: tuple[StateSpec, ...]
    parameter_limits: dict[str, float]
    decay_modes: tuple[WeightDecayMode, ...]
    decay_in_formula: bool


_RULES = {
    OptimType(rule["name"]): Rule(
        tuple(StateSpec(*state) for state in rule["states"]),
        {name: limit for name, _, limit, _ in rule["parameters"]},
        tuple(map(WeightDecayMode, rule["decay_modes"])),
        rule["decay_in_formula"],
    )
    for rule in _native.rules()
} | {OptimType.NONE: Rule((), {}, (WeightDecayMode.NONE,), False)}


def rule_of(optimizer: OptimType) -> Rule:
    if optimizer not in _RULES:
        allowed = ", ".join(known.name for known in _RULES)
        raise ValueError(f"optimizer {optimizer.name} is not supported; allowed are {allowed}")
    return _RULES[optimizer]
