"""A group of whole tables in one process. They are buffers, which torch moves and compiles."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._config.specs import read_specs
from ..._config.table import Table, initial_range, location_of, rows_of
from ..._modules.flat_buffers import FlatBuffersModule
from ..._ops import Batch
from ..._ranks import Ranks
from ..._storage.cached import make_storage
from ..._storage.clock import Clock
from ..._storage.flat import FlatStorage
from ..._storage.module_tensors import ModuleTensors
from ..._tables.table_set import TableSet
from ..._tables.transaction import Transaction
from .._planning.groups import Group
from .._planning.placements import Box, TableWise
from .arrays import ArrayShards
from .first_weights import draw_seed, initialise


def _allocate(
    group: Group, tables: list[Table], tensors: ModuleTensors, device: torch.device
) -> FlatStorage:
    specs, _ = read_specs([(rows_of(table), table.dim) for table in tables], device)
    located = [(*s[:2], location_of(t), s[3]) for s, t in zip(specs, tables, strict=True)]
    specs, _ = read_specs(located, device)
    return make_storage(specs, group.options_of_shards(), tensors, device, **group.cache_arguments)


class GroupBuffers(FlatBuffersModule):
    """The buffers of one group. Its parent has the parameters, and saves and loads the tables."""

    def __init__(self, group: Group, device: torch.device, seed: int) -> None:
        super().__init__()
        self._group, self._first_seed = group, [seed]
        options, tensors = group.options_of_shards(), self._tensors()
        storage = _allocate(group, group.tables, tensors, device)
        clock = Clock(tensors, options, device)
        self._hold(TableSet(options, storage, clock), has_parameters=False)
        self._non_persistent_buffers_set.update(self._buffers)

    def reset_parameters(self) -> None:
        """Draws new rows, as ``nn.Embedding`` does, and restarts the states and the step."""
        super().reset_parameters()
        seed = self._first_seed.pop() if self._first_seed else draw_seed()
        self.seed.fill_(seed)
        for position, table in enumerate(self._group.tables):
            weights = self._storage.array(position, self._group.options.weights)
            initialise(weights, table, Box(range(rows_of(table)), range(table.dim)), seed)

    def look_up(self, batch: Batch, parameters: Mapping[str, Any], is_training: bool) -> Tensor:
        """``parameters`` are the parent's."""
        tables, arguments = self.table_set, (parameters, batch, None, is_training)
        if not torch.compiler.is_dynamo_compiling():
            return tables.look_up(self._buffers, *arguments)
        if self._can_be_compiled():
            return tables.look_up_in_graph(self._buffers, *arguments)
        return tables.look_up_uncompiled(*arguments)

    def weights_in_graph(self, table: int) -> Tensor:
        """A view of a table without a cache, found in a way that the compiler can trace."""
        rows, dim, quantities, _ = self._storage.places()[table]
        buffers, _, _ = self._storage.lease(self._buffers, self.table_set.layout, False, False)
        buffer, offset, _ = quantities[0]
        return buffers[buffer][offset : offset + rows * dim].view(rows, dim)

    def take_storage(self, storage: FlatStorage) -> None:
        """For one that was made over a copy of this module's tensors."""
        self._buffers.update(storage.plain_buffers())
        storage.tensors = self.table_set.clock.tensors
        why = "the tables were resized between a lookup and its backward"
        self.table_set.replace_storage(storage, why)
        self._embedding_specs = storage.specs
        self._adopt_buffers()

    def _save_to_state_dict(self, *arguments: Any) -> None:
        pass

    def _load_from_state_dict(self, *arguments: Any) -> None:
        pass


class WholeTables(ArrayShards):
    """To state dicts and checkpoints, these are the shards of a world of one."""

    def __init__(self, group: Group, ranks: Ranks, seed: int) -> None:
        self.module = GroupBuffers(group, ranks.device, seed)
        super().__init__(group, [TableWise(0)] * len(group.tables), ranks, self.module.table_set)

    @property
    def storage(self) -> FlatStorage:  # type: ignore[override]
        assert isinstance(self.table_set.storage, FlatStorage)
        return self.table_set.storage

    def prepare_growth(self, position: int, rows: int, transaction: Transaction) -> None:
        """The group's buffers are made anew, with the old rows and their states."""
        self.table_set.raise_late_error()
        old, tables = self.storage, list(self.group.tables)
        low, high = initial_range(tables[position])  # which by default depends on the rows
        table = replace(tables[position], rows=rows, weight_init_min=low, weight_init_max=high)
        tables[position] = table
        tensors = ModuleTensors(dict(old.tensors.buffers), {})
        with torch.inference_mode(False):
            new = _allocate(self.group, tables, tensors, self.module.current_device)
        new.reset()
        for quantity in old.quantities:
            for target, source in zip(new.arrays(quantity), old.arrays(quantity), strict=True):
                target[: len(source)] = source
        added = Box(range(old.specs[position].rows, rows), range(table.dim))
        weights = new.array(position, self.group.options.weights)
        initialise(weights[added.rows.start :], table, added, int(self.table_set.clock.seed))
        transaction.on_commit(self.module.take_storage, new)
        transaction.on_commit(self.group.tables.__setitem__, position, table)
