"""An update rule with its states and hyper-parameters, checked."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._torch_internals import static_integers
from . import checks
from .enums import WeightDecayMode, as_member
from .optim_type import RULES, OptimType, rule_of
from .quantity import Quantity
from .rules import HyperParameter, Rule

MAX_STEP = 2**62

# These act round the formula of any rule, so no rule declares them.
_OF_ANY_RULE = [
    HyperParameter("weight_decay", 0.0, math.inf, True),
    HyperParameter("max_norm", 0.0, math.inf, True),
]
_OF_GLOBAL_DECAY = [
    HyperParameter("start_iter", 0, MAX_STEP, True),
    HyperParameter("lower_bound", 0.0, math.nextafter(1, 2), True),
]
_OF_RULES = [parameter for rule in RULES.values() for parameter in rule.parameters]

# Those that a constructor takes by name; and all that can be set later.
CONSTRUCTOR_HYPER_PARAMETERS = list(dict.fromkeys(each.name for each in _OF_RULES + _OF_ANY_RULE))
HYPER_PARAMETERS = {each.name: each for each in _OF_RULES + _OF_ANY_RULE + _OF_GLOBAL_DECAY}


@dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    """Settings of ``WeightDecayMode.DECOUPLE_GLOBAL``.

    Args:
        start_iter: The step from which rows make up for the steps that they sat out.
        lower_bound: The least factor that this multiplies a row by.

    Example:
        >>> from torch_tbe import GlobalWeightDecayDefinition, TableBatchedEmbeddingBags
        >>> from torch_tbe import WeightDecayMode
        >>> tbe = TableBatchedEmbeddingBags(
        ...     [(1000, 16)],
        ...     weight_decay=0.01,
        ...     weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
        ...     global_weight_decay=GlobalWeightDecayDefinition(start_iter=100, lower_bound=0.5),
        ... )
    """

    start_iter: int = 0
    lower_bound: float = 0.0


class Decay(NamedTuple):
    """The hyper-parameters of global weight decay."""

    weight_decay: float
    start_iter: int
    lower_bound: float


_PACKED = "dqdqd"  # the types of RuleArguments' fields from max_norm on, for struct


class RuleArguments(NamedTuple):
    """A rule and its hyper-parameters as the ops take them."""

    optimizer: str
    parameters: tuple[float, ...]
    max_norm: float
    weight_decay_mode: int
    weight_decay: float
    start_iter: int
    lower_bound: float

    def pack(self) -> Tensor:
        """All the numbers as the bits of one tensor."""
        numbers = struct.pack(f"{_PACKED}{len(self.parameters)}d", *self[2:], *self.parameters)
        return static_integers(struct.unpack(f"{len(numbers) // 8}q", numbers))

    @classmethod
    def unpack(cls, optimizer: str, packed: Tensor) -> "RuleArguments":
        numbers = struct.pack(f"{len(packed)}q", *packed.tolist())
        values = struct.unpack(f"{_PACKED}{len(packed) - len(_PACKED)}d", numbers)
        return cls(optimizer, values[len(_PACKED) :], *values[: len(_PACKED)])


@dataclass(frozen=True)
class OptimizerConfig:
    type: OptimType
    rule: Rule
    decay_mode: WeightDecayMode
    states: list[Quantity]
    values: Mapping[str, Any]  # every hyper-parameter, also those that this rule does not use

    arguments: RuleArguments = field(init=False)
    # A compiled graph takes ``packed`` as an input, so that new values need no new graph. It
    # holds as constants only the values that change what a lookup reads, which are these.
    for_reading: RuleArguments = field(init=False)
    packed: Tensor = field(init=False)

    def __post_init__(self) -> None:
        values = self.values
        arguments = RuleArguments(
            self.type.value,
            tuple(values[each.name] for each in self.rule.parameters),
            values["max_norm"],
            self.decay_mode.value,
            values["weight_decay"],
            values["start_iter"],
            values["lower_bound"],
        )
        decay = arguments.weight_decay if self.decays_globally else 0.0
        for_reading = arguments._replace(parameters=(), max_norm=0.0, weight_decay=decay)
        vars(self).update(arguments=arguments, for_reading=for_reading, packed=arguments.pack())

    @property
    def decays_globally(self) -> bool:
        return self.decay_mode == WeightDecayMode.DECOUPLE_GLOBAL

    @property
    def global_decay(self) -> Decay | None:
        return Decay(*map(self.values.__getitem__, Decay._fields)) if self.decays_globally else None

    @property
    def tunable(self) -> dict[str, float]:
        """The hyper-parameters that an optimizer's parameter group shows."""
        return {
            each.name: self.values[each.name] for each in [*self.rule.parameters, *_OF_ANY_RULE]
        }

    def with_values(self, values: Mapping[str, Any]) -> "OptimizerConfig":
        """The same with other hyper-parameters. Raises if one is bad, or would have no effect."""
        checked = {name: self._check(name, value) for name, value in values.items()}
        unused = {name: reason for name in checked if (reason := self._why_unused(name))}
        for name, reason in unused.items():
            if HYPER_PARAMETERS[name].is_refused_if_unused and checked[name] != 0:
                raise ValueError(f"{name}={checked[name]} would have no effect: {reason}")
        for name, reason in unused.items():
            if (
                not HYPER_PARAMETERS[name].is_refused_if_unused
                and checked[name] != self.values[name]
            ):
                checks.warn(f"{name}={checked[name]} has no effect: {reason}")
        return replace(self, values={**self.values, **checked}) if checked else self

    def read_group(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A saved parameter group, less the values that had no effect. Raises if one is bad."""
        checked = {name: self._check(name, group[name]) for name in group.keys() & self.values}
        used = {k: v for k, v in group.items() if k not in checked or not self._why_unused(k)}
        return used | {"lr": learning_rate_of(group, group["lr"])}

    def _check(self, name: str, value: Any) -> float:
        if name not in HYPER_PARAMETERS:
            known = ", ".join(HYPER_PARAMETERS)
            raise ValueError(f"unknown hyper-parameter {name!r}; known are lr, {known}")
        if name == "start_iter":
            return checks.integer(value, name, 0, MAX_STEP)
        limit = math.inf
        for each in [*self.rule.parameters, *_OF_GLOBAL_DECAY]:
            limit = each.limit if each.name == name else limit
        number = checks.non_negative(value, name, limit)
        if name == "max_norm" and number > 0 and self.type == OptimType.NONE:
            raise ValueError("max_norm is not supported with optimizer NONE, which updates no row")
        return number

    def _why_unused(self, name: str) -> str | None:
        if name in ("start_iter", "lower_bound"):
            return None if self.decays_globally else "weight_decay_mode is not DECOUPLE_GLOBAL"
        if name != "weight_decay":
            is_used = name in self.tunable
            return None if is_used else f"optimizer {self.type.name} does not use it; leave it out"
        if self.rule.decay_in_formula or self.decay_mode != WeightDecayMode.NONE:
            return None
        if self.type == OptimType.NONE:
            return "the optimizer is NONE; give it to the SparseOptimizer"
        return (
            "weight_decay_mode is NONE; add weight_decay_mode=WeightDecayMode.L2, as torch decays"
        )


def read_optimizer(
    *,
    optimizer: object = OptimType.EXACT_SGD,
    weight_decay_mode: object = WeightDecayMode.NONE,
    global_weight_decay: Any = None,
    optimizer_state_dtypes: Mapping[str, object] | None = None,
    initial_accumulator_value: float = 0.0,
    **hyper_parameters: float | None,
) -> OptimizerConfig:
    """A hyper-parameter that is ``None`` keeps the default that its rule declares."""
    kind = as_member(OptimType, optimizer, "optimizer")
    rule = rule_of(kind)
    mode = rule.read_decay_mode(weight_decay_mode)
    states = rule.read_states(mode, optimizer_state_dtypes, initial_accumulator_value)
    defaults = {each.name: each.default for each in [*HYPER_PARAMETERS.values(), *rule.parameters]}
    given = {name: value for name, value in hyper_parameters.items() if value is not None}
    if global_weight_decay is not None:
        given |= {each.name: getattr(global_weight_decay, each.name) for each in _OF_GLOBAL_DECAY}
    return OptimizerConfig(kind, rule, mode, states, defaults).with_values(given)


def learning_rate_of(group: Mapping[str, Any], value: Any) -> float:
    """``value`` as the rate of a parameter group.

    Torch's linear schedules end below zero, by rounding or by running one step past their end. So
    in a group that has a scheduler, a negative rate is zero.
    """
    if "initial_lr" in group and isinstance(value, float | Tensor) and value < 0:
        return 0.0
    return checks.non_negative(value, "learning_rate")
