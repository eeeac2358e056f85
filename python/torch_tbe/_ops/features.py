"""The op that joins the ids of separate features into one batch. src/core/features.h says how."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_internals import without_python_wrapper
from .library import fake_of, find_op

_PACK_FEATURES = find_op("_tbe::pack_features")
_call_pack_features = without_python_wrapper(_PACK_FEATURES)

IS_MEAN, HAS_OFFSETS, HAS_PADDING = 1, 2, 4  # a feature's flags


def pack_features(
    tensors: Sequence[Tensor], *, bags: Sequence[int], padding: Sequence[int], flags: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, offsets and per-sample weights. The weights are empty without a mean.

    ``tensors`` has each feature's ids, followed by its offsets if it has any.
    """
    call = _PACK_FEATURES if is_dynamo_compiling() else _call_pack_features
    results: tuple[Tensor, Tensor, Tensor] = call(tensors, bags, padding, flags)
    return results


@fake_of(_PACK_FEATURES)
def _(
    tensors: Sequence[Tensor], bags: Sequence[int], padding: Sequence[int], flags: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    ids, position = 0, 0
    for each in flags:
        ids += tensors[position].numel()
        position += 2 if each & HAS_OFFSETS else 1
    weights = ids if any(each & IS_MEAN for each in flags) else 0
    return (
        tensors[0].new_empty(ids, dtype=torch.int64),
        tensors[0].new_empty(sum(bags) + 1, dtype=torch.int64),
        tensors[0].new_empty(weights, dtype=torch.float32),
    )
