"""Checks the arguments of a rank's own batch, and reports its bad ids."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _native, _ops
from ..._config import checks
from ..._config.enums import SPARSE_TYPES, BoundsCheckMode
from ..._config.ids import signed
from ..._config.table import Feature, rows_of
from ..._interop.features import AFTER_FIRST_FAULT, Ids, name_features_in, pack
from ..._interop.jagged import is_keyed_jagged, read_for_one_rank
from ..._ops.batch import count_bags
from ..._ranks import Ranks
from ..._torch_internals import write_count

_INTEGER_TYPES = (torch.int32, torch.int64)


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
            indices, offsets, sample_weights, sizes = read_for_one_rank(
                indices, sample_weights, sizes, self.features
            )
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
            count_bags(len(offsets), len(self.features), sizes),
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
        repaired = _ops.repair_batch(
            batch.indices,
            batch.offsets,
            feature_rows=[rows_of(feature.table) for feature in self.features],
            batch_sizes=batch.bag_counts,
            report_faults=True,
        )
        text = name_features_in(repaired.first_fault, self.features)
        if self._mode != "WARNING":
            raise ValueError(text)
        checks.warn(text + AFTER_FIRST_FAULT)


def _versions(tensors: Sequence[Tensor | None]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), write_count(each)) for each in tensors if each is not None]
