"""The sharded module that users hold."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .. import _checks, _parameters
from .._jagged import is_keyed_jagged, restore_duplicates
from .._lookups import effect_of
from .._optimizer import MAX_STEP
from .._wrappers import KnowsItsWrappers
from ..optim import CombinedOptimizer
from . import _pretrained, _state_dict
from ._batch import BatchReader, Feature
from ._memory import MemoryShards
from ._memory_move import MemoryMove
from ._optimizers import ShardsOptimizer
from ._placements import Placement
from ._plan import ShardingPlan, read_plan
from ._planner import complete_plan
from ._ranks import Ranks
from ._shards import PIECE_BYTES, LocalShard, Shards
from ._step import Embeddings, Stepper
from ._stored import open_stored
from ._stored_move import StoredMove
from ._table import Table, features_of, read_tables


class ShardedEmbeddingBags(KnowsItsWrappers):
    """Tables spread over ranks. Every rank feeds its own batch and gets its own output.

    All ranks make the same calls in the same order. docs/distributed.md describes the arguments.
    The shards are neither parameters nor buffers, so DDP leaves them alone.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        fused_params: Mapping[str, Any] | None = None,
        plan: Mapping[str, Placement] | None = None,
        *,
        process_group: Any = None,
        device: torch.device | str | int | None = None,
        gradient_division: bool = True,
    ) -> None:
        super().__init__()
        ranks = self._ranks = Ranks.of(process_group, _read_device(device))
        with ranks.together():
            tables, groups = read_tables(tables, fused_params)
            self._plan = complete_plan(tables, groups, ranks.size, plan)
        ranks.require_same("their tables", [repr(replace(t, fused_params=None)) for t in tables])
        ranks.require_same(
            "fused_params", [f"{g.names}: {g.settings()}, {g.on_ssd=}" for g in groups]
        )
        ranks.require_same("gradient_division", [str(bool(gradient_division))])
        self._require_same_plan(self._plan)
        seed = ranks.gather_values(int(torch.randint(MAX_STEP, (1,), device="cpu")))[0]

        with ranks.together():
            self._in_memory = [
                MemoryShards(group, [self._plan[name] for name in group.names], ranks, seed)
                for group in groups
                if not group.on_ssd
            ]
        self._on_ssd = open_stored([g for g in groups if g.on_ssd], self._plan, ranks, seed)
        self._groups: list[Shards] = [*self._in_memory, *self._on_ssd]
        self._move(self._plan, PIECE_BYTES)  # a directory may be of another plan
        self._places = {n: (g, t) for g in self._groups for t, n in enumerate(g.group.names)}
        self._features = [Feature(name, table) for table in tables for name in features_of(table)]
        self._output_dtype = groups[0].options.output_dtype
        self._reader = BatchReader(
            self._features, groups[0].options.bounds_check_mode, ranks.device
        )
        self._gradient_factor = 1 / ranks.size if gradient_division else 1.0
        self._stepper = Stepper(self._groups, self._features, ranks, self._gradient_factor)
        self._fused_optimizer: CombinedOptimizer | None = None
        # Autograd calls a backward only on the way to something that requires a gradient.
        self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=ranks.device))
        _parameters.give_role(self.placeholder_autograd_tensor, _parameters.ANCHOR)
        if pending := [shards.pending for shards in self._in_memory if shards.pending is not None]:
            self.pending_gradients = nn.ModuleList(pending)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        *,
        batch_size_per_feature: Sequence[int] | None = None,
    ) -> Tensor | Embeddings:
        """Looks up this rank's batch. The output's backward updates the tables on all ranks."""
        sizes = batch_size_per_feature
        inputs = indices, offsets, per_sample_weights, feature_requires_grad, sizes
        anchor = self.placeholder_autograd_tensor
        output = self._stepper.run(self._reader, inputs, anchor, self._output_dtype)
        if not is_keyed_jagged(indices):
            return output
        if isinstance(output, Embeddings):
            return output  # the reader has refused duplicates
        return restore_duplicates(output, indices, [each.table.dim for each in self._features])

    @property
    def plan(self) -> ShardingPlan:
        return self._plan

    @property
    def feature_names(self) -> list[str]:
        """In the order of the batch and of the output."""
        return [feature.name for feature in self._features]

    @property
    def bounds_check_warning(self) -> Tensor:
        """The number of faults repaired in this rank's batches."""
        return torch.tensor([self._reader.fault_count], device="cpu")

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        """An optimizer for each group of tables with equal fused parameters."""
        if self._fused_optimizer is None:
            optimizers = [
                *(ShardsOptimizer(shards) for shards in self._in_memory if shards._is_fused),
                *(shards.module.fused_optimizer for shards in self._on_ssd),
            ]
            if not optimizers:
                raise ValueError("the tables' optimizer is NONE; use a ShardedSparseOptimizer")
            self._fused_optimizer = CombinedOptimizer(optimizers)
        return self._fused_optimizer

    def reshard(self, plan: Mapping[str, Placement], *, piece_bytes: int = PIECE_BYTES) -> None:
        """Moves the tables that ``plan`` names, with their states. Call it between batches.

        A rank sends and receives at most ``piece_bytes`` at once. After an error, the old plan
        holds.
        """
        ranks, groups = self._ranks, [shards.group for shards in self._groups]
        with ranks.together():
            new = {**self._plan, **read_plan(plan, groups, ranks.size)}
            limit = _checks.integer(piece_bytes, "piece_bytes", 1, 2**40)
            if any(shards.has_gradient() for shards in self._in_memory):
                raise ValueError("the tables have a gradient; reshard after the optimizer's step")
        self._require_same_plan(new, f"piece_bytes={limit}")
        if new == dict(self._plan):
            return
        self._move(new, limit)
        self._plan = ShardingPlan(new, groups, ranks.size)
        self._stepper.is_current = False
        self._stepper = Stepper(self._groups, self._features, ranks, self._gradient_factor)

    def _move(self, plan: Mapping[str, Placement], piece_bytes: int) -> None:
        with self._ranks.together():
            in_memory = MemoryMove(self._in_memory, plan, self._ranks, piece_bytes)
        on_ssd = StoredMove(self._on_ssd, plan, self._ranks, piece_bytes)
        in_memory.run()
        on_ssd.run()  # last, since it ends by recording the new plan on disk
        in_memory.commit()
        on_ssd.commit()

    def _require_same_plan(self, plan: Mapping[str, Placement], *more: str) -> None:
        self._ranks.require_same("the plan", [*(f"{n!r}: {at}" for n, at in plan.items()), *more])

    def _place(self, table: str) -> tuple[Shards, int]:
        if table not in self._places:
            raise ValueError(f"no table is named {table!r}; the tables are {list(self._plan)}")
        return self._places[table]

    def local_shard(self, table: str) -> LocalShard | None:
        """Views of what this rank holds of a table, if anything."""
        shards, position = self._place(table)
        return shards.local_shard(position)

    def load_pretrained(self, table: str, vectors: Any, ids: Tensor | None = None) -> None:
        """Sets all rows, or those of ``ids``. Every rank is given the same, and keeps its part.

        ``vectors`` is read in slices, so it may be a tensor or an array that maps a file.
        """
        with self._ranks.together():
            _pretrained.check_vectors(*self._place(table), vectors, ids)
        with self._ranks.together():
            _pretrained.load_vectors(*self._place(table), vectors, ids)

    def freeze(self, tables: Iterable[str] | None = None) -> None:
        """Stops training the tables with these names; by default, all."""
        for shards, positions in self._choose(tables):
            shards.module.freeze(positions)

    def unfreeze(self, tables: Iterable[str] | None = None) -> None:
        for shards, positions in self._choose(tables):
            shards.module.unfreeze(positions)

    def _choose(self, tables: Iterable[str] | None) -> list[tuple[Shards, list[int]]]:
        names = self._plan if tables is None else [tables] if isinstance(tables, str) else tables
        places = [self._place(name) for name in names]
        return [(g, [table for shards, table in places if shards is g]) for g in self._groups]

    @property
    def frozen_tables(self) -> list[str]:
        places = [(name, *self._places[name]) for name in self._plan]
        return [name for name, shards, table in places if table not in shards.module._trainable]

    def apply_pending_weight_decay(self) -> None:
        """Stores every row with the global weight decay that it is owed."""
        for shards in self._groups:
            shards.module.apply_pending_weight_decay()

    def flush(self) -> None:
        """Commits the SSD tables on every rank."""
        with self._ranks.together():
            for shards in self._on_ssd:
                shards.module.flush()

    def close(self, flush: bool = True) -> None:
        """Frees this rank's SSD directories. Without ``flush``, the last flush is what remains."""
        with contextlib.ExitStack() as even_if_one_fails:
            for shards in self._on_ssd:
                even_if_one_fails.callback(shards.module.close, flush)

    def train(self, mode: bool = True) -> "ShardedEmbeddingBags":
        for shards in self._groups:
            shards.module.train(mode)
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for shards in self._in_memory:
            shards.drop_gradient()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """As in the unsharded module, a cast such as ``half()`` changes only the output."""
        anchor = self.placeholder_autograd_tensor
        target, output_dtype = effect_of(fn, anchor, self._output_dtype)
        if target != anchor.device:
            raise ValueError(
                f"the shards cannot move from {anchor.device} to {target}; pass device to the "
                "constructor"
            )
        self._output_dtype = output_dtype
        return super()._apply(fn, recurse)

    # Every key of the state dict is an attribute, as torch.distributed.checkpoint expects.
    @property
    def _format_version(self) -> Tensor:
        return _state_dict.version_entry()

    @property
    def embedding_bags(self) -> _state_dict.TableAttributes:
        return _state_dict.TableAttributes(self._places)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _state_dict.VERSION_KEY] = self._format_version
        for name in self._plan:
            for key, entry in _state_dict.table_entries(*self._places[name]).items():
                destination[f"{prefix}{_state_dict.TABLES_KEY}.{name}.{key}"] = entry

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = _state_dict.own_entries(state_dict, prefix)
        rest = {key: value for key, value in state_dict.items() if key[len(prefix) :] not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not own:
            missing_keys += [prefix + key for key in _state_dict.own_entries(self.state_dict(), "")]
            return
        try:
            commit, unexpected = _state_dict.prepare_load(self._groups, own)
        except ValueError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
            return
        unexpected_keys += [prefix + key for key in unexpected]
        commit()

    def _averaged_by(self, wrapper: AveragedModel) -> None:
        raise ValueError(
            "AveragedModel is not supported with sharded tables, which it would never update; "
            "give it only the model's dense part"
        )

    def extra_repr(self) -> str:
        return str(self._plan)


def _read_device(given: torch.device | str | int | None) -> torch.device:
    device = torch.get_default_device() if given is None else torch.device(given)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; allowed are cpu and cuda")
    return torch.empty(0, device=device).device  # with its index, as a tensor's has
