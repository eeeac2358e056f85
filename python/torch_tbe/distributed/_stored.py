"""Shards on SSD. Every rank has a store for the tables' whole id range, and fills only its part."""

import contextlib
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._enums import BoundsCheckMode
from ..ssd import SSDTableBatchedEmbeddingBags
from ._directory import Directory, Holders, directories
from ._placements import Placement, RowWise, hashed_shards, holders
from ._ranks import Ranks
from ._shards import Backward, LocalShard, Request, Wanted
from ._table import Group
from ._values import StoredValues

# The rank that owns a batch applies these.
_NOT_FOR_THE_STORE = ("output_dtype", "bounds_check_mode", "gradient_clipping", "max_gradient")


class StoredShards:
    def __init__(
        self, group: Group, placements: list[Placement], ranks: Ranks, directory: Directory | None
    ) -> None:
        self.group = group
        self.placements = placements
        self.ranks = ranks
        self._directory = directory
        arguments = {k: v for k, v in group.arguments.items() if k not in _NOT_FOR_THE_STORE}
        arguments |= group.store_arguments | {
            "optimizer": group.options.config.type,
            "ssd_storage_directory": directory and directory.store,
        }
        if directory is not None:
            directory.make_rank_folder()
        self.module = SSDTableBatchedEmbeddingBags(
            [(table.rows, table.dim) for table in group.tables],
            group.feature_table_map * ranks.size,  # each rank's bags are features of their own
            table_names=group.names,
            bounds_check_mode=BoundsCheckMode.IGNORE,
            device=ranks.device,
            **arguments,
        )
        if ranks.size > 1:
            self.module._updater.guard = ranks.together  # an update that fails raises on all
            # If one rank committed at its exit and another failed, the directory would not open.
            self.module._rows.commits_when_dropped = False
            alive = weakref.proxy(self)
            self.module._rows.holds = lambda table, ids: alive.is_own(table, ids)

    def record(self, placements: Sequence[Placement]) -> None:
        """Notes on disk that the last flush has all of this rank's rows under ``placements``."""
        if self._directory is not None:
            ranks = [list(holders(placement, self.ranks.size)) for placement in placements]
            self._directory.write(dict(zip(self.group.names, ranks, strict=True)))

    def look_up(self, request: Request, wanted: Wanted) -> tuple[Tensor, Backward]:
        weights = request.sample_weights
        if weights is not None:
            weights = weights.detach().requires_grad_(wanted.sample_weights_gradient)
        if any(wanted):
            self.module.requires_grad_(wanted.update)
        sizes = request.bag_counts.reshape(-1, 1).tolist()
        # This graph is private, so activation checkpointing must not see what it saves.
        unhooked = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
        with self.ranks.together(), torch.set_grad_enabled(any(wanted)), unhooked:
            sums = self.module(request.ids, request.offsets, weights, None, sizes)

        def backward(gradient: Tensor, trains: bool) -> Tensor | None:
            with self.ranks.together():
                sums.backward(gradient, retain_graph=True, inputs=None if trains else weights)
            if weights is None:
                return None
            result, weights.grad = weights.grad, None
            return result

        return sums.detach(), backward

    def owners(self, ids: Tensor, placement: Placement) -> Tensor:
        ranks = holders(placement, self.ranks.size)
        return ids.new_tensor(ranks)[hashed_shards(ids, len(ranks))]

    def is_own(self, table: int, ids: Tensor) -> Tensor:
        return self.owners(ids, self.placements[table]) == self.ranks.rank

    def own_ids(self, table: int) -> Iterator[Tensor]:
        """A reshard that was cut short may have left other ranks' rows here too."""
        return (ids[self.is_own(table, ids)] for ids in self.module._rows.ids(table))

    def erase_strays(self, table: int) -> None:
        rows = self.module._rows
        for strays in [ids[~self.is_own(table, ids)] for ids in rows.ids(table)]:
            rows.erase(table, strays)

    def local_shard(self, table: int) -> LocalShard | None:
        if self.ranks.rank not in holders(self.placements[table], self.ranks.size):
            return None
        config, names = self.group.tables[table], [s.name for s in self.module._config.states]
        states = dict(zip(names, self.module.split_optimizer_states()[table], strict=True))
        weights = self.module.split_embedding_weights()[table]
        return LocalShard(range(config.rows), range(config.dim), weights, states)

    def write_weights(self, table: int, ids: Tensor, vectors: Tensor) -> None:
        is_own = self.is_own(table, ids)
        self.module.split_embedding_weights()[table][ids[is_own]] = vectors[is_own]
        if self.module._owes_decay():  # new vectors do not
            self.module.split_optimizer_states()[table][-1][ids[is_own]] = 0

    def entries(self, table: int) -> dict[str, StoredValues]:
        return {"rows": StoredValues(self, table)}

    def layout(self, table: int) -> str:
        return describe_stored(self.module, table)


def describe_stored(module: SSDTableBatchedEmbeddingBags, table: int) -> str:
    """All that gives one table's stored bytes their meaning, and its other rows their value."""
    layout: dict[str, Any] = dict(module._layout)
    del layout["table_names"]
    shape = layout.pop("embedding_specs")[table]
    return f"ssd {json.dumps({'shape': shape} | layout)}"


def open_stored(
    groups: Sequence[Group], plan: Mapping[str, Placement], ranks: Ranks, seed: int
) -> list[StoredShards]:
    """Tables that exist open under the plan that they were left in. Collective."""
    with ranks.together():
        places = directories(groups, ranks)
        records = [
            None if at is None else at.read(group.names)
            for group, at in zip(groups, places, strict=True)
        ]
    ranks.require_same("what their SSD directories record", list(map(str, records)))

    opened: list[StoredShards] = []
    with contextlib.ExitStack() as unless_all_open:
        with ranks.together():
            for group, directory, record in zip(groups, places, records, strict=True):
                placements = [_placement(name, plan, record, ranks.size) for name in group.names]
                if directory is not None and record is None:
                    unless_all_open.callback(directory.remove)
                opened.append(shards := StoredShards(group, placements, ranks, directory))
                unless_all_open.callback(shards.module.close, flush=False)
                if record is None:
                    shards.module.seed.fill_(seed)
                    shards.module.flush()
                    shards.record(placements)
        layouts = [s.layout(table) for s in opened for table in range(len(s.placements))]
        ranks.require_same("their SSD tables", layouts)
        steps = [f"{s.group.names} at step {s.module.get_optimizer_step()}" for s in opened]
        ranks.require_same("the last flush of their SSD directories", steps)
        unless_all_open.pop_all()
    return opened


def _placement(
    name: str, plan: Mapping[str, Placement], record: Holders | None, world_size: int
) -> Placement:
    if record is None or record[name] == list(holders(plan[name], world_size)):
        return plan[name]
    return RowWise(tuple(record[name]))
