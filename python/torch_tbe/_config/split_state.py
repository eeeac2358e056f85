"""Where each table's slice of one quantity lies."""

from collections.abc import Sequence
from dataclasses import dataclass

from .enums import EmbeddingLocation

BUFFER_SUFFIXES = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.HOST: "host",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
}


@dataclass(frozen=True)
class SplitState:
    """How the weights of all tables, or one of their states, lie in three flat buffers.

    Args:
        dev_size: The elements of the buffer for ``DEVICE`` tables.
        host_size: Those for ``HOST`` tables.
        uvm_size: Those for ``MANAGED`` and ``MANAGED_CACHING`` tables.
        placements: Each table's location, which names its buffer.
        offsets: Each table's first element in that buffer.

    Example:
        >>> from torch_tbe import TableBatchedEmbeddingBags
        >>> weights = TableBatchedEmbeddingBags([(10, 4), (5, 2)]).split_states()["weights"]
        >>> weights.dev_size, weights.offsets
        (50, [0, 40])
    """

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def split(sizes: Sequence[int], placements: Sequence[EmbeddingLocation]) -> SplitState:
    """Lays slices of the given sizes end to end, each in the buffer of its placement."""
    ends = dict.fromkeys(BUFFER_SUFFIXES.values(), 0)
    offsets = []
    for size, placement in zip(sizes, placements, strict=True):
        offsets.append(ends[BUFFER_SUFFIXES[placement]])
        ends[BUFFER_SUFFIXES[placement]] += size
    return SplitState(ends["dev"], ends["host"], ends["uvm"], list(placements), offsets)
