"""The memory that the planner may fill, and its errors about what does not fit."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from torch import Tensor

from ..._config import checks
from .costs import numbers

KINDS = ("device", "host", "ssd")


@dataclass(frozen=True)
class RankMemory:
    """The bytes that tables may take on one rank. ``None`` is no limit.

    Args:
        device: On the module's device, be it a GPU or the CPU: shards in memory, and row caches.
        host: For the stores: all rows under ``BackendType.DRAM``, or else buffers and an index.
        ssd: For the rows of SSD tables.

    Example:
        >>> from torch_tbe.distributed import RankMemory, Table, make_plan
        >>> memory = [RankMemory(device=0), RankMemory(device=1 << 20)]
        >>> make_plan([Table("user", 1000, 16)], 2, memory=memory)["user"]
        TableWise(rank=1)
    """

    device: int | None = None
    host: int | None = None
    ssd: int | None = None


def read_limits(memory: object, world_size: int) -> Tensor:
    """A row for each rank, and a column for each kind."""
    if memory is None or isinstance(memory, RankMemory):
        return numbers([_read(memory or RankMemory(), "memory")]).repeat(world_size, 1)
    if not isinstance(memory, Sequence) or len(memory) != world_size:
        raise ValueError(
            f"memory is {memory!r}; allowed is a RankMemory, or one for each of {world_size} ranks"
        )
    return numbers([_read(each, f"memory[{rank}]") for rank, each in enumerate(memory)])


def _read(memory: object, label: str) -> list[float]:
    if not isinstance(memory, RankMemory):
        raise ValueError(f"{label} is {memory!r}, not a RankMemory")
    return [
        math.inf if size is None else checks.integer(size, f"{label}.{kind}", 0, 2**63)
        for kind, size in zip(KINDS, astuple(memory), strict=True)
    ]


def require_room(what: str, needed: Tensor, left: Tensor) -> None:
    """Both have a row for each rank, which begins with the kinds of memory."""
    for rank, kind in (needed[:, : len(KINDS)] > left).nonzero()[:1].tolist():
        size, room = (checks.format_bytes(math.ceil(each[rank, kind])) for each in (needed, left))
        raise ValueError(
            f"{what} does not fit: it needs {size} of {KINDS[kind]} memory on rank {rank}, which "
            f"has {room} left"
        )


def no_room_for(name: str, needed: Sequence[float], left: Tensor) -> ValueError:
    """For a table that fits in no number of equal shards. It names the scarcest kind."""
    kind = max(range(len(KINDS)), key=lambda k: needed[k] / (float(left[:, k].sum()) + 1))
    if left[:, kind].isinf().any():
        return ValueError(
            f"table {name!r} does not fit: no ranks have both host and ssd memory for it"
        )
    size, total, most = (
        checks.format_bytes(math.ceil(each))
        for each in (needed[kind], left[:, kind].sum(), left[:, kind].max())
    )
    return ValueError(
        f"table {name!r} does not fit, whole or in equal shards: it needs {size} of {KINDS[kind]} "
        f"memory, and what is left is {total} in all and at most {most} on a rank"
    )
