"""Saves and loads a job's modules, optimizers and values.

Torch's own ``save`` and ``load`` serve for tables in memory. These add SSD tables, other column
shards, and a load that checks all of the checkpoint before anything changes.
"""

import contextlib
import os
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._config import checks
from ..._config.entries import entries_under, mark_loaded_apart
from ..._config.quantity import PREV_ITER
from ..._config.table import rows_of
from ..._interrupts import interruptible_at_checks
from ..._modules.ssd import SSDTableBatchedEmbeddingBags
from ..._ranks import Ranks
from ..._tables.transaction import Transaction
from .._shards import state_dict
from .._shards.shards import Shards
from .._shards.stored_values import StoredValues
from .._values import Placeholder, ShardedValues
from . import index, per_rank, stored_rows
from .contents import Contents, Leaf, leaves_of
from .reader import Reader, plain_name


def save_checkpoint(
    state: Mapping[str, Any],
    directory: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    process_group: Any = None,
) -> None:
    """Saves modules, optimizers and plain values as one checkpoint. All ranks call it alike.

    Args:
        state: What is to be saved, by name. A value that differs by rank is saved for each.
        directory: A path that all ranks see.
        overwrite: Replaces a checkpoint that is there. That is readable until this one is whole.
        process_group: The ranks that take part; by default, all.

    Example:
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table, save_checkpoint
        >>> bags = ShardedEmbeddingBags([Table("user", 1000, 16)])
        >>> save_checkpoint({"bags": bags, "optimizer": bags.fused_optimizer}, "checkpoint")
    """
    from .writer import write_checkpoint  # slow to import

    ranks = _ranks_of(process_group)
    with interruptible_at_checks(), contextlib.ExitStack() as locks:
        with ranks.together():
            path = Path(checks.local_path(directory, "directory"))
            if index.exists(path) and not overwrite:
                raise FileExistsError(
                    f"there is a checkpoint in {directory} already; overwrite=True replaces it"
                )
            contents = Contents(state)
            for tables in contents.named_tables():
                tables.require_saveable(ranks)
            own_stores: dict[str, Any] = {}
            for module in _ssd_modules(contents):
                locks.enter_context(module.store.cache)
                own_stores |= module.entries(ranks)
            entries = {name: leaf.value for name, leaf in _flatten(contents.dicts).items()}
        modules = tuple(f"{n}." for n, value in state.items() if isinstance(value, nn.Module))
        entries = per_rank.rename(entries, {n for n in entries if n.startswith(modules)}, ranks)
        stored_rows.add_sharded(entries)
        write_checkpoint(entries | own_stores, path, ranks)


