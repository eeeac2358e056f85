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
from ..._config.quantity import PREV_ITER
from ..._ops import PendingDecay, apply_decay
from ..._storage.clock import Progress
from ..._tables.transaction import Transaction
from .._values import ShardedValues
from .arrays import ArrayShards, key_of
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
    if (found := first_line(saved)) != own:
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


def with_own_rows(groups: Sequence[ArrayShards], state_dict: Mapping[str, Any]) -> dict[str, Any]:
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


def is_torchrecs(state_dict: Mapping[str, Any]) -> bool:
    """Whether a module's own entries are only weights, as an ``EmbeddingBagCollection`` has."""
    return all(key.endswith(".weight") for key in state_dict)


def prepare_load(
    groups: Sequence[Shards], state_dict: Mapping[str, Any], transaction: Transaction
) -> list[str]:
    """Raises ValueError unless the dict fits. Returns its unexpected keys."""
    entries, has_only_weights = Entries(state_dict), is_torchrecs(state_dict)
    if not has_only_weights:
        require_own_version(entries.scalar(VERSION_KEY))
    for shards in groups:
        prefixes = [f"{TABLES_KEY}.{name}." for name in shards.group.names]
        for table, prefix in enumerate(prefixes):
            if not has_only_weights:
                saved = entries.tensor(prefix + LAYOUT_KEY)
                _require_fit(shards, table, saved)
            for key, own in shards.entries(table).items():
                if key in ("weight", "rows") or not has_only_weights:
                    _prepare_copy(prefix + key, own, entries.tensor(prefix + key), transaction)
        refusal = "" if has_only_weights else _refusal_to_train(shards, entries, prefixes)
        if has_only_weights:
            transaction.on_commit(shards.table_set.forgive_decay)
        elif refusal:
            for table, prefix in enumerate(prefixes):
                _prepare_owed_decay(shards, table, entries, prefix, transaction)
                entries.skip(prefix)
        else:
            transaction.resume(shards.table_set, read_progress(entries, prefixes))
        transaction.on_commit(setattr, shards.table_set.updater, "refusal", refusal)
    return list(entries.unread)


def _prepare_copy(label: str, own: Tensor, saved: Tensor, transaction: Transaction) -> None:
    if isinstance(own, ShardedValues):
        transaction.copy(own.local, own.part_of(label, saved))
    elif isinstance(own, StoredValues):
        own.require_current(label, saved)


# Tables that name no optimizer load the rows of any run.


def first_line(layout: Tensor) -> str:
    return decode_text(layout.tolist()).partition("\n")[0]


def stored_layout(line: str) -> dict[str, Any] | None:
    """``None`` for a table in memory."""
    return json.loads(line.removeprefix("ssd ")) if line.startswith("ssd ") else None


def _require_fit(shards: Shards, table: int, saved: Tensor) -> None:
    def without_rule(line: str) -> object:
        return (layout := stored_layout(line)) and layout | {"optimizer": None, "states": None}

    own = shards.layout(table)
    if shards.group.names_optimizer or without_rule(first_line(saved)) != without_rule(own):
        require_layout(shards.group.names[table], saved, own)


def _refusal_to_train(shards: Shards, entries: Entries, prefixes: Sequence[str]) -> str:
    """Empty if the tables can go on with the saved run. Otherwise, the error of a backward."""
    if shards.group.names_optimizer:
        return ""
    rules = (first_line(entries.tensor(prefix + LAYOUT_KEY)) for prefix in prefixes)
    has_same_rules = all(rule == shards.layout(table) for table, rule in enumerate(rules))
    if has_same_rules and len({read_progress(entries, [each])[:2] for each in prefixes}) == 1:
        return ""
    return (
        f"the tables {shards.group.names} name no optimizer, so they have loaded only the rows of "
        "a run that had other ones; to train them, give them that run's optimizer and rates"
    )


def owed_decay(entries: Entries, prefix: str, device: torch.device) -> PendingDecay | None:
    """Of the saved run, if it had global weight decay."""
    layout = entries.tensor(prefix + LAYOUT_KEY)
    if (decay := Settings.read(layout).decay) is None:
        if PREV_ITER.name in first_line(layout):
            raise ValueError(
                f"{prefix}* is owed global weight decay, which version 1 does not record; give the "
                "tables the optimizer and the weight decay that they were trained with"
            )
        return None
    step, rate, *_ = read_progress(entries, [prefix])
    rates = torch.tensor([rate], dtype=torch.float64, device=device)
    return PendingDecay(rates, torch.tensor([step], device=device), *decay)


def _prepare_owed_decay(
    shards: Shards, table: int, entries: Entries, prefix: str, transaction: Transaction
) -> None:
    """The rows of a stored table are paid as they are read."""
    if not isinstance(shards, ArrayShards):
        return
    weights, rows = shards.entries(table)["weight"].local, shards.box(table).rows
    if (decay := owed_decay(entries, prefix, weights.device)) is None or not rows:
        return
    saved = entries.tensor(label := prefix + PREV_ITER.name)
    # Column-wise shards have a step each, on which they agree.
    own = torch.empty([len(rows), *[1] * (saved.dim() - 1)], dtype=torch.int64, device="cpu")
    corner = [rows.start, *(saved.corner[1:] if isinstance(saved, ShardedValues) else [0])]
    steps = ShardedValues(saved.shape, own, corner[: own.dim()]).part_of(label, saved)
    transaction.on_commit(apply_decay, weights, own.copy_(steps).view(-1).to(weights.device), decay)
