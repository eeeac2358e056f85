"""The rows of hashed and SSD tables in a checkpoint. They pass through memory a piece at a time."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _ops
from ..._config.entries import Entries
from ..._config.enums import WeightDecayMode
from ..._config.optimizer import read_optimizer
from ..._config.quantity import PREV_ITER
from ..._config.row_layout import USAGE_BYTES, RowLayout
from ..._ranks import Ranks
from ..._storage.persistent import Draft, PersistentStore
from ..._storage.store import CachedStore
from ..._storage.store_group import Flush
from ..._storage.stored import StoredStorage
from ..._tables.table_set import TableSet
from ..._tables.transaction import Transaction
from ..._torch_internals import make_wrapper_subclass
from .. import _values
from .._shards import state_dict
from .._shards.commits import ShardStores
from .._shards.records import ID_BYTES, read_records, record_bytes, write_records
from .._shards.stored_move import deliver
from .._shards.stored_values import StoredValues
from . import per_rank
from .reader import Reader

_HOST = torch.device("cpu")


class _Records(_values.Placeholder):
    """A table's records, of which this rank has ``own``. Their order has no meaning."""

    own: range
    _pieces: Iterator[Tensor]
    _rest: Tensor  # of the last piece that was read

    def __new__(
        cls, store: CachedStore, table: int, ids: Iterator[Tensor], own: range, count: int
    ) -> "_Records":
        width = record_bytes(store, table)
        self = make_wrapper_subclass(cls, [count, width], dtype=torch.uint8, device=_HOST)
        self.own, self._pieces = own, (read_records(store, table, some) for some in ids)
        self._rest = torch.empty(0, width, dtype=torch.uint8, device=_HOST)
        return self

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        chunks = self.chunks([self.own.start, 0], [len(self.own), self.shape[1]])
        return self.write_items(fqn, chunks)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        """Torch asks for the chunks in their order."""
        count = min(self.rows_per_chunk(self.shape), self.own.stop - index.offset[0])
        records, filled = self._rest.new_empty(count, self.shape[1]), 0
        while filled < count:
            piece = self._rest if len(self._rest) else next(self._pieces)
            taken, self._rest = piece[: count - filled], piece[count - filled :]
            records[filled : filled + len(taken)] = taken
            filled += len(taken)
        if index.offset[0] + count == self.own.stop:  # or each table would keep its last piece
            self._pieces, self._rest = iter(()), self._rest.clone()
        return records


def add_sharded(entries: dict[str, Any]) -> None:
    """Puts its records in the place of each sharded SSD table. All ranks call it."""
    by_group: dict[Any, dict[str, int]] = {}
    for name, entry in entries.items():
        if isinstance(entry, StoredValues):
            by_group.setdefault(entry.shards, {})[name] = entry.table
    for shards, tables in by_group.items():
        rank = shards.ranks.rank
        with shards.ranks.together():
            own = [sum(map(len, shards.own_ids(table))) for table in tables.values()]
        of_all = shards.ranks.gather_counts(own).T.tolist()
        for (name, table), counts in zip(tables.items(), of_all, strict=True):
            span = range(sum(counts[:rank]), sum(counts[: rank + 1]))
            store, ids = shards.storage.rows, shards.own_ids(table)
            entries[name] = _Records(store, table, ids, span, sum(counts))


def prepare_sharded(
    reader: Reader, entries: Mapping[str, StoredValues], transaction: Transaction
) -> None:
    """Each rank reads a share of the rows, and sends them to the drafts. All ranks call it."""
    flushes: dict[ShardStores, Flush] = {}
    for name, entry in entries.items():
        shards, table = entry.shards, entry.table
        ranks, store = shards.ranks, shards.storage.store
        if shards.stores not in flushes:
            flushes[shards.stores] = shards.stores.begin_flush()
            with ranks.together():
                transaction.flush(flushes[shards.stores])
        drafts = flushes[shards.stores].drafts
        if store not in drafts:
            with ranks.together():
                drafts[store] = transaction.hold(store.draft(transaction.progress_of(store.clock)))
        pieces = reader.records(name, ranks.rank, ranks.size)
        placement = shards.placements[entry.position]
        if not shards.group.names_optimizer and table == entry.position:
            pieces = _without_states(pieces, reader, name.removesuffix("rows"), entry)
        deliver(shards, table, placement, pieces, drafts[store].rows, _values.PIECE_BYTES)


