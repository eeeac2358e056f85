"""The state dict of sharded tables. It goes table by table, and says nothing of plan or groups."""

import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._config import checks
from ..._config.entries import VERSION_KEY, Entries, decode_text, encode_text, require_version
from ..._config.optimizer import MAX_STEP, Decay
from ..._storage.clock import Progress
from ..._tables.transaction import Transaction
from .._values import ShardedValues
from .memory import MemoryShards, key_of
from .other_plan import in_own_plan
from .shards import Shards
from .stored_values import StoredValues

FORMAT_VERSION = 2
TABLES_KEY = "embedding_bags"
LAYOUT_KEY = "layout"
PROGRESS_TYPES = {"step": torch.int64, "learning_rate": torch.float64, "seed": torch.int64}

_LAYOUT_BYTES = 512


class Settings(NamedTuple):
    """The second line of a table's layout, which need not match. Version 1 has none.

    They have no entries of their own, since torch's loader refuses a checkpoint that lacks one.
    """

    starting_rate: float | None = None
    decay: Decay | None = None  # if the tables decay globally

    @classmethod
    def read(cls, layout: Tensor) -> "Settings":
        if not (line := decode_text(layout.tolist()).partition("\n")[2]):
            return cls()
        starting_rate, decay = json.loads(line)
        return cls(starting_rate, decay and Decay(*decay))


def read_progress(entries: Entries, prefixes: Sequence[str]) -> Progress:
    """That of the tables whose keys begin so. They are to share one clock, so they must agree."""
    found = [
        Progress(
            checks.integer(entries.scalar(f"{p}step"), f"{p}step", 0, MAX_STEP),
            checks.non_negative(entries.scalar(f"{p}learning_rate"), f"{p}learning_rate"),
            checks.integer(entries.scalar(f"{p}seed"), f"{p}seed", -(2**63), 2**63 - 1),
            Settings.read(entries.tensor(p + LAYOUT_KEY)).starting_rate,
        )
        for p in prefixes
    ]
    for prefix, progress in zip(prefixes, found, strict=True):
        if progress[:2] != found[0][:2]:
            raise ValueError(
                f"{prefixes[0]}* and {prefix}* differ in step or learning rate, but here they "
                "share one optimizer; give them different optimizer keys"
            )
    return found[0]


def own_entries(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those of the module whose keys begin with ``prefix``, without it."""
    starts = (prefix + VERSION_KEY, f"{prefix}{TABLES_KEY}.")
    return {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(starts)}


def version_entry() -> Tensor:
    return torch.tensor([FORMAT_VERSION], device="cpu")


def require_own_version(version: object) -> None:
    require_version("the state dict of sharded tables", version, FORMAT_VERSION)


def require_layout(table: str, saved: Tensor, own: str) -> None:
    if (found := decode_text(saved.tolist()).partition("\n")[0]) != own:
        raise ValueError(f"table {table!r} was saved with '{found}', but here it has '{own}'")


def table_entries(shards: Shards, table: int) -> dict[str, Tensor]:
    progress = shards.table_set.clock.progress()
    settings = Settings(progress.starting_rate, shards.table_set.options.config.global_decay)
    layout = encode_text(f"{shards.layout(table)}\n{json.dumps(settings)}", _LAYOUT_BYTES)
    scalars = {
        name: torch.tensor([getattr(progress, name)], dtype=dtype, device="cpu")
        for name, dtype in PROGRESS_TYPES.items()
    }
    return {**shards.entries(table), LAYOUT_KEY: layout, **scalars}


class TableAttributes:
    """Makes each key a chain of attributes, as ``get_model_state_dict`` expects."""

    def __init__(self, places: Mapping[str, tuple[Shards, int]]) -> None:
        self.__places = places

    def __getattr__(self, name: str) -> SimpleNamespace:
        if name.startswith("_TableAttributes") or name not in self.__places:
            raise AttributeError(name)
        return SimpleNamespace(**table_entries(*self.__places[name]))


def with_own_rows(groups: Sequence[MemoryShards], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The dict as if it had been saved under the present plan. All ranks call this."""
    result = dict(state_dict)
    for shards in groups:
        prefixes = [f"{TABLES_KEY}.{name}." for name in shards.group.names]
        keys = list(map(key_of, shards.storage.quantities))
        saved = [{key: state_dict.get(prefix + key) for key in keys} for prefix in prefixes]
        moved = in_own_plan(shards, shards.storage.quantities, saved)
        for prefix, entries in zip(prefixes, moved, strict=True):
            result |= {prefix + key: entry for key, entry in entries.items()}
    return result


def summary(groups: Sequence[Shards], state_dict: Mapping[str, Any]) -> list[str]:
    """What the ranks' dicts must share. After a crash while saving, their steps may differ."""
    lines = ["tables" if state_dict else "no tables"]
    for name in (shards.group.names[0] for shards in groups):
        step = state_dict.get(f"{TABLES_KEY}.{name}.step")
        is_readable = type(step) is Tensor and step.numel() == 1 and not step.is_meta
        lines.append(
            f"table {name!r} at step {step.item() if step is not None and is_readable else None}"
        )
    return lines


def prepare_load(
    groups: Sequence[Shards], state_dict: Mapping[str, Any], transaction: Transaction
) -> list[str]:
    """Raises ValueError unless the dict fits. Returns its unexpected keys."""
    entries = Entries(state_dict)
    require_own_version(entries.scalar(VERSION_KEY))
    for shards in groups:
        prefixes = [f"{TABLES_KEY}.{name}." for name in shards.group.names]
        for table, prefix in enumerate(prefixes):
            name = shards.group.tables[table].name
            require_layout(name, entries.tensor(prefix + LAYOUT_KEY), shards.layout(table))
            for key, own in shards.entries(table).items():
                saved = entries.tensor(prefix + key)
                if isinstance(own, ShardedValues):
                    transaction.copy(own.local, own.part_of(prefix + key, saved))
                elif isinstance(own, StoredValues):
                    own.require_current(prefix + key, saved)
        transaction.resume(shards.table_set, read_progress(entries, prefixes))
    return list(entries.unread)
