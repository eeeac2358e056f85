"""The ops that read a batch's ids but no rows. ``feature_rows`` is the size of each one's table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .library import fake_of, find_op

_REPAIR_BATCH = find_op("_tbe::repair_batch")
_BUCKETIZE = find_op("_tbe::bucketize")


class RepairedBatch(NamedTuple):
    indices: Tensor  # int64, like the offsets; an id that is in no bag has become padding
    offsets: Tensor
    fault_count: int
    first_fault: str


def repair_batch(
    indices: Tensor,
    offsets: Tensor,
    *,
    feature_rows: Sequence[int],
    batch_sizes: Sequence[int],
    report_faults: bool,
) -> RepairedBatch:
    """Copies of a batch's ids as every op reads them. To report faults, it waits for the GPU."""
    return RepairedBatch(*_REPAIR_BATCH(indices, offsets, feature_rows, batch_sizes, report_faults))


@fake_of(_REPAIR_BATCH)
def _(indices: Tensor, offsets: Tensor, *_: Any) -> tuple[Tensor, Tensor, int, str]:
    return _integers_like(indices), _integers_like(offsets), 0, ""


class Buckets(NamedTuple):
    ids: Tensor  # shard after shard, each in the batch's order, and as that shard numbers its rows
    lengths: Tensor  # [shards, bags]
    places: Tensor  # for each id of the batch, its position in ``ids``


def bucketize(
    indices: Tensor,
    offsets: Tensor,
    *,
    feature_rows: Sequence[int],
    batch_sizes: Sequence[int],
    shards: int,
    hashed: bool,
) -> Buckets:
    """Sorts ids by row-wise shard. Shards have equal blocks of rows, unless ids are ``hashed``."""
    return Buckets(*_BUCKETIZE(indices, offsets, feature_rows, batch_sizes, shards, hashed))


@fake_of(_BUCKETIZE)
def _(
    indices: Tensor, offsets: Tensor, rows: Any, sizes: Any, shards: int, hashed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    lengths = offsets.new_empty((shards, offsets.numel() - 1), dtype=torch.int64)
    return _integers_like(indices), lengths, _integers_like(indices)


def _integers_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=torch.int64)
