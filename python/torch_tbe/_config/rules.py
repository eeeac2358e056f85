"""What the C++ update rules declare: the only source of their states and hyper-parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from . import checks
from .enums import WeightDecayMode, as_member, float_dtype
from .quantity import PREV_ITER, Quantity


class StateSpec(NamedTuple):
    name: str
    torch_name: str
    per_row: bool
    is_accumulator: bool  # starts at initial_accumulator_value


class HyperParameter(NamedTuple):
    name: str
    default: float
    limit: float  # valid values are in [0, limit)
    is_refused_if_unused: bool  # otherwise an optimizer that lacks it only warns


@dataclass(frozen=True)
class Rule:
    name: str  # of its OptimType
    states: tuple[StateSpec, ...] = ()
    parameters: tuple[HyperParameter, ...] = ()
    decay_modes: tuple[WeightDecayMode, ...] = (WeightDecayMode.NONE,)
    decay_in_formula: bool = False  # it applies weight_decay whatever the mode

    @classmethod
    def of(cls, name: str, declaration: Mapping[str, Any]) -> "Rule":
        """``declaration`` is an entry of ``_native.rules()``."""
        return cls(
            name,
            tuple(StateSpec(*state) for state in declaration["states"]),
            tuple(HyperParameter(*parameter) for parameter in declaration["parameters"]),
            tuple(map(WeightDecayMode, declaration["decay_modes"])),
            declaration["decay_in_formula"],
        )

    def read_decay_mode(self, value: object) -> WeightDecayMode:
        mode = as_member(WeightDecayMode, value, "weight_decay_mode")
        if mode not in self.decay_modes:
            allowed = ", ".join(each.name for each in self.decay_modes)
            raise ValueError(
                f"weight_decay_mode {mode.name} is not supported with optimizer {self.name}; "
                f"allowed: {allowed}"
            )
        return mode

    def read_states(
        self, decay_mode: object, dtypes: Mapping[str, object] | None, accumulator: float = 0.0
    ) -> list[Quantity]:
        """The states that a row has under these options, in the order that the ops expect."""
        decays_globally = self.read_decay_mode(decay_mode) == WeightDecayMode.DECOUPLE_GLOBAL
        dtypes, names = dtypes or {}, [state.name for state in self.states]
        for name in dtypes.keys() - names:
            raise ValueError(
                f"optimizer_state_dtypes names {name!r}, but the states of optimizer {self.name} "
                f"are {names}"
            )
        accumulator = checks.non_negative(accumulator, "initial_accumulator_value")
        if accumulator and not any(state.is_accumulator for state in self.states):
            raise ValueError(
                f"initial_accumulator_value is not supported with optimizer {self.name}"
            )
        states = []
        for state in self.states:
            argument = f"optimizer_state_dtypes[{state.name!r}]"
            dtype = float_dtype(dtypes.get(state.name, torch.float32), argument)
            if dtype == torch.float16:
                raise ValueError(f"{argument} is FP16; allowed are FP32 and BF16")
            initial = accumulator if state.is_accumulator else 0
            states.append(Quantity(state.name, dtype, state.per_row, initial, state.torch_name))
        return [*states, PREV_ITER] if decays_globally else states
