"""Entries of a sharded state dict: tensors that ``torch.distributed.checkpoint`` can reshard.

Saved dicts name ``ShardedValues`` by the path of this file, so it must stay here.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._torch_internals import make_wrapper_subclass, no_torch_function
from ..optim._base import require_like
from ._planning.placements import column_blocks, overlap

# The most bytes that a reshard, a checkpoint or a load handles at once.
PIECE_BYTES = 64 << 20


class HeapTrimmer:
    """For a loop that allocates and frees pieces of rows.

    The C library often fails to use a freed piece for the next one, so without trimming the process
    would grow by all the rows that pass through.
    """

    def __init__(self) -> None:
        self._bytes = 0

    def count(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= PIECE_BYTES // 2:
            self._bytes = 0
            _native.trim_heap()


class Placeholder(Tensor):
    """Has the shape of a whole table's values, but not the values."""

    shards: Any = None  # the Shards whose state dict has this entry

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(
            f"{func} is not supported on an entry of a sharded state dict; save it with "
            "save_checkpoint(), or look at its rows with local_shard()"
        )

    def detach(self) -> Any:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype})"

    def write_items(self, fqn: str, chunks: Sequence[Any]) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in chunks
        ]

    def chunks(self, corner: Sequence[int], shape: Sequence[int]) -> list[Any]:
        """Cuts a box by rows, since a rank that loads part of a chunk reads all of it."""
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        size = self.rows_per_chunk(shape)
        return [
            ChunkStorageMetadata(
                torch.Size([corner[0] + first, *corner[1:]]),
                torch.Size([min(size, shape[0] - first), *shape[1:]]),
            )
            for first in range(0, shape[0], size)
        ]

    def rows_per_chunk(self, shape: Sequence[int]) -> int:
        return max(PIECE_BYTES // (math.prod(shape[1:]) * self.dtype.itemsize), 1)


class ShardedValues(Placeholder):
    """A table's weights or one state, of which this rank has ``local``, beginning at ``corner``."""

    local: Tensor
    corner: list[int]
    origin: object = None  # equal for entries that are views of the same values
    summarises: tuple[range, int] | None = None  # Set for a per-row state: its columns and the dim.

    def __new__(cls, shape: Sequence[int], local: Tensor, corner: list[int]) -> "ShardedValues":
        self = make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        self.local, self.corner = local, corner
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return ShardedValues, (list(self.shape), self.local, self.corner)

    def __deepcopy__(self, memo: object) -> "ShardedValues":
        return ShardedValues(self.shape, self.local.clone(), self.corner)

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        return self.write_items(fqn, self.__create_chunk_list__())

    def __create_chunk_list__(self) -> list[Any]:
        return self.chunks(self.corner, self.local.shape)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        first = index.offset[0] - self.corner[0]
        return self.local[first : first + self.rows_per_chunk(self.local.shape)]

    def _is_from_other_column_shards(self, saved: Any) -> bool:
        if self.summarises is None or type(saved) is not Tensor or saved.dtype != self.dtype:
            return False
        has_same_rows = saved.dim() == 2 and len(saved) == len(self)
        return (
            has_same_rows and saved.shape != self.shape and 1 < saved.shape[1] <= self.summarises[1]
        )

    def from_column_shards(self, saved: Tensor) -> Tensor:
        """What a per-row state is to become, from its rows with a column for each saved shard."""
        assert self.summarises is not None
        columns, dim = self.summarises
        widths = [len(overlap(block, columns)) for block in column_blocks(dim, saved.shape[1])]
        taken = [block for block, width in enumerate(widths) if width]
        merged = merge_column_shards(saved[:, taken], [widths[block] for block in taken])
        return merged.view_as(self.local)

    def part_of(self, label: str, saved: Any) -> Tensor:
        """What ``local`` is to become, from an entry like this one or from a whole tensor."""
        if self._is_from_other_column_shards(saved):
            rows = saved[self.corner[0] : self.corner[0] + len(self.local)]
            return self.from_column_shards(rows)
        require_like(label, self, saved)
        if len(self.local) == 0:
            return self.local
        is_sharded = isinstance(saved, ShardedValues)
        part: Tensor = saved.local if is_sharded else saved
        for axis, size in enumerate(self.local.shape):
            first = self.corner[axis] - (saved.corner[axis] if is_sharded else 0)
            if not 0 <= first <= part.shape[axis] - size:
                raise ValueError(
                    f"{label} is of another rank or plan: the ranks' dicts lack some rows, or "
                    "column-wise shards differ; gather_state_dict() or a checkpoint moves those"
                )
            part = part.narrow(axis, first, size)
        return part


torch.serialization.add_safe_globals([ShardedValues])


def merge_column_shards(states: Tensor, widths: Sequence[int]) -> Tensor:
    """A per-row state for some columns, from that of each shard which had ``widths`` of them.

    Such a state is a mean over the columns, or a step on which the shards agree.
    """
    if not states.is_floating_point():
        return states.amax(1)
    shares = torch.tensor(widths, dtype=torch.float32, device=states.device) / sum(widths)
    return (states * shares).sum(1)
