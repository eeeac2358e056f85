"""The optimizers of shards. They stay valid through a reshard."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..._ranks import Ranks
from ...optim import EmbeddingFusedOptimizer, KeyValueEmbeddingFusedOptimizer
from .arrays import ArrayShards
from .other_plan import in_own_plan
from .shards import Shards


class ShardsOptimizer(EmbeddingFusedOptimizer):
    """``state`` has this rank's shards; the state dict has whole tables, of which they are part."""

    def __init__(self, shards: ArrayShards) -> None:
        super().__init__(shards.table_set)
        self._shards = shards

    def peers(self) -> Ranks:
        return self._shards.ranks

    def _max_gradient(self) -> float | None:
        return self._shards.group.options.max_gradient

    def with_own_rows(self, saved: Any) -> Any:
        self.peers().require_same("their optimizers' steps", [repr(_entry(saved, "step"))])
        found = [_entry(_entry(saved, "state"), name) for name in self._names]
        found = [each if isinstance(each, Mapping) else {} for each in found]
        moved = in_own_plan(self._shards, self._shards.storage.quantities[1:], found)
        states = {n: {**old, **new} for n, old, new in zip(self._names, found, moved, strict=True)}
        return {**saved, "state": states} if any(moved) else saved

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                key: each for key, each in self._shards.entries(table).items() if key != "weight"
            }
            for table, name in enumerate(self._names)
        }

    def _copy_of(self, label: str, own: Any, saved: Any) -> tuple[Tensor, Tensor]:
        return own.local, own.part_of(label, saved)


def _entry(saved: object, key: str) -> Any:
    return saved.get(key) if isinstance(saved, Mapping) else None


class StoredShardsOptimizer(KeyValueEmbeddingFusedOptimizer):
    """A load or a step that fails on one rank fails on all."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards.table_set)
        self._ranks, self._group_of_tables = shards.ranks, shards.group

    def _max_gradient(self) -> float | None:
        return self._group_of_tables.options.max_gradient

    def peers(self) -> Ranks:
        return self._ranks

    def _failing_together(self) -> AbstractContextManager[None]:
        return self._ranks.together() if self._ranks.size > 1 else nullcontext()
