"""What a rank holds of one group of tables, in memory or on SSD."""

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._ops import Batch
from ..._tables.gradient import OutputGradient
from ..._tables.lookup import Lookup
from ..._tables.table_set import TableSet
from .._exchange.input_dist import ReceivedBatch
from .._planning.groups import Group
from .._planning.placements import Placement
from .._ranks import Ranks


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


# Takes the gradient of the sums, and whether this backward pass trains the tables. Returns the
# gradient of the per-sample weights, if that is needed.
Backward = Callable[[Tensor, bool], Tensor | None]


class Shards(abc.ABC):
    """Its ``TableSet`` has all of the group's tables, and stays the same through a reshard."""

    def __init__(
        self, group: Group, placements: list[Placement], ranks: Ranks, tables: TableSet
    ) -> None:
        self.group = group
        self.placements = placements  # of the group's tables; a reshard changes this very list
        self.ranks = ranks
        self.table_set = tables

    def look_up(
        self, received: ReceivedBatch, needs: BackwardNeeds, is_training: bool
    ) -> tuple[Tensor, Backward]:
        """The flat FP32 sums, in the order of the bags. All ranks call this, and its backward."""
        tables = self.table_set
        buffers = tables.clock.tensors.buffers
        with self._failing_together():
            lookup = tables.begin_lookup(
                buffers,
                buffers,
                is_training=is_training,
                has_backward=any(needs),
                updates=needs.update,
            )
            lookup, bag_counts = self._choose_features(lookup, received.bag_counts.flatten())
            bags = received.ids, received.offsets, received.sample_weights, bag_counts
            batch = Batch(*bags, output_shape=[sum(received.output_sizes)])
            rate, sums = lookup.remember_learning_rate(), lookup.pool(batch)

        def backward(values: Tensor, trains: bool) -> Tensor | None:
            gradient, result = OutputGradient(lookup.with_learning_rate(rate), batch, values), None
            if needs.sample_weights_gradient:
                with self._failing_together():
                    result = gradient.of_sample_weights()
            if (
                needs.update
                and trains
                and (not tables.is_fused or tables.updater.accepts(gradient))
            ):
                with self._failing_together():
                    gradient.fetch_rows()
                of_replicas = received.is_for_replicas
                tables.updater.defer(gradient, of_replicas, partial(self._train, of_replicas))
            return result

        return sums, backward

    def _failing_together(self) -> AbstractContextManager[None]:
        """Goes round work that can fail on one rank alone. To agree on that costs a collective."""
        return nullcontext()

    def _choose_features(self, lookup: Lookup, bag_counts: Tensor) -> tuple[Lookup, list[int]]:
        """``bag_counts`` has an entry for each rank and feature."""
        return lookup, bag_counts.tolist()

    def _train(self, of_replicas: bool, gradients: list[OutputGradient]) -> None:
        """Called at the end of a backward pass."""
        self.table_set.updater.update(gradients)

    @abc.abstractmethod
    def local_shard(self, table: int) -> LocalShard | None: ...

    @abc.abstractmethod
    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        """Sets those of the rows that this rank holds."""

    @abc.abstractmethod
    def entries(self, table: int) -> Mapping[str, Tensor]:
        """The table's weights and states, as they appear in a state dict."""

    @abc.abstractmethod
    def layout(self, table: int) -> str:
        """What a state dict must have been saved with."""
