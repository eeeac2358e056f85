"""The state dict of sharded tables. It goes table by table, and says nothing of plan or groups."""

import json
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._layout import WEIGHTS, Quantity
from .._optimizer import MAX_STEP
from .._rows import Decay
from .._state_dict import Entries, decode_text, encode_text, require_version
from .._tables import Tables
from ._shards import Shards
from ._values import ShardedValues, StoredValues

FORMAT_VERSION = 2
VERSION_KEY = "_format_version"
TABLES_KEY = "embedding_bags"
LAYOUT_KEY = "layout"

# Every layout takes the same room, since checkpoints that load in place compare shapes first.
_LAYOUT_BYTES = 512


CLOCK_TYPES = {"step": torch.int64, "learning_rate": torch.float64, "seed": torch.int64}


class Settings(NamedTuple):
    """The second line of a table's layout, which need not match. Version 1 has none.

    New entries would not do: torch's loader refuses a checkpoint that lacks one.
    """

    starting_rate: float | None = None
    decay: Decay | None = None  # if the tables decay globally

    @classmethod
    def read(cls, layout: Tensor) -> "Settings":
        if not (line := decode_text(layout.tolist()).partition("\n")[2]):
            return cls()
        starting_rate, decay = json.loads(line)
        return cls(starting_rate, decay and Decay(*decay))


class Clock(NamedTuple):
    """The scalars that the tables of a group share."""

    step: int
    learning_rate: float
    seed: int
    starting_rate: float | None

    @classmethod
    def of(cls, module: Tables[Any]) -> "Clock":
        return cls(
            module.get_optimizer_step(),
            module.get_learning_rate(),
            int(module.seed),
            module._starting_rate,
        )

    @classmethod
    def read(cls, entries: Entries, prefixes: Sequence[str]) -> "Clock":
        clocks = [
            cls(
                _checks.integer(entries.scalar(f"{p}step"), f"{p}step", 0, MAX_STEP),
                _checks.non_negative(entries.scalar(f"{p}learning_rate"), f"{p}learning_rate"),
                _checks.integer(entries.scalar(f"{p}seed"), f"{p}seed", -(2**63), 2**63 - 1),
                Settings.read(entries.tensor(p + LAYOUT_KEY)).starting_rate,
            )
            for p in prefixes
        ]
        for prefix, clock in zip(prefixes, clocks, strict=True):
            if clock[:2] != clocks[0][:2]:
                raise ValueError(
                    f"{prefixes[0]}* and {prefix}* differ in step or learning rate, but here they "
                    "share one optimizer; give them different optimizer keys"
                )
        return clocks[0]

    def entries(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor([getattr(self, name)], dtype=dtype, device="cpu")
            for name, dtype in CLOCK_TYPES.items()
        }

    def store(self, module: Tables[Any]) -> None:
        module.set_optimizer_step(self.step)
        module._resume_learning_rate(self.learning_rate, self.starting_rate)
        module.seed.fill_(self.seed)


def key_of(quantity: Quantity) -> str:
    return "weight" if quantity.name == WEIGHTS else quantity.name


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
    settings = Settings(shards.module._starting_rate, shards.module._config.global_decay)
    layout = f"{shards.layout(table)}\n{json.dumps(settings)}"
    header = {LAYOUT_KEY: encode_text(layout, _LAYOUT_BYTES)}
    return {**shards.entries(table), **header, **Clock.of(shards.module).entries()}


class TableAttributes:
    """Makes each key a chain of attributes, as ``get_model_state_dict`` expects."""

    def __init__(self, places: Mapping[str, tuple[Shards, int]]) -> None:
        self.__places = places

    def __getattr__(self, name: str) -> SimpleNamespace:
        if name.startswith("_TableAttributes") or name not in self.__places:
            raise AttributeError(name)
        return SimpleNamespace(**table_entries(*self.__places[name]))


def prepare_load(
    groups: Sequence[Shards], state_dict: Mapping[str, Any]
) -> tuple[Callable[[], None], list[str]]:
    """Raises ValueError unless the dict fits. Returns what loads it, and its unexpected keys."""
    entries = Entries(state_dict)
    require_own_version(entries.scalar(VERSION_KEY))
    copies, clocks = [], []
    for shards in groups:
        prefixes = [f"{TABLES_KEY}.{name}." for name in shards.group.names]
        for table, prefix in enumerate(prefixes):
            name = shards.group.tables[table].name
            require_layout(name, entries.tensor(prefix + LAYOUT_KEY), shards.layout(table))
            for key, own in shards.entries(table).items():
                saved = entries.tensor(prefix + key)
                if isinstance(own, ShardedValues):
                    copies.append((own.local, own.part_of(prefix + key, saved)))
                elif isinstance(own, StoredValues):
                    own.require_current(prefix + key, saved)
        clocks.append(Clock.read(entries, prefixes))

    @torch.no_grad()
    def commit() -> None:
        for target, source in copies:
            target.copy_(source)
        for shards, clock in zip(groups, clocks, strict=True):
            clock.store(shards.module)
            shards.module._stop_decay(shards.module.frozen_tables)

    return commit, list(entries.unread)
