"""The lookup of a world of one, which needs no exchange."""

import contextlib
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
    """In a world of one, tables that form one group and only sum are an unsharded module's.

    A good batch then needs no buckets. Any other goes the usual way, which repairs or refuses it.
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
        tables, (indices, offsets, weights, wanted, sizes) = self._tables, inputs
        is_plain = type(indices) is type(offsets) is Tensor and wanted is sizes is None
        if not (is_plain and tables.is_fused) or tables.frozen:
            return None
        buffers = tables.clock.tensors.buffers
        lookup = tables.begin_lookup(buffers, buffers, is_training=is_training)
        lookup = lookup._replace(output_dtype=dtype, bounds_check_mode=self._mode)
        batch = tables.make_batch(indices, offsets, weights, None)
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            if not torch.is_grad_enabled():
                return lookup.pool(batch)
            output: Tensor = FusedLookup.apply(
                (lookup, self._updates, batch, None), weights, anchor
            )
            return output
        return None


class _CheckedUpdater:
    def __init__(self, updater: Updater, check: Callable[[], None]) -> None:
        self._updater, self._check = updater, check

    def add(self, gradient: OutputGradient) -> bool:
        self._check()
        return self._updater.add(gradient)
