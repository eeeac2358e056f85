"""Loads a checkpoint of sharded tables into an ordinary module."""

import contextlib
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _ops
from ..._config.entries import Entries
from ..._config.quantity import PREV_ITER, Quantity
from ..._storage.protocol import ArrayStorage
from ..._storage.stored import StoredStorage
from ..._tables.table_set import HasTableSet, TableSet
from ..._tables.transaction import Transaction
from .._shards import state_dict
from .._shards.arrays import describe_rule, key_of
from .._shards.stored import describe_stored
from .._values import ShardedValues
from .reader import Reader
from .stored_rows import fill_draft


def load_unsharded(
    module: HasTableSet,
    directory: str | os.PathLike[str],
    *,
    optimizer_state: bool = False,
    prefix: str = "",
) -> None:
    """Loads tables from a checkpoint of sharded ones into an ordinary module. Needs no other rank.

    Args:
        module: A ``TableBatchedEmbeddingBags`` or, for SSD tables, an
            ``SSDTableBatchedEmbeddingBags``. Its ``table_names`` say which tables to load.
        directory: Where ``save_checkpoint`` wrote.
        optimizer_state: Also loads the states, the step and the learning rate. SSD tables always
            get them.
        prefix: Chooses among several sharded modules, as ``"model.bags"`` does.

    Example:
        >>> from torch_tbe import TableBatchedEmbeddingBags
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> from torch_tbe.distributed import load_unsharded, save_checkpoint
        >>> save_checkpoint({"bags": ShardedEmbeddingBags([Table("item", 1000, 16)])}, "checkpoint")
        >>> serving = TableBatchedEmbeddingBags([(1000, 16)], table_names=["item"])
        >>> load_unsharded(serving, "checkpoint")
    """
    if not isinstance(module, HasTableSet) or not (names := module.table_set.options.table_names):
        raise ValueError(
            "module must be an unsharded module with table_names; an EmbeddingTables loads with "
            "load_checkpoint()"
        )
    with Transaction() as transaction:
        reader = transaction.hold(contextlib.closing(Reader(directory)))
        _prepare(reader, prefix, module.table_set, names, optimizer_state, transaction)


def _prepare(
    reader: Reader,
    prefix: str,
    tables: TableSet,
    names: Sequence[str],
    optimizer_state: bool,
    transaction: Transaction,
) -> None:
    prefixes, saved = reader.table_headers(names, prefix)
    store = tables.storage.store if isinstance(tables.storage, StoredStorage) else None
    progress = state_dict.read_progress(saved, prefixes) if optimizer_state or store else None
    for table, (name, at) in enumerate(zip(names, prefixes, strict=True)):
        if progress is not None or f"{at}weight" not in reader:
            own = describe_stored(store, table) if store else describe_rule(tables.options.config)
            state_dict.require_layout(name, saved.tensor(at + state_dict.LAYOUT_KEY), own)

    if progress is None:
        _read_in_place(reader, tables, prefixes, [tables.options.weights], transaction)
        for table, at in enumerate(prefixes):
            _prepare_owed_decay(reader, saved, at, tables, table, transaction)
        transaction.on_commit(tables.forgive_decay)
        return
    if store is None:
        _read_in_place(reader, tables, prefixes, tables.options.quantities, transaction)
    else:
        draft = transaction.hold(store.draft(progress))
        entries = {table: f"{at}rows" for table, at in enumerate(prefixes)}
        entries |= {
            own: f"{prefixes[t]}counters" for t, own in store.cache.options.counters.items()
        }
        fill_draft(reader, entries, store, draft, transaction)
    transaction.resume(tables, progress)


def _prepare_owed_decay(
    reader: Reader,
    saved: Entries,
    prefix: str,
    tables: TableSet,
    table: int,
    transaction: Transaction,
) -> None:
    """Weights that are loaded without their states must get the decay that they were owed."""
    if (name := prefix + PREV_ITER.name) not in reader:
        return
    weights = _array(tables, table, tables.options.weights)
    prev_iter = reader.last_updates(name, *weights.shape).to(weights.device)
    progress = state_dict.read_progress(saved, [prefix])
    if not ((prev_iter > 0) & (prev_iter < progress.step)).any():
        return
    settings = state_dict.Settings.read(saved.tensor(prefix + state_dict.LAYOUT_KEY))
    if (decay := settings.decay or tables.options.config.global_decay) is None:
        raise ValueError(
            f"rows of {tables.options.label(table)} are owed global weight decay, which a "
            "checkpoint of version 1 does not record; give the module the weight_decay and "
            "weight_decay_mode that it was trained with"
        )
    rate = prev_iter.new_tensor([progress.learning_rate], dtype=torch.float64)
    pending = _ops.PendingDecay(rate, prev_iter.new_tensor([progress.step]), *decay)
    transaction.on_commit(_ops.apply_decay, weights, prev_iter, pending)


def _read_in_place(
    reader: Reader,
    tables: TableSet,
    prefixes: list[str],
    quantities: Sequence[Quantity],
    transaction: Transaction,
) -> None:
    entries = {}
    for table, at in enumerate(prefixes):
        dim = tables.storage.specs[table].dim
        for quantity in quantities:
            array, name = _array(tables, table, quantity), at + key_of(quantity)
            entry = entries[name] = ShardedValues(array.shape, array, [0] * array.dim())
            entry.summarises = (range(dim), dim) if quantity.per_row else None
            reader.require(name, entry)
    reader.prepare(entries, transaction)


def _array(tables: TableSet, table: int, quantity: Quantity) -> Tensor:
    assert isinstance(tables.storage, ArrayStorage)
    return tables.storage.array(table, quantity)
