"""Reads TorchRec's ``KeyedJaggedTensor`` by its methods, without importing TorchRec."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

BatchSizes = Sequence[Sequence[int]]


def is_keyed_jagged(value: object) -> bool:
    return hasattr(value, "stride_per_key_per_rank")


def read_keyed_jagged(
    batch: Any, sample_weights: Tensor | None, sizes: BatchSizes | None
) -> tuple[Tensor, Tensor, Tensor | None, BatchSizes | None]:
    """Its indices, offsets, per-sample weights and batch sizes, in the order of its keys."""
    if batch.weights_or_none() is not None:
        if sample_weights is not None:
            raise ValueError("per_sample_weights is given, but the KeyedJaggedTensor has weights")
        sample_weights = batch.weights_or_none()
    if sizes is not None:
        raise ValueError("batch_size_per_feature_per_rank is given beside a KeyedJaggedTensor")
    if batch.variable_stride_per_key():
        sizes = batch.stride_per_key_per_rank()
    return batch.values(), batch.offsets(), sample_weights, sizes


def require_keys(batch: Any, feature_table_map: Sequence[int], names: Sequence[str] | None) -> None:
    """Keys go to features by position. Keys that are the tables' names must be in that order."""
    keys = list(batch.keys())
    if len(keys) != len(feature_table_map):
        raise ValueError(f"the keys are {keys}, but there are {len(feature_table_map)} features")
    wanted = keys if names is None else [names[table] for table in feature_table_map]
    if keys != wanted and sorted(keys) == sorted(wanted):
        raise ValueError(f"the keys are {keys}, but the features are in the order {wanted}")