def _without_states(
    pieces: Iterator[Tensor], reader: Reader, prefix: str, entry: StoredValues
) -> Iterator[Tensor]:
    """Records of any optimizer as those of none, with the global decay that they are owed."""
    names = [prefix + key for key in (state_dict.LAYOUT_KEY, *state_dict.PROGRESS_TYPES)]
    reader.load(headers := {name: reader.blank(name) for name in names})
    saved, storage = Entries(headers), entry.shards.storage
    own = storage.cache.row_layout(entry.table)
    (weights,), decay = own.quantities, state_dict.owed_decay(saved, prefix, _HOST)
    if decay is not None:
        found: Any = state_dict.stored_layout(state_dict.first_line(saved.tensor(names[0])))
        dtypes = {n: getattr(torch, t) for n, t, _ in found["states"] if n != PREV_ITER.name}
        config = read_optimizer(
            optimizer=found["optimizer"],
            weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
            optimizer_state_dtypes=dtypes,
        )
        layout = RowLayout.of(own.dim, [weights, *config.states])
    for records in pieces:
        if decay is not None:
            rows = layout.unpack(packed := records[:, ID_BYTES:], weights)
            _ops.apply_decay(rows, layout.unpack(packed, PREV_ITER), decay)
            layout.pack(packed, weights, rows)
        usage = USAGE_BYTES if own.has_usage else 0
        parts = records[:, : ID_BYTES + own.bytes - usage], records[:, records.shape[1] - usage :]
        yield torch.cat(parts, 1)


class Unsharded(NamedTuple):
    """An ``SSDTableBatchedEmbeddingBags`` in a checkpoint, whose keys begin with ``prefix``."""

    prefix: str
    tables: TableSet

    @property
    def store(self) -> PersistentStore:
        assert isinstance(self.tables.storage, StoredStorage)
        return self.tables.storage.store

    @property
    def record_name(self) -> str:
        return f"{self.prefix}_record"

    def _names(self) -> dict[int, str]:
        """The entry of each of the store's tables."""
        names = {table: f"{self.prefix}_rows.{table}" for table in range(len(self.store.specs))}
        counters = self.store.cache.options.counters
        return names | {own: f"{self.prefix}_counters.{table}" for table, own in counters.items()}

    def entries(self, ranks: Ranks) -> dict[str, Any]:
        """On several ranks, each has a store of its own."""
        rows = self.store.rows
        entries: dict[str, Any] = {self.record_name: (self.store.current_record().encode(),)}
        for table, name in self._names().items():
            count = sum(map(len, rows.ids(table)))
            entries[name] = _Records(rows, table, rows.ids(table), range(count), count)
        return {per_rank.own_name(name, ranks): entry for name, entry in entries.items()}

    def prepare(self, reader: Reader, transaction: Transaction) -> None:
        saved: dict[str, Any] = {self.record_name: None}
        reader.load(saved)
        (record,) = saved[self.record_name]
        draft = transaction.hold(self.store.draft_of_record(record, reader.directory))
        fill_draft(reader, self._names(), self.store, draft, transaction)
        transaction.resume(self.tables, draft.progress)


def fill_draft(
    reader: Reader,
    names: Mapping[int, str],
    store: PersistentStore,
    draft: Draft,
    transaction: Transaction,
) -> None:
    """For a store that stands alone. ``names`` has the entry of each of its tables."""
    transaction.flush(Flush([store])).drafts[store] = draft
    for table, name in names.items():
        reader.require_whole(name)
        for records in reader.records(name, 0, 1):
            write_records(draft.rows, table, records)
