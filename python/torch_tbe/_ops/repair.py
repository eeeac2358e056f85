"""The op that repairs a batch's ids. ``feature_rows`` is the size of each feature's table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .library import fake_of, find_op

_REPAIR_BATCH = find_op("_tbe::repair_batch")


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


def _integers_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape, dtype=torch.int64)
