"""A rank's shards of a group of tables in memory."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from ..._config.optimizer import OptimizerConfig
from ..._config.specs import TableSpec
from ..._ranks import Ranks
from ..._storage.clock import Clock
from ..._storage.module_tensors import ModuleTensors
from ..._tables import parameters
from ..._tables.gradient import OutputGradient, merge
from ..._tables.table_set import TableSet
from .._planning.groups import Group
from .._planning.placements import Placement, Replicated
from .arrays import ArrayShards, own_box
from .first_weights import initialise
from .pending import SparseShardGradients
from .shard_storage import ShardStorage


class MemoryShards(ArrayShards):
    storage: ShardStorage

    def __init__(self, group: Group, placements: list[Placement], ranks: Ranks, seed: int) -> None:
        options = group.options_of_shards()
        clock = Clock(ModuleTensors({}, {}), options, ranks.device)
        clock.seed.fill_(seed)
        own = [own_box(*pair, ranks) for pair in zip(group.tables, placements, strict=True)]
        specs = [TableSpec(len(box.rows), len(box.columns)) for box in own]
        self.storage = ShardStorage(specs, group.names, options.quantities, ranks.device)
        for (weights, *_), table, box in zip(self.storage.tensors, group.tables, own, strict=True):
            initialise(weights, table, box, seed)
        tables = TableSet(options, self.storage, clock)
        if not tables.is_fused:
            tables.leave_gradients_in(SparseShardGradients(), parameters.SHARDED_GRADIENT)
        super().__init__(group, placements, ranks, tables)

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
        updater = self.table_set.updater
        if not self.table_set.is_fused:
            updater.defer(gradient, of_replicas, self._leave_sparse_gradient)
        elif of_replicas:
            use = self._update_replicas if updater.pending is None else updater.leave_pending
            updater.defer(gradient, of_replicas, use)
        else:
            super().defer_update(gradient, of_replicas)

    def _leave_sparse_gradient(self, gradients: list[OutputGradient]) -> None:
        updater = self.table_set.updater
        assert isinstance(updater.pending, SparseShardGradients)
        if updater.still_trainable(gradients[0].lookup.layout) is not None:
            updater.leave_pending(gradients)
            updater.pending.show_on(self.storage.arrays(self.group.options.weights))

    def _update_replicas(self, gradients: list[OutputGradient]) -> None:
        gradient = merge(gradients)
        if not all(isinstance(at, Replicated) for at in self.placements):
            # The update of the group's other tables follows, and that one counts the step.
            lookup = gradient.lookup
            gradient = gradient._replace(lookup=lookup._replace(step=lookup.step.clone()))
        self.table_set.updater.update([gradient])
