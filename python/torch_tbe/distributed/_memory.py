"""Shards in memory. Each has tensors of its own, so that it can stay while others move."""

import zlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _checks
from .._autograd import sample_weights_gradient
from .._backward_pass import leave_for_the_end
from .._enums import BoundsCheckMode
from .._gradient import OutputGradient, merge
from .._layout import Quantity, allocate, description
from .._lookup import Lookup
from .._optimizer import OptimizerConfig
from .._tables import Tables
from .._uncompiled import uncompiled
from . import _gradients
from ._pending import PendingGradient
from ._placements import (
    Box,
    Placement,
    Replicated,
    boxes,
    column_blocks,
    column_shards,
    overlap,
    within,
)
from ._ranks import Ranks
from ._shards import Backward, LocalShard, Request, Wanted
from ._state_dict import key_of
from ._table import Group, Table, initial_range, spec_of
from ._values import ShardedValues

_ELEMENTS_PER_SEED = 1 << 18  # changing it changes every table's initial values


class MemoryShards(Tables[Tensor]):
    """A table of which the rank holds nothing has no rows here, so positions agree on all ranks."""

    def __init__(self, group: Group, placements: list[Placement], ranks: Ranks, seed: int) -> None:
        options = group.options._replace(
            feature_table_map=group.feature_table_map,
            table_names=group.names,
            output_dtype=torch.float32,
            bounds_check_mode=BoundsCheckMode.NONE,
            max_gradient=None,
        )
        super().__init__([spec_of(0, table.dim) for table in group.tables], options, ranks.device)
        self.seed.fill_(seed)
        self.group = group
        self.ranks = ranks
        self.pending = None if self._is_fused else PendingGradient(ranks)
        self._buffer_names = []
        self.placements = placements
        self.tensors = [self.allocate(t, self.box(t)) for t in range(len(placements))]
        for table, (weights, *states) in enumerate(self.tensors):
            _initialise(weights, group.tables[table], self.box(table), seed)
            for state, quantity in zip(states, self._config.states, strict=True):
                state.fill_(quantity.initial_value)
        self._describe()

    @property
    def module(self) -> "MemoryShards":
        return self

    def box(self, table: int, placement: Placement | None = None) -> Box:
        """This rank's part, under ``placement`` or as it is now."""
        config = self.group.tables[table]
        held = boxes(config, placement or self.placements[table], self.ranks.size)
        return held.get(self.ranks.rank, Box(range(0), range(config.dim)))

    @torch.inference_mode(False)  # or the shards could not be written outside it
    def allocate(self, table: int, box: Box, first_quantity: int = 0) -> list[Tensor]:
        spec, name = spec_of(len(box.rows), len(box.columns)), self.group.tables[table].name
        return [
            allocate(f"{q.name} of table {name!r}", q.shape(spec), q.dtype, self.ranks.device)
            for q in self._quantities[first_quantity:]
        ]

    def replace(self, placements: list[Placement], tensors: dict[int, list[Tensor]]) -> None:
        self.placements = placements
        self.tensors = [tensors.get(table, old) for table, old in enumerate(self.tensors)]
        self._describe()

    def adopt_rule(self, config: OptimizerConfig) -> None:
        """Gives unfused tables an optimizer's states, which from now on move with their rows."""
        self._config = config
        self._quantities = [self._weights, *config.states]
        self.group.options = self.group.options._replace(config=config)
        for table, tensors in enumerate(self.tensors):
            states = zip(self.allocate(table, self.box(table), 1), config.states, strict=True)
            tensors[1:] = [state.fill_(quantity.initial_value) for state, quantity in states]
        self._describe()

    def _describe(self) -> None:
        shapes = [tensors[0].shape for tensors in self.tensors]
        self._embedding_specs = [spec_of(rows, dim, self.ranks.device) for rows, dim in shapes]
        self._flat_tensors = [tensor for tensors in self.tensors for tensor in tensors]
        self._replicas = [t for t, at in enumerate(self.placements) if isinstance(at, Replicated)]
        count, rows = len(self._quantities), []
        for table, spec in enumerate(self.embedding_specs):
            rows.append([spec.rows, spec.dim, table in self._trainable])
            for position, quantity in enumerate(self._quantities):
                rows[-1] += [table * count + position, 0, quantity.width(spec)]
        self._tables = description(rows)

    def _views(self, quantity: Quantity) -> list[Tensor]:
        position = self._quantities.index(quantity)
        return [tensors[position] for tensors in self.tensors]

    def _describe_memory(self) -> str:
        return f"the shards of rank {self.ranks.rank}"

    def _store_learning_rate(self, lr: float) -> None:
        # A new tensor, so that a lookup that awaits its backward keeps its rate.
        self.learning_rate_tensor = torch.empty_like(self.learning_rate_tensor)
        super()._store_learning_rate(lr)

    def set_learning_rate(self, lr: float) -> None:
        """Without the warning for unfused tables, whose optimizer keeps its rate here."""
        self._store_learning_rate(_checks.non_negative(lr, "learning_rate"))

    def _current_lookup(self) -> Lookup:
        return self._lookup(self.iter, self.iter, None)._replace(buffers=self._flat_tensors)

    def look_up(self, request: Request, wanted: Wanted) -> tuple[Tensor, Backward]:
        # Each rank's bags of each feature are a feature here, so that nothing needs reordering.
        bag_counts = request.bag_counts.flatten()
        used = bag_counts.nonzero()[:, 0]
        if len(used) == 0:  # the ops need a feature, and an update must still count
            used = used.new_zeros(1)
        lookup = self._current_lookup()._replace(
            feature_tables=self._feature_tables[used % len(self._feature_tables)],
            batch_sizes=bag_counts[used].tolist(),
            output_shape=[request.output_size],
        )

        def backward(values: Tensor, trains: bool) -> Tensor | None:
            batch = request.ids, request.offsets, request.sample_weights
            gradient = OutputGradient(lookup, *batch, values)
            if wanted.update and trains and (not self._is_fused or self._updater.accepts(gradient)):
                finish = partial(self._absorb, request.is_for_replicas)
                leave_for_the_end((self, request.is_for_replicas), finish, gradient)
            return sample_weights_gradient(gradient) if wanted.sample_weights_gradient else None

        return lookup.run(request.ids, request.offsets, request.sample_weights), backward

    def _absorb(self, is_for_replicas: bool, gradients: list[OutputGradient]) -> None:
        gradient, weights = merge(gradients), self._views(self._weights)
        if (tables := self._updater.still_trainable(gradient.lookup.tables)) is None:
            return
        lookup = gradient.lookup._replace(tables=tables)
        gradient = gradient._replace(lookup=lookup)
        if is_for_replicas:
            if len(self._replicas) < len(self.tensors):  # the shards' update follows, and counts
                lookup = lookup._replace(step=lookup.step.clone())
            sums = _gradients.of_tables(gradient, self._replicas, weights)
            gradient = _gradients.gather(lookup, sums, self.ranks)
        if self.pending is None:
            self._updater.update(gradient)
            return
        used = [t for t in gradient.lookup.feature_tables.unique().tolist() if t < len(weights)]
        self.pending.add(weights, _gradients.of_tables(gradient, used, weights), self._replicas)

    def has_gradient(self) -> bool:
        """On any rank."""
        return self.pending is not None and self.pending.exists()

    @uncompiled
    def apply_gradient(self) -> None:
        """One update with all that the backward passes have left, which it uses up."""
        if self.pending is not None and self.pending.exists():
            sums = self.pending.sums(self._views(self._weights))
            self._updater.update(_gradients.of_sums(self._current_lookup(), sums))
            self.pending.drop()

    def drop_gradient(self) -> None:
        if self.pending is not None:
            self.pending.drop()

    def local_shard(self, table: int) -> LocalShard | None:
        self.has_gradient()  # drops one that has been zeroed
        box, (weights, *states) = self.box(table), self.tensors[table]
        names = [state.name for state in self._config.states]
        shard = LocalShard(*box, weights, dict(zip(names, states, strict=True)))
        return shard if box.rows else None

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        (rows, columns), weights = self.box(table), self.tensors[table][0]
        is_own = (ids >= rows.start) & (ids < rows.stop)
        own = vectors[is_own, columns.start : columns.stop]
        places = (ids[is_own] - rows.start).to(weights.device)
        weights[places] = own.to(weights)
        if self._config.decays_globally:  # new vectors owe no decay
            self.tensors[table][-1][places] = 0

    def entries(self, table: int) -> dict[str, ShardedValues]:
        config, box = self.group.tables[table], self.box(table)
        blocks = column_blocks(config.dim, column_shards(self.placements[table]))
        result = {}
        for quantity, local in zip(self._quantities, self.tensors[table], strict=True):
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
        return describe_rule(self._config)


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
