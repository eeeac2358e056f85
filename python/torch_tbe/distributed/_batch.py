"""Checks and repairs a rank's own batch, so that only good ids travel."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks, _native
from .._enums import SPARSE_TYPES, BoundsCheckMode, PoolingMode
from .._jagged import is_keyed_jagged, read_keyed_jagged
from ._table import Table

_INTEGER_TYPES = (torch.int32, torch.int64)
_MAX_BAGS = _native.MAX_IDS - 1


class Feature(NamedTuple):
    name: str
    table: Table


class Batch(NamedTuple):
    indices: Tensor
    lengths: Tensor  # of every bag
    sample_weights: Tensor | None
    feature_requires_grad: Tensor | None
    id_bounds: list[int]  # where each feature begins in indices, and where the last one ends
    bag_bounds: list[int]  # the same in lengths
    is_variable: bool

    def id_count(self, feature: int) -> int:
        return self.id_bounds[feature + 1] - self.id_bounds[feature]

    def bag_count(self, feature: int) -> int:
        return self.bag_bounds[feature + 1] - self.bag_bounds[feature]


class BatchReader:
    def __init__(
        self, features: Sequence[Feature], mode: BoundsCheckMode, device: torch.device
    ) -> None:
        self._features = features
        self._device = device
        self._mode = mode.name.removeprefix("V2_")
        self.fault_count = 0

    def read(
        self,
        indices: Any,
        offsets: Any,
        sample_weights: Any,
        feature_requires_grad: Any,
        sizes: Sequence[int] | None,
    ) -> Batch:
        if offsets is None and is_keyed_jagged(indices):
            indices, offsets, sample_weights, sizes = self._unpack(indices, sample_weights, sizes)
        self._require("indices", indices, _INTEGER_TYPES)
        self._require("offsets", offsets, _INTEGER_TYPES)
        if sample_weights is not None:
            self._require("per_sample_weights", sample_weights, list(SPARSE_TYPES), len(indices))
        if isinstance(feature_requires_grad, Tensor):
            feature_requires_grad = feature_requires_grad.to(self._device, torch.bool)
        if feature_requires_grad is not None:
            count = len(self._features)
            self._require("feature_requires_grad", feature_requires_grad, [torch.bool], count)

        bag_bounds = [0, *accumulate(self._bag_counts(len(offsets), sizes))]
        offsets = self._repair_offsets(offsets.long(), len(indices), bag_bounds)
        id_bounds = offsets[bag_bounds].tolist()
        return Batch(
            self._repair_indices(indices, id_bounds),
            offsets.diff(),
            sample_weights,
            feature_requires_grad,
            id_bounds,
            bag_bounds,
            sizes is not None,
        )

    def _unpack(self, jagged: Any, sample_weights: Tensor | None, sizes: Any) -> tuple[Any, ...]:
        names = [feature.name for feature in self._features]
        if list(jagged.keys()) != names:
            raise ValueError(f"the keys are {list(jagged.keys())}, but the features are {names}")
        if jagged.inverse_indices_or_none() is not None:
            if any(feature.table.pooling == PoolingMode.NONE for feature in self._features):
                raise ValueError("inverse_indices is not supported with a sequence table")
            if any(len(per_rank) != 1 for per_rank in jagged.stride_per_key_per_rank()):
                raise ValueError("inverse_indices needs one stride per key: that of this rank")
        *tensors, sizes = read_keyed_jagged(jagged, sample_weights, sizes)
        return *tensors, None if sizes is None else list(map(sum, sizes))

    def _require(
        self, name: str, tensor: object, dtypes: Sequence[torch.dtype], length: int | None = None
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, not a tensor")
        if tensor.layout != torch.strided:
            raise ValueError(f"{name} has the layout {tensor.layout}; it must be dense")
        if tensor.dim() != 1 or tensor.dtype not in dtypes or tensor.device != self._device:
            raise ValueError(
                f"{name} is {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}; "
                f"allowed is 1-D {' or '.join(map(str, dtypes))} on {self._device}"
            )
        if length is not None and len(tensor) != length:
            raise ValueError(f"{name} has {len(tensor)} entries, but needs {length}")

    def _bag_counts(self, offset_count: int, sizes: Sequence[int] | None) -> list[int]:
        features = len(self._features)
        if sizes is None:
            if offset_count == 0 or (offset_count - 1) % features:
                raise ValueError(
                    f"offsets has {offset_count} entries; with {features} features it must have "
                    f"{features} * batch size + 1"
                )
            return [(offset_count - 1) // features] * features
        name = "batch_size_per_feature"
        counts = [_checks.integer(n, f"{name}[{f}]", 0, _MAX_BAGS) for f, n in enumerate(sizes)]
        if len(counts) != features or sum(counts) != offset_count - 1:
            raise ValueError(
                f"{name} is {counts}; it needs {features} sizes that add up to "
                f"{offset_count - 1}, one less than the entries of offsets"
            )
        return counts

    def _repair_offsets(self, offsets: Tensor, id_count: int, bag_bounds: list[int]) -> Tensor:
        repaired = offsets.clamp(0, id_count).cummax(0).values
        bad = repaired != offsets
        bad[0] |= offsets[0] != 0
        bad[-1] |= offsets[-1] != id_count
        if bad.any():
            position = int(bad.nonzero()[0])
            feature = sum(bound < position for bound in bag_bounds[1:-1])
            fault = f"offset {int(offsets[position])} at position {position} {self._of(feature)}"
            self._report(int(bad.sum()), f"{fault} breaks the rise from 0 to {id_count}")
        return repaired

    def _repair_indices(self, indices: Tensor, id_bounds: list[int]) -> Tensor:
        spans = {f: slice(*ends) for f, ends in enumerate(pairwise(id_bounds)) if ends[0] < ends[1]}
        if not spans:
            return indices
        extremes = torch.stack([e for span in spans.values() for e in indices[span].aminmax()])
        given = indices
        for feature, (low, high) in zip(spans, extremes.view(-1, 2).tolist(), strict=True):
            rows = self._features[feature].table.rows
            if low >= -1 and high < rows:
                continue
            if indices is given:
                indices = given.to(torch.int64, copy=True)
            ids = indices[spans[feature]]
            bad = (ids < -1) | (ids >= rows)
            position = id_bounds[feature] + int(bad.nonzero()[0])
            fault = f"index {int(indices[position])} at position {position} {self._of(feature)}"
            self._report(int(bad.sum()), f"{fault} is outside the valid range [0, {rows})")
            ids.masked_fill_(bad, 0)
        return indices

    def _of(self, feature: int) -> str:
        name, table = self._features[feature]
        return f"(feature {name!r}, table {table.name!r})"

    def _report(self, count: int, first_fault: str) -> None:
        if self._mode in ("FATAL", "RAISE"):
            raise ValueError(first_fault)
        if self._mode == "WARNING":
            self.fault_count += count
            if self.fault_count == count:
                _checks.warn(
                    f"{first_fault}. Bad indices read and train row 0, and bad offsets are "
                    "clamped; further cases are only counted, in bounds_check_warning."
                )
