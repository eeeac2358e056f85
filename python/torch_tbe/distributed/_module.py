"""The sharded module that users hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._config import checks
from .._config.entries import ANCHOR_NAME, VERSION_KEY, is_loaded_apart
from .._config.enums import float_dtype
from .._config.optimizer import MAX_STEP
from .._config.table import Table, features_of
from .._interop.jagged import is_keyed_jagged, restore_duplicates
from .._interop.wrappers import KnowsItsWrappers
from .._modules.moves import effect_of
from .._tables import parameters
from .._tables.transaction import Transaction
from ..optim import CombinedOptimizer
from ._exchange.batch import BatchReader, Feature
from ._planning.groups import read_tables
from ._planning.placements import Placement
from ._planning.plan import ShardingPlan, costs_like, read_plan
from ._planning.planner import complete_plan
from ._ranks import Ranks
from ._shards import pretrained
from ._shards import state_dict as sharded_state_dict
from ._shards.lookup import ShardedLookup
from ._shards.memory import MemoryShards
from ._shards.memory_move import prepare_move
from ._shards.opening import open_stored
from ._shards.optimizers import ShardsOptimizer, StoredShardsOptimizer
from ._shards.outputs import Embeddings, PendingEmbeddings
from ._shards.shards import LocalShard, Shards
from ._shards.stored_move import StoredMove
from ._values import PIECE_BYTES


class ShardedEmbeddingBags(KnowsItsWrappers):
    """Tables spread over ranks. Every rank feeds its own batch and gets its own output.

    All ranks make the same calls in the same order. The shards are neither parameters nor buffers,
    so DDP leaves them alone. Without ``init_process_group``, a process is a world of one.

    Args:
        tables: Their features, in order, make up the batch and the output.
        fused_params: Arguments of ``TableBatchedEmbeddingBags`` for precision, bounds and the
            optimizer. With ``ssd_storage_directory`` or ``backend_type``, tables are stored, and
            take the arguments of ``SSDTableBatchedEmbeddingBags`` too.
        plan: Placements of some or all tables, by name. The planner places the others.
        process_group: The ranks to spread over; by default, all.
        device: ``cpu`` or ``cuda``. The module cannot move later.
        gradient_division: Divides the tables' gradient by the number of ranks, as DDP does.
        comm_dtype: What outputs and gradients travel as. ``torch.bfloat16`` or ``torch.float16``
            halves their bytes, and rounds them wherever their table lies.

    Shape:
        - Input: ``indices`` of shape ``[ids]`` and ``offsets`` of shape ``[features * bags + 1]``.
          Ranks may differ in both.
        - Output: ``[bags, sum of the features' dims]``; with sequence tables, ``Embeddings``.

    Example:
        >>> from torch_tbe import pack_bags
        >>> from torch_tbe.distributed import RowWise, ShardedEmbeddingBags, Table
        >>> tables = [Table("user", 1000, 16), Table("item", 500, 8)]
        >>> bags = ShardedEmbeddingBags(tables, {"learning_rate": 0.1}, plan={"user": RowWise()})
        >>> output = bags(*pack_bags([[7, 42], [[3, 11], []]]))
        >>> output.shape
        torch.Size([2, 24])
        >>> output.sum().backward()  # updates the rows, wherever they lie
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
        comm_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        ranks = self._ranks = Ranks.of(process_group, _read_device(device))
        with ranks.together():
            tables, groups = read_tables(tables, fused_params)
            self._comm_dtype = float_dtype(comm_dtype, "comm_dtype")
            self._plan = complete_plan(tables, costs_like(plan, groups, ranks.size), plan)
        ranks.require_same("their tables", [repr(replace(t, fused_params=None)) for t in tables])
        ranks.require_same(
            "fused_params", [f"{g.names}: {g.settings()}, {g.on_ssd=}" for g in groups]
        )
        ranks.require_same("gradient_division", [str(bool(gradient_division))])
        ranks.require_same("comm_dtype", [str(self._comm_dtype)])
        self._require_same_plan(self._plan)
        seed = ranks.gather_values(int(torch.randint(MAX_STEP, (1,), device="cpu")))[0]

        # These two lists are for this package, and are no public names.
        with ranks.together():
            self.memory_shards = [
                MemoryShards(group, [self._plan[name] for name in group.names], ranks, seed)
                for group in groups
                if not group.on_ssd
            ]
        self.stored_shards = open_stored([g for g in groups if g.on_ssd], self._plan, ranks, seed)
        self._groups: list[Shards] = [*self.memory_shards, *self.stored_shards]
        with Transaction(ranks) as transaction:  # a directory may be of another plan
            self._prepare_move(self._plan, PIECE_BYTES, transaction)
        self._places = {n: (g, t) for g in self._groups for t, n in enumerate(g.group.names)}
        self._features = [Feature(name, table) for table in tables for name in features_of(table)]
        self._output_dtype = groups[0].options.output_dtype
        self._reader = BatchReader(
            self._features, groups[0].options.bounds_check_mode, ranks.device
        )
        self._gradient_factor = 1 / ranks.size if gradient_division else 1.0
        self._lookup = self._make_lookup()
        self._fused_optimizer: CombinedOptimizer | None = None
        self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=ranks.device))
        parameters.give_role(self.placeholder_autograd_tensor, parameters.ANCHOR)
        if pending := [
            shards.pending for shards in self.memory_shards if shards.pending is not None
        ]:
            self.pending_gradients = nn.ModuleList(pending)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        *,
        batch_size_per_feature: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Tensor | Embeddings | PendingEmbeddings:
        """Looks up this rank's batch. The output's backward updates the tables on all ranks.

        Args:
            indices, offsets, per_sample_weights, feature_requires_grad: As for
                ``TableBatchedEmbeddingBags``. A ``KeyedJaggedTensor`` must have ``feature_names``
                as its keys.
            batch_size_per_feature: Each feature's number of bags, if they differ.
            async_op: Returns a ``PendingEmbeddings`` while the output is still on its way.

        Shape:
            As the class describes it. With ``batch_size_per_feature``, the pooled output is flat.
        """
        inputs = indices, offsets, per_sample_weights, feature_requires_grad, batch_size_per_feature
        anchor: Any = self._parameters[ANCHOR_NAME]  # the attribute would show in a small step
        arguments = inputs, anchor, self._output_dtype, self.training
        direct = self._lookup.direct
        if direct is not None and not async_op and (output := direct.run(*arguments)) is not None:
            return output
        finish = self._lookup.start(*arguments)
        if is_keyed_jagged(indices):
            finish = partial(self._restore_duplicates, finish, indices)
        pending = PendingEmbeddings(finish)
        return pending if async_op else pending.wait()

    def _restore_duplicates(
        self, finish: Callable[[], Tensor | Embeddings], jagged: Any
    ) -> Tensor | Embeddings:
        if isinstance(output := finish(), Embeddings):
            return output  # the reader has refused duplicates
        return restore_duplicates(output, jagged, [each.table.dim for each in self._features])

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        batch_size_per_feature: Sequence[int] | None = None,
    ) -> None:
        """Starts to send a later batch's ids, so that they travel while this step computes.

        The lookup that is given these very tensors uses them. They must not change until then.

        Args:
            indices, offsets, per_sample_weights, batch_size_per_feature: As for that lookup.
        """
        self._lookup.prefetch((indices, offsets, per_sample_weights, None, batch_size_per_feature))

    @property
    def plan(self) -> ShardingPlan:
        """Where each table lies now."""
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
                *(
                    ShardsOptimizer(shards)
                    for shards in self.memory_shards
                    if shards.pending is None
                ),
                *(StoredShardsOptimizer(shards) for shards in self.stored_shards),
            ]
            if not optimizers:
                raise ValueError("the tables' optimizer is NONE; use a ShardedSparseOptimizer")
            self._fused_optimizer = CombinedOptimizer(optimizers)
        return self._fused_optimizer

    def reshard(self, plan: Mapping[str, Placement], *, piece_bytes: int = PIECE_BYTES) -> None:
        """Moves tables with their states, between two batches. After an error, the old plan holds.

        Args:
            plan: New placements, by the table's name. The other tables stay.
            piece_bytes: The most that a rank sends or receives at once.
        """
        ranks, groups = self._ranks, [shards.group for shards in self._groups]
        with Transaction(ranks) as transaction:
            with ranks.together():
                new = {**self._plan, **read_plan(plan, groups, ranks.size)}
                limit = checks.integer(piece_bytes, "piece_bytes", 1, 2**40)
                if any(shards.has_gradient() for shards in self.memory_shards):
                    raise ValueError(
                        "the tables have a gradient; reshard after the optimizer's step"
                    )
            self._require_same_plan(new, f"piece_bytes={limit}")
            if new != dict(self._plan):
                self._prepare_move(new, limit, transaction)
                costs = costs_like(self._plan, groups, ranks.size)
                transaction.on_commit(self._follow, ShardingPlan(new, costs))

    def _prepare_move(
        self, plan: Mapping[str, Placement], piece_bytes: int, transaction: Transaction
    ) -> None:
        prepare_move(self.memory_shards, plan, self._ranks, piece_bytes, transaction)
        StoredMove(self.stored_shards, plan, self._ranks, piece_bytes).prepare(transaction)

    def _follow(self, plan: ShardingPlan) -> None:
        self._plan = plan
        self._lookup.retire()
        self._lookup = self._make_lookup()

    def _make_lookup(self) -> ShardedLookup:
        return ShardedLookup(
            self._groups, self._reader, self._ranks, self._gradient_factor, self._comm_dtype
        )

    def _require_same_plan(self, plan: Mapping[str, Placement], *more: str) -> None:
        self._ranks.require_same("the plan", [*(f"{n!r}: {at}" for n, at in plan.items()), *more])

    def _place(self, table: str) -> tuple[Shards, int]:
        if table not in self._places:
            raise ValueError(f"no table is named {table!r}; the tables are {list(self._plan)}")
        return self._places[table]

    def local_shard(self, table: str) -> LocalShard | None:
        """Views of what this rank holds of a table, if anything.

        Args:
            table: Its name.
        """
        shards, position = self._place(table)
        return shards.local_shard(position)

    def load_pretrained(self, table: str, vectors: Any, ids: Tensor | None = None) -> None:
        """Sets a table's weights. Every rank is given the same, and keeps its part.

        Args:
            table: Its name.
            vectors: A tensor or array with a row for each id. It is read in slices, so it may map
                a file.
            ids: The rows to set, as int64; by default, all.
        """
        with self._ranks.together():
            pretrained.check_vectors(*self._place(table), vectors, ids)
        with self._ranks.together():
            pretrained.load_vectors(*self._place(table), vectors, ids)

    def freeze(self, tables: Iterable[str] | None = None) -> None:
        """Stops training some tables.

        Args:
            tables: Their names; by default, all.
        """
        for shards, positions in self._choose(tables):
            shards.table_set.freeze(positions)

    def unfreeze(self, tables: Iterable[str] | None = None) -> None:
        """Trains frozen tables again.

        Args:
            tables: Their names; by default, all.
        """
        for shards, positions in self._choose(tables):
            shards.table_set.unfreeze(positions)

    def _choose(self, tables: Iterable[str] | None) -> list[tuple[Shards, list[int]]]:
        names = self._plan if tables is None else [tables] if isinstance(tables, str) else tables
        chosen: dict[Shards, list[int]] = {}
        for shards, table in map(self._place, names):
            chosen.setdefault(shards, []).append(table)
        return list(chosen.items())

    @property
    def frozen_tables(self) -> list[str]:
        """The names of the frozen tables."""
        places = [(name, *self._places[name]) for name in self._plan]
        return [name for name, shards, table in places if table in shards.table_set.frozen]

    def apply_pending_weight_decay(self) -> None:
        """Stores every row with the global weight decay that it is owed."""
        for shards in self._groups:
            shards.table_set.pay_decay(range(len(shards.placements)))

    def flush(self) -> None:
        """Commits the SSD tables of all groups and ranks as one."""
        if self.stored_shards:
            with Transaction(self._ranks) as transaction:
                stores = self.stored_shards[0].stores
                stores.require_same_steps()
                flush = stores.begin_flush()
                with self._ranks.together():
                    transaction.flush(flush)

    def close(self, flush: bool = True) -> None:
        """Frees this rank's SSD directories. It waits for no other rank.

        Args:
            flush: Commits first. That commit counts if all ranks make it, at the same step.
        """
        if self.stored_shards:
            self.stored_shards[0].stores.close(flush)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for shards in self.memory_shards:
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
        return sharded_state_dict.version_entry()

    @property
    def embedding_bags(self) -> sharded_state_dict.TableAttributes:
        return sharded_state_dict.TableAttributes(self._places)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + VERSION_KEY] = self._format_version
        for name in self._plan:
            for key, entry in sharded_state_dict.table_entries(*self._places[name]).items():
                destination[f"{prefix}{sharded_state_dict.TABLES_KEY}.{name}.{key}"] = entry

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
        own = sharded_state_dict.own_entries(state_dict, prefix)
        rest = {key: value for key, value in state_dict.items() if key[len(prefix) :] not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if is_loaded_apart(state_dict, prefix):
            return
        try:
            with Transaction(self._ranks) as transaction:
                summary = sharded_state_dict.summary(self._groups, own)
                self._ranks.require_same("their state dicts", summary)
                if not own:
                    missing = sharded_state_dict.own_entries(self.state_dict(), "")
                    missing_keys += [prefix + key for key in missing]
                    return
                own = sharded_state_dict.with_own_rows(self.memory_shards, own)
                with self._ranks.together():
                    unexpected = sharded_state_dict.prepare_load(self._groups, own, transaction)
                unexpected_keys += [prefix + key for key in unexpected]
        except ValueError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")

    def on_averaged(self, wrapper: AveragedModel) -> None:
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
