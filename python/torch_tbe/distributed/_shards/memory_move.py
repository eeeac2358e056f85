"""Moves shards in memory to a new plan.

Every rank derives the same transfers from the two plans, so only rows travel. They arrive in new
tensors, and the old ones are untouched until the transaction commits.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._config.quantity import Quantity
from ..._config.specs import TableSpec
from ..._interrupts import check_for_interrupt
from ..._ranks import DeferredErrors, Ranks
from ..._tables.transaction import Transaction
from .._planning.placements import Box, Placement, boxes, overlap, within
from .._values import merge_column_shards
from .memory import MemoryShards


class _Transfer(NamedTuple):
    source: int
    target: int
    table: "TableMove"
    rows: range
    columns: range

    @property
    def size(self) -> int:
        widths = [(1 if q.per_row else len(self.columns), q) for q in self.table.quantities]
        return len(self.rows) * sum(width * q.dtype.itemsize for width, q in widths)


class OldShards(NamedTuple):
    """Where a table's rows come from."""

    boxes: dict[int, Box]  # of each rank that has some
    quantities: Sequence[Quantity]  # those to move
    tensors: list[Tensor]  # this rank's, for each of them


class TableMove:
    def __init__(
        self, shards: MemoryShards, table: int, placement: Placement, old: OldShards
    ) -> None:
        config, ranks = shards.group.tables[table], shards.ranks
        self.shards, self.position = shards, table
        self._old_boxes, self.quantities, self._old_tensors = old
        self._was_replicated = len(set(old.boxes.values())) < len(old.boxes)
        self._new_boxes = boxes(config, placement, ranks.size)
        self._old = old.boxes.get(ranks.rank, Box(range(0), range(config.dim)))
        self._new = shards.box(table, placement)
        self.stays = self._old == self._new
        storage, spec = shards.storage, TableSpec(len(self._new.rows), len(self._new.columns))
        self.tensors = old.tensors if self.stays else storage.allocate(table, spec, old.quantities)
        # A per-row state arrives once from each old shard whose columns this one takes.
        taken = [overlap(box.columns, self._new.columns) for box in self._old_boxes.values()]
        self._blocks = [block for block in dict.fromkeys(taken) if block]
        self._arrivals = [
            tensor if tensor.dim() == 2 else self._room_for_blocks(tensor)
            for tensor in self.tensors
        ]

    def _room_for_blocks(self, state: Tensor) -> Tensor:
        count = len(self._blocks)
        return state[:, None] if count == 1 or self.stays else state.new_empty((len(state), count))

    def transfers(self) -> Iterator[_Transfer]:
        for target, new in self._new_boxes.items():
            if self._old_boxes.get(target) == new:
                continue
            for source in [target] if self._was_replicated else self._old_boxes:
                part = Box(*map(overlap, self._old_boxes[source], new))
                if part.rows and part.columns:
                    yield _Transfer(source, target, self, *part)

    def sources(self, transfer: _Transfer) -> list[Tensor]:
        """The transfer's matrix of each quantity, in the old shard."""
        rows = within(transfer.rows, self._old.rows)
        columns = within(transfer.columns, self._old.columns)
        old = self._old_tensors
        return [each[rows, columns] if each.dim() == 2 else each[rows, None] for each in old]

    def targets(self, transfer: _Transfer) -> list[Tensor]:
        rows, block = within(transfer.rows, self._new.rows), self._blocks.index(transfer.columns)
        columns = within(transfer.columns, self._new.columns)
        return [
            arrival[rows, columns if tensor.dim() == 2 else slice(block, block + 1)]
            for tensor, arrival in zip(self.tensors, self._arrivals, strict=True)
        ]

    def finish(self) -> None:
        for tensor, arrival in zip(self.tensors, self._arrivals, strict=True):
            if tensor.dim() == 1 and arrival.shape[1] > 1:
                tensor.copy_(merge_column_shards(arrival, list(map(len, self._blocks))))


