"""Checks and repairs a rank's own batch, so that only good ids travel."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _native, _ops
from ..._config import checks
from ..._config.enums import SPARSE_TYPES, BoundsCheckMode, PoolingMode
from ..._config.table import Table
from ..._interop.jagged import is_keyed_jagged, read_keyed_jagged

_INTEGER_TYPES = (torch.int32, torch.int64)
_MAX_BAGS = _native.MAX_IDS - 1


class Feature(NamedTuple):
    name: str
    table: Table


class LocalBatch(NamedTuple):
    """The batch of this rank, repaired."""

    indices: Tensor
    offsets: Tensor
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
        self._feature_rows = [feature.table.rows for feature in features]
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
    ) -> LocalBatch:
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
        bag_counts = self._bag_counts(len(offsets), sizes)
        repaired = _ops.repair_batch(
            indices,
            offsets,
            feature_rows=self._feature_rows,
            batch_sizes=bag_counts,
            report_faults=self._mode not in ("IGNORE", "NONE"),
        )
        if repaired.fault_count > 0:
            self._report(repaired.fault_count, repaired.first_fault)
        bag_bounds = [0, *accumulate(bag_counts)]
        return LocalBatch(
            repaired.indices,
            repaired.offsets,
            repaired.offsets.diff(),
            sample_weights,
            feature_requires_grad,
            repaired.offsets[bag_bounds].tolist(),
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
        if len(tensor) > _native.MAX_IDS:
            raise ValueError(
                f"{name} has {len(tensor)} entries; allowed are at most {_native.MAX_IDS}"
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
        counts = [checks.integer(n, f"{name}[{f}]", 0, _MAX_BAGS) for f, n in enumerate(sizes)]
        if len(counts) != features or sum(counts) != offset_count - 1:
            raise ValueError(
                f"{name} is {counts}; it needs {features} sizes that add up to "
                f"{offset_count - 1}, one less than the entries of offsets"
            )
        return counts

    def _report(self, count: int, first_fault: str) -> None:
        def with_names(numbers: re.Match[str]) -> str:
            name, table = self._features[int(numbers[1])]
            return f"(feature {name!r}, table {table.name!r})"

        text = re.sub(r"\(feature (\d+), table \d+\)", with_names, first_fault)
        if self._mode != "WARNING":
            raise ValueError(text)
        self.fault_count += count
        if self.fault_count == count:
            checks.warn(
                f"{text}. Bad indices read and train row 0, and bad offsets are clamped; further "
                "cases are only counted, in bounds_check_warning."
            )
