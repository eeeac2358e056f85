"""Loads a checkpoint of sharded tables into an ordinary module."""

import os
from typing import Any

import torch
from torch import Tensor

from .._layout import PREV_ITER
from .._rows import Decay, apply_pending_decay
from .._state_dict import Entries
from .._tables import Tables
from ..ssd import SSDTableBatchedEmbeddingBags
from . import _state_dict
from ._memory import describe_rule
from ._reader import Reader
from ._stored import describe_stored
from ._values import ShardedValues, write_records


def load_unsharded(
    module: Tables[Any],
    directory: str | os.PathLike[str],
    *,
    optimizer_state: bool = False,
    prefix: str = "",
) -> None:
    """Loads sharded tables into one ordinary module, by its ``table_names``. Needs no other rank.

    ``optimizer_state`` also loads states, step and learning rate; an SSD module always gets them.
    ``prefix`` chooses among several sharded modules, as in ``"model.bags"``.
    """
    if not isinstance(module, Tables) or module.table_names is None:
        raise ValueError("module must be an unsharded module with table_names")
    reader = Reader(directory)
    prefixes, saved = reader.table_headers(module.table_names, prefix)
    stored = module if isinstance(module, SSDTableBatchedEmbeddingBags) else None
    clock = _state_dict.Clock.read(saved, prefixes) if optimizer_state or stored else None
    for table, (name, at) in enumerate(zip(module.table_names, prefixes, strict=True)):
        layout = saved.tensor(at + _state_dict.LAYOUT_KEY)
        if clock is not None or f"{at}weight" not in reader:
            own = describe_stored(stored, table) if stored else describe_rule(module._config)
            _state_dict.require_layout(name, layout, own)

    if stored is None:
        owed = [
            None if clock else _owed_decay(reader, saved, at, module, t)
            for t, at in enumerate(prefixes)
        ]
        _load_views(reader, module, prefixes, with_states=clock is not None)
        for weights, each in zip(module._views(module._weights), owed, strict=True):
            if each is not None:
                prev_iter, saved_clock, decay = each
                steps, rate = prev_iter.to(weights.device), saved_clock.learning_rate
                apply_pending_decay(weights, steps, saved_clock.step, rate, decay, None)
    else:
        stored._rows.is_incomplete = True
        for table, at in enumerate(prefixes):
            del stored.split_embedding_weights()[table][:]
            for records in reader.records(f"{at}rows", 0, 1):
                write_records(stored._rows, table, records)
    if clock is None:
        module._forgive_decay()
    else:
        clock.store(module)
        module._stop_decay(module.frozen_tables)
    if stored is not None:
        stored._rows.is_incomplete = False
        stored.flush()


def _owed_decay(
    reader: Reader, saved: Entries, prefix: str, module: Tables[Any], table: int
) -> tuple[Tensor, _state_dict.Clock, Decay] | None:
    """If rows of the saved table are owed global decay: their ``prev_iter``, and what it takes."""
    if (name := prefix + PREV_ITER) not in reader:
        return None
    rows, dim, *_ = module.embedding_specs[table]
    reader.require(prefix + "weight", torch.empty(rows, dim, device="meta"))
    entry = ShardedValues([rows], torch.empty(rows, dtype=torch.int64, device="cpu"), [0])
    entry.summarises = range(dim), dim
    reader.require(name, entry)
    reader.load({name: entry})
    clock = _state_dict.Clock.read(saved, [prefix])
    if not ((entry.local > 0) & (entry.local < clock.step)).any():
        return None
    decay = _state_dict.Settings.read(saved.tensor(prefix + _state_dict.LAYOUT_KEY)).decay
    if (decay := decay or module._config.global_decay) is None:
        raise ValueError(
            f"rows of {module._label(table)} are owed global weight decay, which a checkpoint of "
            "version 1 does not record; give the module the weight_decay and weight_decay_mode "
            "that it was trained with"
        )
    return entry.local, clock, decay


def _load_views(
    reader: Reader, module: Tables[Tensor], prefixes: list[str], with_states: bool
) -> None:
    entries = {}
    for quantity in module._quantities if with_states else [module._weights]:
        key = _state_dict.key_of(quantity)
        for at, view, dim in zip(prefixes, module._views(quantity), module.dims, strict=True):
            entry = entries[at + key] = ShardedValues(view.shape, view, [0] * view.dim())
            entry.summarises = (range(dim), dim) if quantity.per_row else None
            reader.require(at + key, entry)
    reader.load(entries)