class MemoryMove:
    """Making one allocates all that the move needs, and involves no other rank."""

    def __init__(self, tables: Sequence[TableMove], ranks: Ranks, piece_bytes: int) -> None:
        self._tables, self._ranks = tables, ranks
        transfers = [transfer for table in self._tables for transfer in table.transfers()]
        self._local = [t for t in transfers if t.source == t.target == ranks.rank]
        self._rounds = [
            (
                sorted((t for t in each if t.source == ranks.rank), key=lambda t: t.target),
                sorted((t for t in each if t.target == ranks.rank), key=lambda t: t.source),
            )
            for each in _in_rounds([t for t in transfers if t.source != t.target], piece_bytes)
        ]
        self._outbox, self._inbox = (
            ranks.empty(
                [max((sum(t.size for t in each[way]) for each in self._rounds), default=0)],
                torch.uint8,
            )
            for way in (0, 1)
        )

    def run(self) -> None:
        """A rank that fails still takes part in every round, and then all raise."""
        errors = DeferredErrors(self._ranks)
        for leaving, arriving in self._rounds:
            sent, received = [0] * self._ranks.size, [0] * self._ranks.size
            for transfer in leaving:
                sent[transfer.target] += transfer.size
            for transfer in arriving:
                received[transfer.source] += transfer.size
            outbox, inbox = self._outbox[: sum(sent)], self._inbox[: sum(received)]
            with errors:
                for packed, rows in _packed(outbox, [t.table.sources(t) for t in leaving]):
                    packed.copy_(rows)
            self._ranks.exchange(outbox, sent, received, into=inbox)
            with errors:
                for packed, rows in _packed(inbox, [t.table.targets(t) for t in arriving]):
                    rows.copy_(packed)
        with errors:
            check_for_interrupt()
            for transfer in self._local:
                move = transfer.table
                for new, old in zip(move.targets(transfer), move.sources(transfer), strict=True):
                    new.copy_(old)
            for table in self._tables:
                table.finish()
        errors.raise_any()


def prepare_move(
    groups: Sequence[MemoryShards],
    plan: Mapping[str, Placement],
    ranks: Ranks,
    piece_bytes: int,
    transaction: Transaction,
) -> None:
    def held(shards: MemoryShards, table: int) -> OldShards:
        where = boxes(shards.group.tables[table], shards.placements[table], ranks.size)
        return OldShards(where, shards.storage.quantities, shards.storage.tensors[table])

    with ranks.together():
        tables = [
            TableMove(shards, table, plan[name], held(shards, table))
            for shards in groups
            for table, name in enumerate(shards.group.names)
            if plan[name] != shards.placements[table]
        ]
        move = MemoryMove(tables, ranks, piece_bytes)
    move.run()
    for shards in groups:
        tensors = {each.position: each.tensors for each in tables if each.shards is shards}
        transaction.on_commit(shards.replace, [plan[name] for name in shards.group.names], tensors)


def _packed(message: Tensor, transfers: list[list[Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each matrix's place in ``message``, and the matrix, both as bytes."""
    matrices = [matrix.view(torch.uint8) for transfer in transfers for matrix in transfer]
    places = message.split_with_sizes([matrix.numel() for matrix in matrices])
    return ((place.view_as(m), m) for place, m in zip(places, matrices, strict=True))


def _in_rounds(transfers: Sequence[_Transfer], limit: int) -> list[list[_Transfer]]:
    """Cuts transfers so that no rank sends or receives more than ``limit`` bytes in a round."""
    rounds: defaultdict[int, list[_Transfer]] = defaultdict(list)
    sent: Counter[tuple[int, int]] = Counter()
    received: Counter[tuple[int, int]] = Counter()
    for transfer in transfers:
        rows, number = transfer.rows, 0
        row_bytes = transfer.size // len(rows)
        while rows:
            used = max(sent[number, transfer.source], received[number, transfer.target])
            count = max((limit - used) // row_bytes, 0 if used else 1)
            if count > 0:
                piece, rows = transfer._replace(rows=rows[:count]), rows[count:]
                rounds[number].append(piece)
                sent[number, transfer.source] += piece.size
                received[number, transfer.target] += piece.size
            number += 1
    return [rounds[number] for number in sorted(rounds)]
