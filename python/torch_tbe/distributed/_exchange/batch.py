"""Checks the arguments of a rank's own batch, and reports its bad ids."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _native, _ops
from ..._config import checks
from ..._config.enums import SPARSE_TYPES, BoundsCheckMode, PoolingMode
from ..._config.ids import signed
from ..._config.table import Feature, rows_of
from ..._interop.features import Ids, pack
from ..._interop.jagged import is_keyed_jagged, read_keyed_jagged
from ..._torch_internals import write_count
from .._ranks import Ranks

_INTEGER_TYPES = (torch.int32, torch.int64)
_MAX_BAGS = _native.MAX_IDS - 1


class NamedBatch:
    """A dict of features. It is read with the rest of a batch, so that all ranks raise for it."""

    def __init__(self, read: Callable[[], list[tuple[Feature, Ids]]], given: list[object]) -> None:
        self.read, self.given = read, given
        self.features: list[tuple[Feature, Ids]] = []


class LocalBatch(NamedTuple):
    """The batch of this rank. Its shapes are checked, but not its values."""

    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    feature_requires_grad: Tensor | None
    bag_counts: list[int]
    is_variable: bool
    versions: list[tuple[int, int]]  # the address and write count of the caller's tensors
    given: tuple[Sequence[object], object]  # what the caller passed, and what keeps its tensors

    def is_same(self, other: "LocalBatch") -> bool:
        """Whether it has the same tensors, which torch has not changed in between."""
        return self[4:7] == other[4:7] and all(map(operator.is_, self.given[0], other.given[0]))


class BatchReader:
    def __init__(
        self, features: Sequence[Feature], mode: BoundsCheckMode, device: torch.device
    ) -> None:
        self.features = features
        self._device = device
        self._mode = mode.name.removeprefix("V2_")
        self.ignores_faults = self._mode in ("IGNORE", "NONE")
        self.fault_count = 0
        self._ranks_that_warned: set[int] = set()
        self._has_hashed_tables = any(feature.table.rows is None for feature in features)
        self.padded_tables = [f.table.name for f in features if f.table.padding_idx is not None]

    def read(
        self,
        indices: Any,
        offsets: Any,
        sample_weights: Any,
        feature_requires_grad: Any,
        sizes: Sequence[int] | None,
    ) -> LocalBatch:
        if isinstance(indices, NamedBatch):
            return self._read_named(indices)
        if self.padded_tables:
            raise ValueError(
                f"table {self.padded_tables[0]!r} has a padding_idx, so the batch must be a dict"
            )
        if offsets is None and is_keyed_jagged(indices):
            indices, offsets, sample_weights, sizes = self._unpack(indices, sample_weights, sizes)
        given, indices = indices, signed(indices) if self._has_hashed_tables else indices
        self._require("indices", indices, _INTEGER_TYPES)
        self._require("offsets", offsets, _INTEGER_TYPES)
        if sample_weights is not None:
            self._require("per_sample_weights", sample_weights, list(SPARSE_TYPES), len(indices))
        if isinstance(feature_requires_grad, Tensor):
            feature_requires_grad = feature_requires_grad.to(self._device, torch.bool)
        if feature_requires_grad is not None:
            count = len(self.features)
            self._require("feature_requires_grad", feature_requires_grad, [torch.bool], count)
        tensors = indices, offsets, sample_weights
        return LocalBatch(
            *tensors,
            feature_requires_grad,
            self._bag_counts(len(offsets), sizes),
            sizes is not None,
            _versions(tensors),
            ((given, *tensors[1:]), None),
        )

    def _read_named(self, named: NamedBatch) -> LocalBatch:
        """A feature that is left out has no bags."""
        named.features = named.read()
        empty = Ids(torch.empty(0, dtype=torch.int64, device=self._device))
        given = {feature.name: (feature, ids) for feature, ids in named.features}
        features = [given.get(each.name, (each, empty)) for each in self.features]
        indices, offsets, weights, bags = pack(features, weighs_all_means=False)
        self._require("the features", indices, _INTEGER_TYPES)
        tensors = [tensor for _, ids in named.features for tensor in ids]
        versions = _versions(tensors)
        return LocalBatch(
            indices, offsets, weights, None, bags, True, versions, (named.given, tensors)
        )

    def _unpack(self, jagged: Any, sample_weights: Tensor | None, sizes: Any) -> tuple[Any, ...]:
        names = [feature.name for feature in self.features]
        if list(jagged.keys()) != names:
            raise ValueError(f"the keys are {list(jagged.keys())}, but the features are {names}")
        if jagged.inverse_indices_or_none() is not None:
            if any(feature.pooling == PoolingMode.NONE for feature in self.features):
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
        features = len(self.features)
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

    def report(self, batch: LocalBatch, faults: list[int], ranks: Ranks) -> None:
        """``faults`` has a count for each rank. Raises on all, or warns of a rank's first."""
        if self.ignores_faults:
            return
        new = {rank for rank, count in enumerate(faults) if count} - self._ranks_that_warned
        if new:
            with ranks.together():  # a filter can make a warning raise
                if ranks.rank in new:
                    self._report_first(batch)
        self._ranks_that_warned |= new
        self.fault_count += faults[ranks.rank]

    def _report_first(self, batch: LocalBatch) -> None:
        def with_names(numbers: re.Match[str]) -> str:
            name, _, table, _ = self.features[int(numbers[1])]
            return f"(feature {name!r}, table {table.name!r})"

        repaired = _ops.repair_batch(
            batch.indices,
            batch.offsets,
            feature_rows=[rows_of(feature.table) for feature in self.features],
            batch_sizes=batch.bag_counts,
            report_faults=True,
        )
        text = re.sub(r"\(feature (\d+), table \d+\)", with_names, repaired.first_fault)
        if self._mode != "WARNING":
            raise ValueError(text)
        checks.warn(
            f"{text}. Bad indices read and train row 0, and bad offsets are clamped; further "
            "cases are only counted, in bounds_check_warning."
        )


def _versions(tensors: Sequence[Tensor | None]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), write_count(each)) for each in tensors if each is not None]
