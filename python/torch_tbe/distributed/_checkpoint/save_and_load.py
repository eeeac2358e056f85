"""Saves and loads a job's modules, optimizers and values.

Torch's own ``save`` and ``load`` serve for tables in memory. These add what needs a look at the
checkpoint first: SSD tables, other column shards, and a refusal before any table has changed.
"""

import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._config import checks
from ..._tables.transaction import Transaction
from ...optim._combined import prepare_optimizer_load
from .. import _values
from .._ranks import Ranks
from .._shards import state_dict
from .._shards.shards import Shards
from .._shards.stored_move import deliver
from .._shards.stored_values import StoredValues
from .._values import Placeholder, ShardedValues
from . import per_rank
from .contents import Contents, Leaf, leaves_of
from .reader import Reader, raising_plain_errors


def save_checkpoint(
    state: Mapping[str, Any], directory: str | os.PathLike[str], *, process_group: Any = None
) -> None:
    """Saves modules, optimizers and plain values as one checkpoint. All ranks call it alike.

    Args:
        state: What is to be saved, by name. A value that differs by rank is saved for each.
        directory: A path that all ranks see, and that has no checkpoint yet.
        process_group: The ranks that take part; by default, all.

    Example:
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table, save_checkpoint
        >>> bags = ShardedEmbeddingBags([Table("user", 1000, 16)])
        >>> save_checkpoint({"bags": bags, "optimizer": bags.fused_optimizer}, "checkpoint")
    """
    import torch.distributed.checkpoint as dcp  # slow to import

    ranks = _ranks_of(process_group)
    with ranks.together():
        path = Path(checks.local_path(directory, "directory"))
        if (path / ".metadata").exists():
            raise FileExistsError(f"there is a checkpoint in {directory} already")
        entries = {name: leaf.value for name, leaf in _flatten(Contents(state).dicts).items()}
    modules = tuple(f"{name}." for name, value in state.items() if isinstance(value, nn.Module))
    entries = per_rank.rename(entries, {n for n in entries if n.startswith(modules)}, ranks)
    for name, entry in entries.items():
        if isinstance(entry, StoredValues):
            entries[name] = entry.for_saving()
    with raising_plain_errors(directory):
        dcp.save(entries, storage_writer=dcp.FileSystemWriter(path), process_group=process_group)  # type: ignore[attr-defined]


def load_checkpoint(
    state: MutableMapping[str, Any], directory: str | os.PathLike[str], *, process_group: Any = None
) -> None:
    """Loads a checkpoint under any plan and number of ranks. All ranks call it alike.

    Args:
        state: What is to be loaded, by name. Modules, optimizers and schedulers load in place,
            and plain values are replaced in ``state``.
        directory: Where ``save_checkpoint`` wrote.
        process_group: The ranks that take part; by default, all.

    Example:
        >>> from torch_tbe.distributed import load_checkpoint, save_checkpoint
        >>> save_checkpoint({"epoch": 3}, "checkpoint")
        >>> state = {"epoch": 0}
        >>> load_checkpoint(state, "checkpoint")
        >>> state
        {'epoch': 3}
    """
    ranks = _ranks_of(process_group)
    with ranks.together():
        reader = Reader(directory, ranks)
        contents = Contents(state, reader)
        leaves = _flatten(contents.dicts)
    with ranks.together():
        bulk = _load_and_check_headers(reader, state, contents.dicts, leaves)

    # Tensors are read in place, since a second copy of the tables may not fit.
    stored = {name: entry for name, entry in bulk.items() if isinstance(entry, StoredValues)}
    with ranks.together():
        reader.load({name: entry for name, entry in bulk.items() if name not in stored})
    transaction = Transaction()
    for name, entry in stored.items():
        _load_stored(reader, name, entry, transaction)
    with ranks.together():
        contents.give_back(state)
    with ranks.together():  # no rank commits its stores unless all have loaded
        transaction.commit()


def _ranks_of(group: Any) -> Ranks:
    ranks = Ranks.of(group, torch.device("cpu"))
    if ranks.size > 1 and "cpu:" not in dist.get_backend_config(group):
        ranks.device = torch.device("cuda")
    return ranks


def _flatten(dicts: dict[str, Any]) -> dict[str, Leaf]:
    """Under the names that the checkpoint gives. A state that a module has is not listed again."""
    leaves = dict(leaves_of(dicts, ""))
    sharded = {n: leaf for n, leaf in leaves.items() if isinstance(leaf.value, ShardedValues)}
    in_modules = {n for n, leaf in sharded.items() if _module_prefix(leaf) is not None}
    origins = {sharded[name].value.origin for name in in_modules}
    again = {n for n in sharded.keys() - in_modules if sharded[n].value.origin in origins}
    return {name: leaf for name, leaf in leaves.items() if name not in again}


def _module_prefix(leaf: Leaf) -> str | None:
    """If the leaf is a sharded module's table, what that module's keys begin with."""
    start, *table_and_quantity = str(leaf.key).rsplit(".", 2)
    is_table = isinstance(leaf.value, Placeholder) and len(table_and_quantity) == 2
    return start.removesuffix(state_dict.TABLES_KEY) if is_table else None


def _sharded_modules(leaves: Mapping[str, Leaf]) -> list[tuple[list[Shards], dict[str, Any]]]:
    """The groups and the entries of each sharded module that the leaves have."""
    modules: dict[tuple[int, str], tuple[list[Shards], dict[str, Any]]] = {}
    for leaf in leaves.values():
        if (prefix := _module_prefix(leaf)) is not None:
            if (place := (id(leaf.parent), prefix)) not in modules:
                modules[place] = [], state_dict.own_entries(leaf.parent, prefix)
            if leaf.value.shards not in modules[place][0]:
                modules[place][0].append(leaf.value.shards)
    return list(modules.values())


def _load_and_check_headers(
    reader: Reader, state: Mapping[str, Any], dicts: dict[str, Any], leaves: dict[str, Leaf]
) -> dict[str, Tensor]:
    """Reads what can be read without changing a module, and checks it. Returns the rest."""
    for leaf in leaves.values():
        if isinstance(leaf.value, StoredValues):
            leaf.parent[leaf.key] = leaf.value.for_loading()
    modules = _sharded_modules(leaves)
    copies = {id(v) for _, own in modules for v in own.values() if not isinstance(v, Placeholder)}
    values = {name: leaf.value for name, leaf in leaves.items()}
    bulk = {n: v for n, v in values.items() if isinstance(v, Tensor) and id(v) not in copies}
    headers = {n: value for n, value in values.items() if n not in bulk and n in reader}
    reader.load(headers)
    for name, value in headers.items():
        leaves[name].parent[leaves[name].key] = value

    trial = Transaction()  # it is never committed
    for groups, entries in modules:
        state_dict.prepare_load(groups, entries, trial)
    for name, value in state.items():
        if isinstance(value, Optimizer):
            prepare_optimizer_load(value, dicts[name], trial)
    for name, value in values.items():
        if isinstance(value, StoredValues):
            reader.require_whole(name)
        else:
            reader.require(name, value)
    return bulk


def _load_stored(reader: Reader, name: str, entry: StoredValues, transaction: Transaction) -> None:
    """Each rank reads a share of the rows, and sends them on."""
    shards, table, ranks = entry.shards, entry.table, entry.shards.ranks
    with ranks.together():
        transaction.replace_stored_rows(shards.storage, table)
    pieces = reader.records(name, ranks.rank, ranks.size)
    deliver(shards, table, shards.placements[table], pieces, _values.PIECE_BYTES)
