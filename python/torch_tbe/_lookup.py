"""The tables and options that a forward call used, kept for its backward."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import _library
from ._enums import WeightDecayMode
from ._optimizer import RuleArguments

if TYPE_CHECKING:
    from ._cache import Stay

_DECOUPLE_GLOBAL = WeightDecayMode.DECOUPLE_GLOBAL.value


class Lookup(NamedTuple):
    """Its tensors stay out of ``save_for_backward``: hooks there must never copy a table."""

    buffers: list[Tensor]
    tables: Tensor
    feature_tables: Tensor
    batch_sizes: list[int]
    pooling_mode: int
    output_shape: list[int]
    output_dtype: torch.dtype
    bounds_check_mode: int
    bounds_check_warning: Tensor | None
    rule: RuleArguments
    learning_rate: Tensor
    step: Tensor
    seed: Tensor | None
    max_gradient: float | None
    refusal: str = ""  # why its backward must not update the tables
    row_ids: Tensor | None = None  # Set only when a table is cached, like ``stay``.
    stay: "Stay | None" = None

    def run(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        if self.stay is None:
            return self._pool(indices, offsets, sample_weights)
        return self.stay.forward(
            indices, offsets, lambda slots: self._pool(slots, offsets, sample_weights)
        )

    def can_group_ahead(self) -> bool:
        """Whether forward can start to group the ids for backward, which only a GPU gains from.

        A cache may give backward other slots.
        """
        return self.stay is None and _library.runs_cuda_source(self.step)

    def run_and_group(
        self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, a copy of the learning rate, and the ops' ``grouping``."""
        rule = self.rule
        results: tuple[Tensor, Tensor, Tensor] = _library.lookup_and_group(
            self.buffers,
            self.tables,
            self.feature_tables,
            indices,
            offsets,
            sample_weights,
            self.batch_sizes,
            self.pooling_mode,
            self.output_shape,
            self.output_dtype,
            self.bounds_check_mode,
            self.bounds_check_warning,
            rule.optimizer,
            self.learning_rate,
            self.step,
            rule.weight_decay_mode,
            rule.weight_decay,
            rule.start_iter,
            rule.lower_bound,
        )
        return results

    def _pool(self, indices: Tensor, offsets: Tensor, sample_weights: Tensor | None) -> Tensor:
        output: Tensor = _library.lookup(
            self.buffers,
            self.tables,
            self.feature_tables,
            indices,
            offsets,
            sample_weights,
            self.batch_sizes,
            self.pooling_mode,
            self.output_shape,
            self.output_dtype,
            self.bounds_check_mode,
            self.bounds_check_warning,
            *self.global_decay(),
        )
        return output

    def remember_learning_rate(self) -> Tensor | list[float]:
        rate = self.learning_rate
        # A clone would be a tenth of a small step on the CPU.
        return rate.tolist() if rate.is_cpu and type(rate) is Tensor else rate.clone()

    def with_learning_rate(self, remembered: Tensor | list[float]) -> "Lookup":
        if not isinstance(remembered, list):
            return self._replace(learning_rate=remembered)
        rate = self.learning_rate
        if rate.tolist() == remembered:
            return self
        return self._replace(learning_rate=rate.new_tensor(remembered))

    def global_decay(self) -> tuple[Any, ...]:
        """The trailing arguments of the ops that read rows."""
        rule = self.rule
        if rule.weight_decay_mode != _DECOUPLE_GLOBAL:
            return ()
        return self.learning_rate, self.step, rule.weight_decay, rule.start_iter, rule.lower_bound