def load_checkpoint(
    state: MutableMapping[str, Any], directory: str | os.PathLike[str], *, process_group: Any = None
) -> None:
    """Loads a checkpoint under any plan and number of ranks. All ranks call it alike.

    If it does not fit or is damaged, all ranks raise, and nothing has changed.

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
    with Transaction(ranks) as transaction:
        with ranks.together():
            reader = transaction.hold(contextlib.closing(Reader(directory, ranks)))
            contents = Contents(state, reader)
            # Before version 3, the rows of an unsharded SSD module were in a snapshot.
            own_stores = [each for each in _ssd_modules(contents) if each.record_name in reader]
            leaves = _flatten(contents.dicts)
            tensors = _load_headers(reader, contents, leaves, sharded := Transaction())
            _check_unsharded_modules(contents, own_stores)
            stored = {n: t for n, t in tensors.items() if isinstance(t, StoredValues)}
            reader.prepare({n: t for n, t in tensors.items() if n not in stored}, transaction)
            sharded.add_to(transaction)
            for module in own_stores:
                module.prepare(reader, transaction)
            contents.prepare(state, transaction)
        stored_rows.prepare_sharded(reader, stored, transaction)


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


class _ShardedModule(NamedTuple):
    parent: dict[str, Any]  # the state dict that has its keys
    prefix: str
    name: str  # what its entries' names begin with in the checkpoint
    entries: dict[str, Any]  # without the prefix
    groups: list[Shards]


def _sharded_modules(leaves: Mapping[str, Leaf]) -> list[_ShardedModule]:
    modules: dict[tuple[int, str], _ShardedModule] = {}
    for name, leaf in leaves.items():
        if (prefix := _module_prefix(leaf)) is not None:
            if (place := (id(leaf.parent), prefix)) not in modules:
                entries = state_dict.own_entries(leaf.parent, prefix)
                start = name.removesuffix(str(leaf.key).removeprefix(prefix))
                modules[place] = _ShardedModule(leaf.parent, prefix, start, entries, [])
            if leaf.value.shards not in modules[place].groups:
                modules[place].groups.append(leaf.value.shards)
    return list(modules.values())


def _ssd_modules(contents: Contents) -> list[stored_rows.Unsharded]:
    """A checkpoint has their rows, so it frees their state dicts of the need for a snapshot."""
    found: dict[nn.Module, stored_rows.Unsharded] = {}
    for name, prefix, module in contents.unsharded_modules():
        if isinstance(module, SSDTableBatchedEmbeddingBags):
            entries, key = contents.dicts[name], f"{prefix}_edits"
            entries[key] = entries[key].as_subclass(Tensor)
            start = plain_name(f"{name}.{prefix}")
            found.setdefault(module, stored_rows.Unsharded(start, module.table_set))
    return list(found.values())


def _load_headers(
    reader: Reader, contents: Contents, leaves: dict[str, Leaf], sharded: Transaction
) -> dict[str, Tensor]:
    """Reads all that is not filled in place, and checks it. Returns what is left to read.

    The changes to sharded modules go to ``sharded``.
    """
    for leaf in leaves.values():
        if isinstance(leaf.value, StoredValues):
            leaf.parent[leaf.key] = leaf.value.for_loading()
    copies = set(map(id, contents.copy_small_tensors()))
    modules = _sharded_modules(leaves)
    copies |= {id(v) for m in modules for v in m.entries.values() if not isinstance(v, Placeholder)}

    values = {name: leaf.value for name, leaf in leaves.items()}
    tensors = {n: v for n, v in values.items() if isinstance(v, Tensor) and id(v) not in copies}
    headers = {n: value for n, value in values.items() if n not in tensors}
    _require(reader, headers)
    reader.load(headers)
    for name, value in headers.items():
        leaves[name].parent[leaves[name].key] = value
    for module in modules:
        _add_last_updates(reader, module)
        # Its own load is a collective, which would hang if another module raised on one rank.
        state_dict.prepare_load(module.groups, module.entries, sharded)
        mark_loaded_apart(module.parent, module.prefix)
    _require(reader, tensors)
    return tensors


def _add_last_updates(reader: Reader, module: _ShardedModule) -> None:
    """Tables that name no optimizer have no ``prev_iter``, but need it to pay the rows' decay."""
    for shards in module.groups:
        for table in [] if shards.group.names_optimizer else shards.group.tables:
            key = f"{state_dict.TABLES_KEY}.{table.name}.{PREV_ITER.name}"
            if module.name + key in reader:
                module.entries[key] = reader.last_updates(
                    module.name + key, rows_of(table), table.dim
                )


def _require(reader: Reader, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, StoredValues):
            reader.require_whole(name)
        else:
            reader.require(name, value)


def _check_unsharded_modules(contents: Contents, own_stores: list[stored_rows.Unsharded]) -> None:
    """Those that get their rows from the checkpoint are checked against its record instead."""
    replaced = {each.tables for each in own_stores}
    for name, prefix, module in contents.unsharded_modules():
        if module.table_set not in replaced:
            module.check_state_dict(entries_under(prefix, contents.dicts[name]))
