"""The ops that pack and unpack the messages of a sharded step. src/core/buckets.h has the terms.

No graph is traced through them, so they have no fakes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_internals import without_python_wrapper
from .library import find_op

_BUCKETIZE = without_python_wrapper(find_op("_tbe::bucketize"))
_PACK_IDS = without_python_wrapper(find_op("_tbe::pack_ids"))
_UNPACK_IDS = without_python_wrapper(find_op("_tbe::unpack_ids"))
_UNPACK_OUTPUTS = without_python_wrapper(find_op("_tbe::unpack_outputs"))
_PACK_GRADIENTS = without_python_wrapper(find_op("_tbe::pack_gradients"))
_UNPACK_WEIGHT_GRADIENTS = without_python_wrapper(find_op("_tbe::unpack_weight_gradients"))
_NEW_MESSAGE = without_python_wrapper(find_op("_tbe::new_message"))

NOT_REPLICATED = -1
NO_BLOCK = -1


class FeatureSharding(NamedTuple):
    """A row of the matrix ``features``."""

    rows: int
    dim: int
    pooling: int
    shards: int
    splits_rows: bool  # otherwise every shard has all rows, and some of the columns
    is_hashed: bool  # otherwise row-wise shards have equal blocks of rows
    replica: int = NOT_REPLICATED  # its table's number among the replicated ones


class Route(NamedTuple):
    """A row of the matrix ``routes``: one shard of one feature. The rows are in sorted order."""

    rank: int
    lookup: int  # which of that rank's lookups serves it
    table: int  # within that lookup
    feature: int
    shard: int
    first_column: int
    width: int


class RoutedBatch(NamedTuple):
    """What the ops after ``bucketize`` begin with. Its tensors are on the host."""

    features: Tensor
    routes: Tensor
    world: list[int]  # this rank, the number of ranks, and that of lookups
    bucket_sizes: Tensor


class Buckets(NamedTuple):
    # The faults; each replicated table's distinct rows; and then each bucket's parts and ids.
    counts: Tensor
    offsets: Tensor  # the batch's, repaired
    ids: Tensor
    parts: Tensor
    weights: Tensor  # in the order of ``ids``; empty if there are none

    @property
    def places(self) -> Tensor:
        """For each id of the batch, its position in ``ids``; ``len(ids)`` if it is in no bag."""
        return self.parts[3]


class ReceivedBatch(NamedTuple):
    """What one of this rank's lookups is to sum. The sums for this rank itself come last."""

    indices: Tensor
    offsets: Tensor
    weights: Tensor
    feature_tables: Tensor
    batch_sizes: Tensor


class Traffic(NamedTuple):
    """Numbers of elements, for each lookup and rank."""

    sums_made: list[list[int]]
    sums_asked: list[list[int]]
    ids_received: list[list[int]]
    ids_sent: list[list[int]]


class BlockPlaces(NamedTuple):
    """Where the block of each lookup and rank begins: in that lookup's ``own``, or ``message``."""

    message: Tensor
    own: Sequence[Tensor]
    starts: list[int]


def bucketize(
    features: Tensor,
    indices: Tensor,
    offsets: Tensor,
    *,
    weights: Tensor | None = None,
    bag_counts: Sequence[int] = (),
    id_type: torch.dtype = torch.int64,
    gives_places: bool = False,
) -> Buckets:
    """Repairs a batch, and sorts its ids by feature and row-wise shard."""
    return Buckets(
        *_BUCKETIZE(features, indices, offsets, weights, bag_counts, id_type, gives_places)
    )


def pack_ids(
    batch: RoutedBatch, header: Tensor, buckets: Buckets, weights: Tensor | None
) -> tuple[Tensor, list[int], list[int]]:
    """The message, and its length to and from each rank.

    ``header`` has a row from each rank, which ends with the sizes of the buckets that it sends.
    """
    message, sent, received = _PACK_IDS(*batch, header, buckets.ids, buckets.parts, weights)
    return message, sent, received


def unpack_ids(
    batch: RoutedBatch, header: Tensor, buckets: Buckets, weights: Tensor | None, message: Tensor
) -> tuple[list[ReceivedBatch], Traffic]:
    tensors, traffic = _UNPACK_IDS(*batch, header, buckets.ids, buckets.parts, weights, message)
    step = len(ReceivedBatch._fields)
    batches = [ReceivedBatch(*tensors[i : i + step]) for i in range(0, len(tensors), step)]
    return batches, Traffic(*traffic.tolist())


def unpack_outputs(
    batch: RoutedBatch,
    bag_counts: list[int],
    buckets: Buckets,
    sums: BlockPlaces,
    *,
    is_flat: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The pooled output, and then each sequence."""
    outputs: list[Tensor] = _UNPACK_OUTPUTS(
        *batch, bag_counts, buckets.offsets, buckets.parts, *sums, is_flat, dtype
    )
    return outputs


def pack_gradients(
    batch: RoutedBatch,
    bag_counts: list[int],
    buckets: Buckets,
    target: BlockPlaces,
    gradients: Sequence[Tensor],
    *,
    factor: float,
    max_gradients: Sequence[float],
) -> None:
    """The gradient of ``unpack_outputs``, times ``factor`` and then clipped feature by feature."""
    arrays = buckets.offsets, buckets.parts
    _PACK_GRADIENTS(*batch, bag_counts, *arrays, *target, gradients, factor, max_gradients)


def unpack_weight_gradients(batch: RoutedBatch, source: BlockPlaces, result: Tensor) -> None:
    """``result`` has a row for each column-wise shard, and a column for each of the ``places``."""
    _UNPACK_WEIGHT_GRADIENTS(*batch, *source, result)


def new_message(like: Tensor, elements: int) -> Tensor:
    """Uninitialised. On the host a large one is recycled, since fresh pages cost as a copy does."""
    message: Tensor = _NEW_MESSAGE(like, elements)
    return message
