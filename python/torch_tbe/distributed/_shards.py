"""What a rank holds of one group of tables, in memory or on SSD."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._tables import Tables
from ._placements import Placement
from ._table import Group

# The most bytes that a reshard, a checkpoint or a load handles at once.
PIECE_BYTES = 64 << 20


class LocalShard(NamedTuple):
    """A rank's part of a table. The views hold until the next reshard."""

    rows: range
    columns: range
    weights: Any
    states: dict[str, Any]


class Request(NamedTuple):
    """The bags that a rank is to sum: rank after rank, and in each feature after feature."""

    bag_counts: Tensor  # [ranks, the group's features], on the host
    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    output_size: int
    is_for_replicas: bool


class Wanted(NamedTuple):
    """What backward is to do. All ranks agree on it."""

    update: bool
    sample_weights_gradient: bool


# Takes the gradient of the sums, and whether this backward pass trains the tables. Returns the
# gradient of the per-sample weights, if it is wanted.
Backward = Callable[[Tensor, bool], Tensor | None]


class Shards(Protocol):
    group: Group
    placements: list[Placement]  # of the group's tables

    @property
    def module(self) -> Tables[Any]:
        """Has the step, the hyper-parameters and all of the group's tables. A reshard keeps it."""

    def look_up(self, request: Request, wanted: Wanted) -> tuple[Tensor, Backward]:
        """The flat FP32 sums, in the order of the request. All ranks call it, and its backward."""

    def local_shard(self, table: int) -> LocalShard | None: ...

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        """Sets those of the rows that this rank holds."""

    def entries(self, table: int) -> Mapping[str, Tensor]:
        """The table's weights and states, as they appear in a state dict."""

    def layout(self, table: int) -> str:
        """What a state dict must have been saved with."""
