"""What a store's commit records beside the rows. docs/formats.md describes it."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _native
from .._config.entries import require_version
from .._config.enums import SPARSE_TYPES
from .._config.options import Options
from .._config.row_layout import RowLayout
from .._config.specs import TableSpec
from .clock import Progress
from .tracker import SavedCensuses

FORMAT_VERSION = 4


class Initializer(NamedTuple):
    """Gives a row that is not stored its weights."""

    seed: int
    lower: float
    upper: float

    def for_tables(self, specs: Sequence[TableSpec], options: Options) -> list[_native.Initializer]:
        """A table goes by its name or, if it has none, by its position. Counters start at zero."""
        blanks = {
            kind: bytes(RowLayout.of(kind[0], options.quantities, kind[1]).blank().tolist())
            for kind in {(spec.dim, spec.is_hashed) for spec in specs}
        }
        precision = SPARSE_TYPES[options.weights_precision].value
        return [
            _native.Initializer(
                self.key(options, table),
                spec.dim,
                precision,
                self.lower,
                self.upper,
                blanks[spec.dim, spec.is_hashed],
            )
            for table, spec in enumerate(specs)
        ]

    def key(self, options: Options, table: int) -> int:
        names = options.table_names or []
        name = names[table] if table < len(names) else table
        digest = hashlib.sha256(f"{self.seed}/{name}".encode()).digest()
        return int.from_bytes(digest[:8], "little")


class Record(NamedTuple):
    layout: dict[str, Any]
    progress: Progress
    edits: int  # the number of changes to rows outside a step
    shard: dict[str, Any] | None = None  # only in the stores of sharded tables
    censuses: SavedCensuses | None = None  # only beside the rows that they count

    @classmethod
    def decode(cls, text: str, directory: str) -> "Record":
        saved = json.loads(text)
        require_version(f"the store in {directory}", saved["format_version"], FORMAT_VERSION)
        saved.setdefault("starting_rate", None)  # version 1 has none
        progress = Progress(*map(saved.get, Progress._fields))
        return cls(
            saved["layout"], progress, saved["edits"], saved.get("shard"), saved.get("censuses")
        )

    def encode(self) -> str:
        header = {"format_version": FORMAT_VERSION, "layout": self.layout}
        rest = {"edits": self.edits, "shard": self.shard, "censuses": self.censuses}
        return json.dumps(header | self.progress._asdict() | rest)

    def of_progress(self) -> "Record":
        """Without what only a commit has. It then changes only with the tables."""
        return self._replace(shard=None, censuses=None)

    def require_layout(self, layout: dict[str, Any], directory: str) -> None:
        for name, own in layout.items():
            if (stored := self.layout[name]) != own:
                raise ValueError(
                    f"the store in {directory} has {name} {stored}, but the module {own}"
                )


def describe_layout(
    specs: Sequence[TableSpec], options: Options, initializer: Initializer
) -> dict[str, Any]:
    """All that gives stored bytes their meaning, and rows that are not stored their value."""
    states = options.config.states
    return {
        "embedding_specs": [[spec.declared_rows, spec.dim] for spec in specs],
        "table_names": options.table_names,
        "optimizer": options.config.type.value,
        "weights_precision": SPARSE_TYPES[options.weights_precision].value,
        "states": [[s.name, str(s.dtype).removeprefix("torch."), s.initial_value] for s in states],
        "ssd_init_seed": initializer.seed,
        "ssd_uniform_init_lower": initializer.lower,
        "ssd_uniform_init_upper": initializer.upper,
    }
