"""Sends the rows of SSD tables to the ranks that are to hold them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..._config import checks
from ..._interrupts import check_for_interrupt
from ..._ranks import DeferredErrors, Ranks
from ..._storage.store import CachedStore, DraftRows
from ..._tables.transaction import Transaction
from .._planning.placements import Placement
from .._values import HeapTrimmer
from .records import read_records, record_bytes, record_ids, write_records
from .stored import StoredShards


def deliver(
    shards: StoredShards,
    table: int,
    placement: Placement,
    pieces: Iterable[Tensor],
    store: CachedStore | DraftRows,
    limit: int,
) -> None:
    """Writes each rank's records to their owner's ``store``, ``limit`` bytes at a time.

    All ranks call it.
    """
    ranks, errors = shards.ranks, DeferredErrors(shards.ranks)
    width = record_bytes(store, table)
    size = _records_at_once(shards, table, limit)
    remaining = (part for piece in pieces for part in piece.split(size) if len(part))
    while True:
        records, sent = ranks.empty([0, width], torch.uint8), [0] * ranks.size
        with errors:
            check_for_interrupt()
            if not errors.has_any and (piece := next(remaining, None)) is not None:
                owners = shards.owners.under(placement, record_ids(piece))
                records = piece[owners.argsort()].to(ranks.device)
                sent = owners.bincount(minlength=ranks.size).tolist()
        header = torch.tensor([[count, sum(sent), errors.has_any] for count in sent], device="cpu")
        received, totals, failures = ranks.exchange_counts(header).T.tolist()
        if any(failures) or not any(totals):
            break
        records = ranks.exchange(records[: sum(sent)], sent, received)
        with errors:
            write_records(store, table, records.cpu())
    errors.raise_any()


def _records_at_once(shards: StoredShards, table: int, limit: int) -> int:
    """All ranks may be sending to one."""
    width = record_bytes(shards.storage.rows, table)
    return max(limit // shards.ranks.size // width, 1)


class StoredMove:
    """Copies first, and deletes only once every rank has committed its rows with the new plan."""

    def __init__(
        self,
        groups: Sequence[StoredShards],
        plan: Mapping[str, Placement],
        ranks: Ranks,
        piece_bytes: int,
    ) -> None:
        self._plan, self._ranks, self._piece_bytes = plan, ranks, piece_bytes
        self._trimmer = HeapTrimmer()
        targets = {shards: [plan[name] for name in shards.group.names] for shards in groups}
        self._targets = {shards: new for shards, new in targets.items() if new != shards.placements}
        self._tables = [
            (shards, table, placement)
            for shards, placements in self._targets.items()
            for table, placement in enumerate(placements)
            if placement != shards.placements[table]
        ]

    def prepare(self, transaction: Transaction) -> None:
        if not self._tables:
            return
        stores = self._tables[0][0].stores
        stores.require_same_steps()
        flush = stores.begin_flush(self._plan)
        with self._ranks.together():
            transaction.flush(flush)
        transaction.on_abort(self._tidy)
        self._copy()
        transaction.on_commit(self._commit)

    def _copy(self) -> None:
        for shards, table, placement in self._tables:
            with self._ranks.together():
                shards.erase_rows_of_other_ranks(table)
            for each in shards.with_counters(table):
                self._copy_table(shards, each, placement)

    def _copy_table(self, shards: StoredShards, table: int, placement: Placement) -> None:
        with self._ranks.together():
            # Listed before any row arrives, which could upset the listing.
            leaving = [
                ids[shards.owners.under(placement, ids) != self._ranks.rank]
                for ids in shards.own_ids(table)
            ]
        pieces = self._read(shards, table, leaving)
        deliver(shards, table, placement, pieces, shards.storage.rows, self._piece_bytes)

    def _read(self, shards: StoredShards, table: int, leaving: list[Tensor]) -> Iterator[Tensor]:
        size = _records_at_once(shards, table, self._piece_bytes)
        for some in (some for ids in leaving for some in ids.split(size)):
            self._trimmer.count(len(some) * record_bytes(shards.storage.rows, table))
            yield read_records(shards.storage.rows, table, some)

    def _commit(self) -> None:
        for shards, placements in self._targets.items():
            shards.placements[:] = placements
        self._tidy()

    def _tidy(self) -> None:
        """Deletes the copies that the plan has no use for. Left over, they only take room."""
        try:
            for shards, table, _ in self._tables:
                shards.erase_rows_of_other_ranks(table)
        except Exception as error:
            checks.warn(f"copies of SSD rows that belong to other ranks are left here: {error}")
