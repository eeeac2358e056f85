"""A rank's part of a group of tables whose rows all exist, with a tensor for each quantity."""

from collections.abc import Sequence

from torch import Tensor

from ..._config.optimizer import OptimizerConfig
from ..._config.quantity import WEIGHTS, Quantity
from ..._config.table import Table, rows_of
from ..._ranks import Ranks
from ..._storage.protocol import ArrayStorage
from ...serving._source import TablePart
from .._planning.placements import (
    Box,
    Placement,
    Replicated,
    TableWise,
    boxes,
    column_blocks,
    column_shards,
)
from .._values import ShardedValues
from .shards import LocalShard, Shards


class ArrayShards(Shards):
    storage: ArrayStorage

    def box(self, table: int, placement: Placement | None = None) -> Box:
        """This rank's part, under ``placement`` or as it is now."""
        return own_box(self.group.tables[table], placement or self.placements[table], self.ranks)

    def _views(self, table: int) -> list[Tensor]:
        return [self.storage.view(table, quantity) for quantity in self.storage.quantities]

    def local_shard(self, table: int) -> LocalShard | None:
        if (pending := self.table_set.updater.pending) is not None:
            pending.follow_changes()  # a shard may show it as its grad
        box, (weights, *states) = self.box(table), self._views(table)
        names = [state.name for state in self.storage.quantities[1:]]
        shard = LocalShard(*box, weights, dict(zip(names, states, strict=True)))
        return shard if box.rows else None

    def part(self, table: int) -> TablePart:
        placement = self.placements[table]
        if isinstance(placement, Replicated):
            placement = TableWise(0)
        held = boxes(self.group.tables[table], placement, self.ranks.size)
        return TablePart(self.table_set, table, self.ranks.rank, boxes=held)

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        rows, columns = self.box(table)
        is_own = (ids >= rows.start) & (ids < rows.stop)
        own = vectors[is_own, columns.start : columns.stop]
        self.table_set.set_weights(table, ids[is_own] - rows.start, own)

    def entries(self, table: int) -> dict[str, ShardedValues]:
        config, box = self.group.tables[table], self.box(table)
        blocks = column_blocks(config.dim, column_shards(self.placements[table]))
        result = {}
        for quantity, local in zip(self.storage.quantities, self._views(table), strict=True):
            shape: Sequence[int]
            if not quantity.per_row:
                shape, corner = (rows_of(config), config.dim), [box.rows.start, box.columns.start]
            elif len(blocks) == 1:
                shape, corner = (rows_of(config),), [box.rows.start]
            else:
                shape, local = (rows_of(config), len(blocks)), local[:, None]
                corner = [0, blocks.index(box.columns) if box.rows else 0]
            key = key_of(quantity)
            values = result[key] = ShardedValues(shape, local.detach(), corner)
            values.shards, values.origin = self, (id(self), table, key)
            values.summarises = (box.columns, config.dim) if quantity.per_row else None
        return result

    def layout(self, table: int) -> str:
        return describe_rule(self.table_set.options.config)


def key_of(quantity: Quantity) -> str:
    """In a state dict. The weights have TorchRec's."""
    return "weight" if quantity.name == WEIGHTS else quantity.name


def own_box(table: Table, placement: Placement, ranks: Ranks) -> Box:
    return boxes(table, placement, ranks.size).get(ranks.rank, Box(range(0), range(table.dim)))


def describe_rule(config: OptimizerConfig) -> str:
    return " ".join([config.type.value, *(state.name for state in config.states)])
