"""The names of the optimizers, and what each says of its states."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from .. import _native
from . import checks
from .enums import EqualToFbgemms, SparseType, WeightDecayMode, float_dtype
from .quantity import WEIGHTS, Quantity
from .row_layout import RowLayout
from .rules import Rule
from .specs import MAX_STORED_ROWS, read_specs
from .split_state import SplitState


class OptimType(EqualToFbgemms):
    """The update rule that backward applies. docs/semantics.md has the formulas.

    ``NONE`` applies none, and leaves a sparse gradient. The members after it are FBGEMM's names
    for rules that do not exist here, and are refused.

    Example:
        >>> from torch_tbe import OptimType
        >>> OptimType.PARTIAL_ROWWISE_ADAM.state_size_table(8)
        {'momentum1': 8, 'momentum2': 1}
    """

    EXACT_SGD = "exact_sgd"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    ADAM = "adam"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    LAMB = "lamb"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    LARS_SGD = "lars_sgd"
    FTRL = "ftrl"
    RMSPROP = "rmsprop"
    NONE = "none"

    SGD = "sgd"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"

    def __str__(self) -> str:
        return self.value

    def state_names(self, *, weight_decay_mode: object = WeightDecayMode.NONE) -> list[str]:
        """The names of a row's states, in the order of ``split_optimizer_states()``.

        Args:
            weight_decay_mode: With ``DECOUPLE_GLOBAL``, the states end with ``prev_iter``.
        """
        return [state.name for state in rule_of(self).read_states(weight_decay_mode, None)]

    def state_size_table(
        self, D: int, *, weight_decay_mode: object = WeightDecayMode.NONE
    ) -> dict[str, int]:
        """The number of elements that each state has in a row.

        Args:
            D: The dim of the row.
            weight_decay_mode: As for ``state_names``.
        """
        dim = checks.integer(D, "D", 1, _native.MAX_DIM)
        states = rule_of(self).read_states(weight_decay_mode, None)
        return {state.name: 1 if state.per_row else dim for state in states}

    def byte_offsets_along_row(
        self,
        D: int,
        weights_precision: SparseType | torch.dtype,
        optimizer_state_dtypes: Mapping[str, object] | None = None,
        *,
        weight_decay_mode: object = WeightDecayMode.NONE,
    ) -> dict[str, tuple[int, int]]:
        """The bytes at which each state starts and ends in a stored row.

        Args:
            D: The dim of the row.
            weights_precision, optimizer_state_dtypes, weight_decay_mode: As for the module.
        """
        states = rule_of(self).read_states(weight_decay_mode, optimizer_state_dtypes)
        weights = Quantity(WEIGHTS, float_dtype(weights_precision, "weights_precision"))
        layout = RowLayout.of(checks.integer(D, "D", 1, _native.MAX_DIM), [weights, *states])
        return {state.name: layout.spans[state.name] for state in states}

    def ssd_state_splits(
        self,
        embedding_specs: Sequence[Sequence[int]],
        optimizer_state_dtypes: Mapping[str, object] | None = None,
        enable_optimizer_offloading: bool = False,
        *,
        weight_decay_mode: object = WeightDecayMode.NONE,
    ) -> list[tuple[SplitState, str, torch.dtype]]:
        """How each state would lie in one flat buffer, with its name and dtype.

        Args:
            embedding_specs, optimizer_state_dtypes, weight_decay_mode: As for the module.
            enable_optimizer_offloading: The states lie in the rows, so each buffer has size 0.
        """
        states = rule_of(self).read_states(weight_decay_mode, optimizer_state_dtypes)
        specs, _ = read_specs(embedding_specs, "cpu", MAX_STORED_ROWS)
        size = {"dev_size": 0} if enable_optimizer_offloading else {}
        return [(replace(each.split(specs), **size), each.name, each.dtype) for each in states]  # type: ignore[arg-type]


RULES = {
    OptimType(each["name"]): Rule.of(OptimType(each["name"]).name, each) for each in _native.rules()
} | {OptimType.NONE: Rule(OptimType.NONE.name)}


def rule_of(optimizer: OptimType) -> Rule:
    if optimizer not in RULES:
        allowed = ", ".join(known.name for known in RULES)
        raise ValueError(f"optimizer {optimizer.name} is not supported; allowed are {allowed}")
    return RULES[optimizer]
