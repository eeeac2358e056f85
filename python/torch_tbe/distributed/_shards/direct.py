"""The lookup of a world of one, which needs no exchange."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._config.enums import BoundsCheckMode
from ..._tables.autograd import FusedLookup
from ..._tables.gradient import OutputGradient
from ..._tables.table_set import TableSet
from ..._tables.updater import Updater
from ..._torch_internals import uncompiled


class DirectLookup:
    """Looks a batch up as an unsharded module does, without sorting it into buckets.

    It serves one rank with one group of tables, whose bags are summed and not clipped.
    """

    def __init__(
        self, tables: TableSet, require_same_plan: Callable[[], None], ignores_faults: bool
    ) -> None:
        self._tables = tables
        self._updates = _CheckedUpdater(tables.updater, require_same_plan)
        self._mode = (BoundsCheckMode.IGNORE if ignores_faults else BoundsCheckMode.FATAL).value

    @uncompiled
    def run(
        self, inputs: Sequence[Any], anchor: Tensor, dtype: torch.dtype, is_training: bool
    ) -> Tensor | None:
        """``None`` if the batch must go the usual way, which also repairs or refuses a bad one."""
        tables, (indices, offsets, weights, wanted, sizes) = self._tables, inputs
        is_plain = type(indices) is type(offsets) is Tensor and wanted is sizes is None
        if not (is_plain and tables.is_fused) or tables.frozen:
            return None
        buffers = tables.clock.tensors.buffers
        lookup = tables.begin_lookup(buffers, buffers, is_training=is_training)
        lookup = lookup._replace(output_dtype=dtype, bounds_check_mode=self._mode)
        try:
            if not torch.is_grad_enabled():
                return lookup.pool(tables.make_batch(indices, offsets, weights, None))
            # As on several ranks, the caller may refill its tensors before the backward.
            weights = weights.clone() if isinstance(weights, Tensor) else weights
            batch = tables.make_batch(indices.clone(), offsets.clone(), weights, None)
            output: Tensor = FusedLookup.apply(
                (lookup, self._updates, batch, None), weights, anchor
            )
        except (ValueError, TypeError, RuntimeError):
            return None
        return output


class _CheckedUpdater:
    def __init__(self, updater: Updater, check: Callable[[], None]) -> None:
        self._updater, self._check = updater, check

    def add(self, gradient: OutputGradient) -> bool:
        self._check()
        return self._updater.add(gradient)
