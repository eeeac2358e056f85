"""Keeps what TorchRec's reshard drops.

It builds all of a collection's modules anew, and fills in only the weights and the first state.
Adam's second moment, ``prev_iter``, the step and the learning rate would restart, even for tables
that stay put.
"""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed._planning.placements import overlap
from ._kernel import Kernel, kernels_in


class Extent(NamedTuple):
    """What every rank is told about a shard."""

    table: str
    rows: range
    columns: range
    step: int
    rate: float
    group: dict[str, Any]  # the parameter group, whose rate the next step() passes on
    further_states: int


class Shard(NamedTuple):
    extent: Extent
    kernel: Kernel
    group: dict[str, Any]
    further_states: list[Tensor]  # all but the first

    def window(self, state: int, rows: range, columns: range) -> Tensor:
        """The part of a state that belongs to these rows and columns of the whole table."""
        part = self.further_states[state].narrow(0, rows.start - self.extent.rows.start, len(rows))
        if part.dim() == 1:
            return part
        return part.narrow(1, columns.start - self.extent.columns.start, len(columns))


class _Place(NamedTuple):
    rank: int
    position: int  # among that rank's shards
    extent: Extent


def local_shards(collection: nn.Module) -> list[Shard]:
    shards = []
    for kernel, wrapper in kernels_in(collection):
        tables, group = wrapper.config.embedding_tables, wrapper.fused_optimizer.param_groups[0]
        settings = {name: value for name, value in group.items() if name != "params"}
        progress = kernel.get_optimizer_step(), kernel.get_learning_rate(), settings
        for table, states in zip(tables, kernel.split_optimizer_states(), strict=True):
            box = zip(
                table.local_metadata.shard_offsets, table.local_metadata.shard_sizes, strict=True
            )
            rows, columns = (range(start, start + size) for start, size in box)
            extent = Extent(table.name, rows, columns, *progress, len(states[1:]))
            shards.append(Shard(extent, kernel, group, states[1:]))
    return shards


def carry_over(old: list[Shard], new: list[Shard], env: Any, device: torch.device | None) -> None:
    """Gives ``new`` the steps, rates and further states of ``old``. All ranks must call it."""
    sources, targets = (_places_by_table(shards, env) for shards in (old, new))
    for shard in new:
        steps = [source.extent.step for source in sources[shard.extent.table]]
        shard.kernel.set_optimizer_step(max([shard.kernel.get_optimizer_step(), *steps]))
        first = sources[shard.extent.table][0].extent
        shard.kernel.set_learning_rate(first.rate)
        shard.group.update(first.group)

    # Every rank goes through the same pieces in the same order, so blocking calls cannot deadlock.
    # Where column-wise shards merge, a row's state is that of the last piece.
    for table in targets:
        for source, target in itertools.product(sources[table], targets[table]):
            rows = overlap(source.extent.rows, target.extent.rows)
            columns = overlap(source.extent.columns, target.extent.columns)
            for state in range(source.extent.further_states if rows and columns else 0):
                sent, received = (
                    shards[at.position].window(state, rows, columns)
                    if at.rank == env.rank
                    else None
                    for shards, at in ((old, source), (new, target))
                )
                if sent is not None and received is not None:
                    received.copy_(sent)
                elif sent is not None:
                    piece = sent.to(device).contiguous()
                    dist.send(piece, group=env.process_group, group_dst=target.rank)
                elif received is not None:
                    piece = torch.empty(received.shape, dtype=received.dtype, device=device)
                    dist.recv(piece, group=env.process_group, group_src=source.rank)
                    received.copy_(piece)


def _places_by_table(shards: list[Shard], env: Any) -> dict[str, list[_Place]]:
    extents: list[Any] = [None] * env.world_size
    dist.all_gather_object(extents, [shard.extent for shard in shards], group=env.process_group)
    places = defaultdict(list)
    for rank, of_rank in enumerate(extents):
        for position, extent in enumerate(of_rank):
            places[extent.table].append(_Place(rank, position, extent))
    return places
