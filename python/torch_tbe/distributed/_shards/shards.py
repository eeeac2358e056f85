"""What a rank holds of one group of tables, in memory or on SSD."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops import Batch
from ..._ops.exchange import ReceivedBatch
from ..._ranks import Ranks
from ..._tables.gradient import OutputGradient
from ..._tables.lookup import Lookup
from ..._tables.table_set import TableSet
from ...serving._source import TablePart
from .._planning.groups import Group
from .._planning.placements import Placement
from .pending import ShardsOfRanks


class LocalShard(NamedTuple):
    """A rank's part of a table, from ``local_shard``. The views hold until the next reshard.

    Args:
        rows, columns: Which part of the table it is.
        weights: A view of its weights; for an SSD table, a ``RowsView``.
        states: Likewise, each state by name.

    Shape:
        ``weights`` is ``[len(rows), len(columns)]``. A state is the same, or ``[len(rows)]``.

    Example:
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> shard = ShardedEmbeddingBags([Table("user", 1000, 16)]).local_shard("user")
        >>> shard.rows, shard.weights.shape
        (range(0, 1000), torch.Size([1000, 16]))
    """

    rows: range
    columns: range
    weights: Any
    states: dict[str, Any]


class BackwardNeeds(NamedTuple):
    """What a lookup's backward is to do. All ranks agree on it."""

    update: bool
    sample_weights_gradient: bool


class ShardLookup(NamedTuple):
    """One of a rank's lookups in one step, kept for its backward."""

    lookup: Lookup
    batch: Batch
    learning_rate: Tensor | list[float]

    def pool(self) -> Tensor:
        return self.lookup.pool(self.batch)

    def gradient(self, values: Tensor) -> OutputGradient:
        return OutputGradient(
            self.lookup.with_learning_rate(self.learning_rate), self.batch, values
        )


class Shards(abc.ABC):
    """Its ``TableSet`` has all of the group's tables, and stays the same through a reshard."""

    def __init__(
        self, group: Group, placements: list[Placement], ranks: Ranks, tables: TableSet
    ) -> None:
        self.group = group
        self.placements = placements  # of the group's tables; a reshard changes this very list
        self.ranks = ranks
        self.table_set = tables
        if (pending := tables.updater.pending) is not None and ranks.size > 1:
            pending.shards = ShardsOfRanks(ranks, placements)

    def begin_lookup(
        self,
        received: ReceivedBatch,
        output_size: int,
        *,
        is_weighted: bool,
        dtype: torch.dtype,
        needs: BackwardNeeds,
        is_training: bool,
    ) -> ShardLookup:
        """Its output is the flat sums of the bags that this rank has received."""
        tables = self.table_set
        buffers = tables.clock.tensors.buffers
        lookup = tables.begin_lookup(
            buffers, buffers, is_training=is_training, has_backward=any(needs), updates=needs.update
        ).with_features(received.feature_tables, dtype)
        weights, sizes = received.weights if is_weighted else None, received.batch_sizes.tolist()
        batch = Batch(
            received.indices, received.offsets, weights, sizes, output_shape=[output_size]
        )
        return ShardLookup(lookup, batch, lookup.remember_learning_rate())

    def accepts(self, gradient: OutputGradient) -> bool:
        """Whether the gradient trains anything. Raises if it would, but must not."""
        return not self.table_set.is_fused or self.table_set.updater.accepts(gradient)

    def has_gradient(self) -> bool:
        """The same on all ranks, even on one whose rows were not read."""
        pending = self.table_set.updater.pending
        return pending is not None and pending.exists()

    def defer_update(self, gradient: OutputGradient, of_replicas: bool) -> None:
        """Has the running backward pass end by using the gradient."""
        self.table_set.updater.defer_update(gradient)

    @abc.abstractmethod
    def local_shard(self, table: int) -> LocalShard | None: ...

    @abc.abstractmethod
    def part(self, table: int) -> TablePart:
        """What this rank gives to an export of the table."""

    @abc.abstractmethod
    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        """Sets those of the rows that this rank holds."""

    @abc.abstractmethod
    def entries(self, table: int) -> Mapping[str, Tensor]:
        """The table's weights and states, as they appear in a state dict."""

    @abc.abstractmethod
    def layout(self, table: int) -> str:
        """What a state dict must have been saved with."""
