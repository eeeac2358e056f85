"""What ``OptimType``'s methods tell about an optimizer's states, from its rule's declaration."""

from collections.abc import Mapping, Sequence

import torch

from . import _checks, _native, _specs
from ._enums import OptimType, float_dtype
from ._layout import WEIGHTS, Quantity
from ._optimizer import OptimizerConfig
from ._row_layout import RowLayout
from ._split_state import SplitState

StateTypes = Mapping[str, object] | None


def states(optimizer: OptimType, dtypes: StateTypes, decay_mode: object) -> list[Quantity]:
    return OptimizerConfig(optimizer, decay_mode, None, dtypes, 0.0, {}).states


def sizes(states: Sequence[Quantity], dim: int) -> dict[str, int]:
    dim = _checks.integer(dim, "D", 1, _native.MAX_DIM)
    return {state.name: 1 if state.per_row else dim for state in states}


def byte_offsets(
    states: Sequence[Quantity], dim: int, weights_precision: object
) -> dict[str, tuple[int, int]]:
    weights = Quantity(WEIGHTS, float_dtype(weights_precision, "weights_precision"))
    spans = RowLayout(_checks.integer(dim, "D", 1, _native.MAX_DIM), [weights, *states]).spans
    return {state.name: spans[state.name] for state in states}


def splits(
    states: Sequence[Quantity], embedding_specs: Sequence[Sequence[int]], in_rows: bool
) -> list[tuple[SplitState, str, torch.dtype]]:
    specs, _ = _specs.read_specs(embedding_specs, "cpu", _specs.MAX_STORED_ROWS)
    result = [(state.split(specs), state.name, state.dtype) for state in states]
    for split, _, _ in result if in_rows else []:
        split.dev_size = 0
    return result
