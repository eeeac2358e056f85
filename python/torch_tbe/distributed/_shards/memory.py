"""A rank's shards of a group of tables in memory."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._config.optimizer import OptimizerConfig
from ..._config.quantity import WEIGHTS, Quantity
from ..._config.specs import TableSpec
from ..._config.table import Table, initial_range
from ..._ops import RowGradients
from ..._storage.clock import Clock
from ..._storage.module_tensors import ModuleTensors
from ..._tables.gradient import OutputGradient, merge
from ..._tables.table_set import TableSet
from ..._torch_internals import uncompiled
from .._planning.groups import Group
from .._planning.placements import (
    Box,
    Placement,
    Replicated,
    boxes,
    column_blocks,
    column_shards,
    overlap,
    within,
)
from .._ranks import Ranks
from .._values import ShardedValues
from .pending import PendingGradient
from .shard_storage import ShardStorage
from .shards import LocalShard, Shards

_ELEMENTS_PER_SEED = 1 << 18  # changing it changes every table's initial values


class MemoryShards(Shards):
    def __init__(self, group: Group, placements: list[Placement], ranks: Ranks, seed: int) -> None:
        options = group.options_of_shards()
        clock = Clock(ModuleTensors({}, {}), options.learning_rate, ranks.device)
        clock.seed.fill_(seed)
        own = [_own_box(*pair, ranks) for pair in zip(group.tables, placements, strict=True)]
        specs = [TableSpec(len(box.rows), len(box.columns)) for box in own]
        self.storage = ShardStorage(specs, group.names, options.quantities, ranks.device)
        for (weights, *_), table, box in zip(self.storage.tensors, group.tables, own, strict=True):
            _initialise(weights, table, box, seed)
        super().__init__(group, placements, ranks, TableSet(options, self.storage, clock))
        self.pending = None if self.table_set.is_fused else PendingGradient(ranks)

    def box(self, table: int, placement: Placement | None = None) -> Box:
        """This rank's part, under ``placement`` or as it is now."""
        return _own_box(self.group.tables[table], placement or self.placements[table], self.ranks)

    def replace(self, placements: list[Placement], tensors: Mapping[int, list[Tensor]]) -> None:
        self.placements[:] = placements
        self.storage.replace(tensors)
        self.table_set.describe()

    def adopt_rule(self, config: OptimizerConfig, learning_rate: float | None) -> None:
        """Gives unfused tables an optimizer's states, which from now on move with their rows."""
        self.storage.set_quantities([self.group.options.weights, *config.states])
        self.group.options = replace(self.group.options, config=config)
        self.table_set.change(config=config)
        self.table_set.clock.start_at(learning_rate)
        self.table_set.describe()

    def defer_update(self, gradient: OutputGradient, of_replicas: bool) -> None:
        if self.pending is None and not of_replicas:
            super().defer_update(gradient, of_replicas)
        else:
            self.table_set.updater.defer(gradient, of_replicas, self._train)

    def _train(self, gradients: list[OutputGradient]) -> None:
        """For unfused tables, and for replicas."""
        updater, gradient = self.table_set.updater, merge(gradients)
        if (layout := updater.still_trainable(gradient.lookup.layout)) is None:
            return
        lookup, replicas = gradient.lookup._replace(layout=layout), self._replicated_tables()
        if self.pending is not None:
            weights = self.storage.arrays(self.group.options.weights)
            self.pending.add(weights, self._by_row(gradient._replace(lookup=lookup)), replicas)
            return
        if len(replicas) < len(self.placements):
            # The update of the group's other tables follows, and that one counts the step.
            lookup = lookup._replace(step=lookup.step.clone())
        updater.update([gradient._replace(lookup=lookup)])

    def _by_row(self, gradient: OutputGradient) -> RowGradients:
        """A merged gradient may list the tables a second time, as frozen ones without rows."""
        sums = gradient.by_row()
        return sums._replace(counts=sums.counts[: len(self.placements)])

    def _replicated_tables(self) -> set[int]:
        return {table for table, at in enumerate(self.placements) if isinstance(at, Replicated)}

    def has_gradient(self) -> bool:
        """On any rank."""
        return self.pending is not None and self.pending.exists()

    @uncompiled
    def apply_gradient(self) -> None:
        """One update with all that the backward passes have left, which it uses up."""
        if self.pending is not None and self.pending.exists():
            tables, buffers = self.table_set, self.table_set.clock.tensors.buffers
            sums = self.pending.sums(self.storage.arrays(self.group.options.weights))
            lookup = tables.begin_lookup(buffers, buffers, is_training=True)
            tables.updater.update([OutputGradient.of_rows(lookup, range(len(sums.counts)), sums)])
            self.pending.drop()

    def drop_gradient(self) -> None:
        if self.pending is not None:
            self.pending.drop()

    def local_shard(self, table: int) -> LocalShard | None:
        self.has_gradient()  # drops one that has been zeroed
        box, (weights, *states) = self.box(table), self.storage.tensors[table]
        names = [state.name for state in self.storage.quantities[1:]]
        shard = LocalShard(*box, weights, dict(zip(names, states, strict=True)))
        return shard if box.rows else None

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        rows, columns = self.box(table)
        is_own = (ids >= rows.start) & (ids < rows.stop)
        own = vectors[is_own, columns.start : columns.stop]
        self.table_set.set_weights(table, ids[is_own] - rows.start, own)

    def entries(self, table: int) -> dict[str, ShardedValues]:
        config, box = self.group.tables[table], self.box(table)
        blocks = column_blocks(config.dim, column_shards(self.placements[table]))
        result = {}
        for quantity, local in zip(
            self.storage.quantities, self.storage.tensors[table], strict=True
        ):
            shape: Sequence[int]
            if not quantity.per_row:
                shape, corner = (config.rows, config.dim), [box.rows.start, box.columns.start]
            elif len(blocks) == 1:
                shape, corner = (config.rows,), [box.rows.start]
            else:
                shape, local = (config.rows, len(blocks)), local[:, None]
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


def _own_box(table: Table, placement: Placement, ranks: Ranks) -> Box:
    return boxes(table, placement, ranks.size).get(ranks.rank, Box(range(0), range(table.dim)))


def describe_rule(config: OptimizerConfig) -> str:
    return " ".join([config.type.value, *(state.name for state in config.states)])


def _initialise(weights: Tensor, table: Table, box: Box, seed: int) -> None:
    """Every block of rows has a seed of its own, so its values do not depend on who holds it."""
    if not box.rows:
        return
    size = max(_ELEMENTS_PER_SEED // table.dim, 1)
    first_seed = zlib.crc32(f"{seed} {table.name}".encode())
    generator, values = torch.Generator(), torch.empty(0, dtype=torch.float32, device="cpu")
    for block in range(box.rows.start // size, (box.rows.stop - 1) // size + 1):
        rows = range(table.rows)[block * size : (block + 1) * size]
        generator.manual_seed(first_seed + block)
        values.resize_(len(rows), table.dim).uniform_(*initial_range(table), generator=generator)
        own = overlap(rows, box.rows)
        columns = within(box.columns, range(table.dim))
        weights[within(own, box.rows)] = values[within(own, rows), columns]
