"""An update rule with its hyper-parameters, validated."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks
from ._enums import OptimType, WeightDecayMode, as_member, float_dtype
from ._layout import PREV_ITER, Quantity, description
from ._rows import Decay
from ._rules import rule_of

MAX_STEP = 2**62

HYPER_PARAMETERS = {
    "eps": 1e-8,
    "momentum": 0.9,
    "eta": 0.001,
    "beta1": 0.9,
    "beta2": 0.999,
    "ftrl_l1": 0.0,
    "ftrl_l2": 0.0,
    "weight_decay": 0.0,
    "max_norm": 0.0,
}
DEFAULTS = HYPER_PARAMETERS | {"start_iter": 0, "lower_bound": 0.0}

# These only tune a rule. Each of the others asks for an effect, and is refused if it has none.
_CONSTANTS = ("eps", "eta", "beta1", "beta2")

_PACKED = "dqdqd"  # the fields of RuleArguments from max_norm on


def learning_rate_of(group: Mapping[str, Any], value: Any) -> float:
    """``value`` as the rate of a parameter group.

    Torch's linear schedules end below zero, by rounding or by running one step past their end. So
    in a group that has a scheduler, a negative rate is zero.
    """
    if "initial_lr" in group and isinstance(value, float | Tensor) and value < 0:
        return 0.0
    return _checks.non_negative(value, "learning_rate")


@dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    """The step at which global weight decay starts, and the least factor that it applies."""

    start_iter: int = 0
    lower_bound: float = 0.0


class RuleArguments(NamedTuple):
    """The scalar arguments of ``torch.ops.tbe.update``, from ``max_norm`` on in its order."""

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
        return description(struct.unpack(f"{len(numbers) // 8}q", numbers))

    @classmethod
    def unpack(cls, optimizer: str, packed: Tensor) -> "RuleArguments":
        count, numbers = (
            len(packed) - len(_PACKED),
            struct.pack(f"{len(packed)}q", *packed.tolist()),
        )
        values = struct.unpack(f"{_PACKED}{count}d", numbers)
        return cls(optimizer, values[len(_PACKED) :], *values[: len(_PACKED)])


class OptimizerConfig:
    def __init__(
        self,
        optimizer: object,
        weight_decay_mode: object,
        global_weight_decay: Any,
        state_dtypes: Mapping[str, object] | None,
        initial_accumulator_value: float,
        values: Mapping[str, float | None],
    ) -> None:
        self.type = as_member(OptimType, optimizer, "optimizer")
        self.rule = rule_of(self.type)
        self.decay_mode = as_member(WeightDecayMode, weight_decay_mode, "weight_decay_mode")
        if self.decay_mode not in self.rule.decay_modes:
            allowed = ", ".join(mode.name for mode in self.rule.decay_modes)
            raise ValueError(
                f"weight_decay_mode {self.decay_mode.name} is not supported with optimizer "
                f"{self.type.name}; allowed: {allowed}"
            )
        self.decays_globally = self.decay_mode == WeightDecayMode.DECOUPLE_GLOBAL
        self.states = self._declare_states(state_dtypes or {}, initial_accumulator_value)
        self.values: dict[str, Any] = dict(DEFAULTS)
        if global_weight_decay is not None:
            values = {
                **values,
                "start_iter": global_weight_decay.start_iter,
                "lower_bound": global_weight_decay.lower_bound,
            }
        self.set({name: value for name, value in values.items() if value is not None})

    @property
    def tunable(self) -> dict[str, float]:
        """The hyper-parameters that an optimizer's parameter group shows."""
        names = [*self.rule.parameter_limits, "weight_decay", "max_norm"]
        return {name: self.values[name] for name in names}

    @property
    def global_decay(self) -> Decay | None:
        return Decay(*map(self.values.__getitem__, Decay._fields)) if self.decays_globally else None

    def read_group(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A saved parameter group, less the values that had no effect. Raises if one is bad."""
        checked = {name: self._check(name, group[name]) for name in group.keys() & self.values}
        rate = {"lr": learning_rate_of(group, group["lr"])}
        return {
            k: v for k, v in group.items() if k not in checked or not self._why_unused(k)
        } | rate

    def set(self, values: Mapping[str, float]) -> None:
        """Changes all the given hyper-parameters or, if one is bad, none."""
        checked = {name: self._check(name, value) for name, value in values.items()}
        unused = {name: reason for name in checked if (reason := self._why_unused(name))}
        for name, reason in unused.items():
            if name not in _CONSTANTS and checked[name] != 0:
                raise ValueError(f"{name}={checked[name]} would have no effect: {reason}")
        for name, reason in unused.items():
            if name in _CONSTANTS and checked[name] != self.values[name]:
                _checks.warn(f"{name}={checked[name]} has no effect: {reason}")
        self.values |= checked
        arguments = RuleArguments(
            self.type.value,
            tuple(self.values[name] for name in self.rule.parameter_limits),
            self.values["max_norm"],
            self.decay_mode.value,
            self.values["weight_decay"],
            self.values["start_iter"],
            self.values["lower_bound"],
        )
        # A compiled graph takes `packed` as an input. It bakes in only what a lookup reads.
        self.arguments, self.packed = arguments, arguments.pack()
        decay = arguments.weight_decay if self.decays_globally else 0.0
        self.for_reading = arguments._replace(parameters=(), max_norm=0.0, weight_decay=decay)

    def _check(self, name: str, value: Any) -> float:
        if name not in DEFAULTS:
            known = ", ".join(DEFAULTS)
            raise ValueError(f"unknown hyper-parameter {name!r}; known are lr, {known}")
        if name == "start_iter":
            return _checks.integer(value, name, 0, MAX_STEP)
        limit = math.nextafter(1, 2) if name == "lower_bound" else math.inf
        number = _checks.non_negative(value, name, self.rule.parameter_limits.get(name, limit))
        if name == "max_norm" and number > 0 and self.type == OptimType.NONE:
            raise ValueError("max_norm is not supported with optimizer NONE, which updates no row")
        return number

    def _why_unused(self, name: str) -> str | None:
        if name in ("start_iter", "lower_bound"):
            return None if self.decays_globally else "weight_decay_mode is not DECOUPLE_GLOBAL"
        if name == "weight_decay":
            is_used = self.rule.decay_in_formula or self.decay_mode != WeightDecayMode.NONE
            return None if is_used else self._how_to_decay()
        is_used = name == "max_norm" or name in self.rule.parameter_limits
        return None if is_used else f"optimizer {self.type.name} does not use it; leave it out"

    def _how_to_decay(self) -> str:
        if self.type == OptimType.NONE:
            return "the optimizer is NONE; give it to the SparseOptimizer"
        return (
            "weight_decay_mode is NONE; add weight_decay_mode=WeightDecayMode.L2, as torch decays"
        )

    def _declare_states(self, dtypes: Mapping[str, object], accumulator: float) -> list[Quantity]:
        names = [state.name for state in self.rule.states]
        for name in dtypes.keys() - names:
            raise ValueError(
                f"optimizer_state_dtypes names {name!r}, but the states of optimizer "
                f"{self.type.name} are {names}"
            )
        accumulator = _checks.non_negative(accumulator, "initial_accumulator_value")
        if accumulator and not any(state.is_accumulator for state in self.rule.states):
            raise ValueError(
                f"initial_accumulator_value is not supported with optimizer {self.type.name}"
            )

        states = []
        for state in self.rule.states:
            argument = f"optimizer_state_dtypes[{state.name!r}]"
            dtype = float_dtype(dtypes.get(state.name, torch.float32), argument)
            if dtype == torch.float16:
                raise ValueError(f"{argument} is FP16; allowed are FP32 and BF16")
            initial = accumulator if state.is_accumulator else 0
            states.append(Quantity(state.name, dtype, state.per_row, initial, state.torch_name))
        if self.decays_globally:
            states.append(Quantity(PREV_ITER, torch.int64, per_row=True, torch_name=PREV_ITER))
        return states
