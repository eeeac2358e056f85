"""What a flush records beside the rows. docs/formats.md describes it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _checks
from .._enums import SPARSE_TYPES
from .._layout import Quantity
from .._specs import TableSpec
from .._state_dict import Entries, require_version
from ._arguments import Initializer

FORMAT_VERSION = 2
STATE_DICT_VERSION = 1


class Progress(NamedTuple):
    step: int
    learning_rate: float
    seed: int
    edits: int  # changes to rows outside a step
    starting_rate: float | None  # version 1 has none


def describe_layout(
    specs: Sequence[TableSpec],
    table_names: list[str] | None,
    optimizer: str,
    quantities: Sequence[Quantity],
    initializer: Initializer,
) -> dict[str, Any]:
    """All that gives stored bytes their meaning, and other rows their value."""
    weights, *states = quantities
    return {
        "embedding_specs": [[spec.rows, spec.dim] for spec in specs],
        "table_names": table_names,
        "optimizer": optimizer,
        "weights_precision": SPARSE_TYPES[weights.dtype].value,
        "states": [[s.name, str(s.dtype).removeprefix("torch."), s.initial_value] for s in states],
        "ssd_init_seed": initializer.seed,
        "ssd_uniform_init_lower": initializer.lower,
        "ssd_uniform_init_upper": initializer.upper,
    }


def encode(
    layout: dict[str, Any], scalars: Mapping[str, Any], starting_rate: float, edits: int
) -> str:
    """``scalars`` are the module's buffers."""
    step, rate, seed = (scalars[name].item() for name in ("iter", "learning_rate_tensor", "seed"))
    progress = Progress(step, rate, seed, edits, starting_rate)
    return json.dumps({"format_version": FORMAT_VERSION, "layout": layout, **progress._asdict()})


def decode(text: str, layout: dict[str, Any], directory: str) -> Progress:
    """Raises ValueError unless the record is of this layout."""
    record = json.loads(text)
    require_version(f"the store in {directory}", record["format_version"], FORMAT_VERSION)
    for name, own in layout.items():
        if (stored := record["layout"][name]) != own:
            raise ValueError(f"the store in {directory} has {name} {stored}, but the module {own}")
    record.setdefault("starting_rate", None)
    return Progress(*(record[name] for name in Progress._fields))


def init_seed(text: str) -> Any:
    """The stored ``ssd_init_seed``. ``decode`` reports a record that has none."""
    return json.loads(text).get("layout", {}).get("ssd_init_seed", 0)


class NeedsSnapshot(Tensor):
    """An entry of a state dict whose rows have not been saved. Saving it would lose them."""

    has_snapshot: Callable[[], bool] | None = None  # lost when the entry is copied

    def _saveable(self) -> Tensor:
        if self.has_snapshot is None or not self.has_snapshot():
            raise RuntimeError(
                "a state dict holds no rows of stored tables, so it cannot be saved or copied "
                "alone; first call snapshot(directory) on them, and load_snapshot() before loading"
            )
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._saveable().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._saveable().clone()

    def data_ptr(self) -> int:
        """How safetensors reads a tensor."""
        return self._saveable().data_ptr()


def require_same_rows(entries: Mapping[str, Any], own: Mapping[str, Tensor]) -> float:
    """Raises ValueError unless a state dict has the ``own`` values. Returns its learning rate."""
    saved = Entries(entries)
    require_version("the state dict", saved.scalar("_format_version"), STATE_DICT_VERSION)
    for name, value in own.items():
        if saved.scalar(name) != value.item():
            raise ValueError(
                f"the state dict has {name} {saved.scalar(name)}, but the store {value.item()}. "
                "It holds no rows: first call load_snapshot() with the snapshot made beside it"
            )
    return _checks.non_negative(saved.scalar("learning_rate_tensor"), "learning_rate_tensor")
