"""Reads TorchRec's ``KeyedJaggedTensor`` by its methods, without importing TorchRec."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._config.enums import PoolingMode
from .._config.table import Feature
from .._ops import split_by_feature
from .._ops.batch import BatchSizes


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


def require_keys(
    batch: Any, offsets: object, feature_table_map: Sequence[int], names: Sequence[str] | None
) -> None:
    """Keys go to features by position. A key that is a table's name must go to that table."""
    if offsets is not None or not is_keyed_jagged(batch):
        raise TypeError(
            "indices and offsets must be tensors, or indices alone a KeyedJaggedTensor; "
            "pack_bags makes them from lists"
        )
    keys = list(batch.keys())
    if len(keys) != len(feature_table_map):
        raise ValueError(f"the keys are {keys}, but there are {len(feature_table_map)} features")
    for feature, (key, table) in enumerate(zip(keys, feature_table_map, strict=True)):
        if names is not None and key != names[table] and key in names:
            raise ValueError(
                f"the keys are {keys}, but the features are in the order "
                f"{[names[each] for each in feature_table_map]}: key {key!r} at position {feature} "
                f"would read table {names[table]!r}; reorder them with permute()"
            )


def read_for_one_rank(
    batch: Any, sample_weights: Tensor | None, sizes: Any, features: Sequence[Feature]
) -> tuple[Any, ...]:
    """As ``read_keyed_jagged``, for keys that name the features, and with a size for each."""
    names = [feature.name for feature in features]
    if list(batch.keys()) != names:
        raise ValueError(f"the keys are {list(batch.keys())}, but the features are {names}")
    if batch.inverse_indices_or_none() is not None:
        if any(feature.pooling == PoolingMode.NONE for feature in features):
            raise ValueError("inverse_indices is not supported with a sequence table")
        if any(len(per_rank) != 1 for per_rank in batch.stride_per_key_per_rank()):
            raise ValueError("inverse_indices needs one stride per key: that of this rank")
    *tensors, sizes = read_keyed_jagged(batch, sample_weights, sizes)
    return *tensors, None if sizes is None else list(map(sum, sizes))


def restore_duplicates(output: Tensor, batch: Any, dims: Sequence[int]) -> Tensor:
    """A row for each sample, if the batch lists equal bags once and has ``inverse_indices``.

    ``dims`` has an entry for each key.
    """
    if (inverse := batch.inverse_indices_or_none()) is None:
        return output
    if not batch.variable_stride_per_key():
        raise ValueError("inverse_indices needs stride_per_key_per_rank, and so SUM or MEAN")
    keys, bags_of_samples = inverse
    sizes = batch.stride_per_key_per_rank()
    blocks = split_by_feature(output, sizes, dims)
    columns = []
    for feature, key in enumerate(batch.keys()):
        if key not in keys:
            raise ValueError(f"inverse_indices has the keys {keys}, and lacks {key!r}")
        bags = torch.cat(list(blocks[feature])).view(sum(sizes[feature]), dims[feature])
        columns.append(bags.index_select(0, bags_of_samples[keys.index(key)]))
    return torch.cat(columns, 1)
