"""The sharded module that users hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._config import checks
from .._config.entries import ANCHOR_NAME
from .._config.enums import float_dtype
from .._config.table import Table
from .._interop.features import concatenated, explain_fault
from .._interop.jagged import is_keyed_jagged, restore_duplicates
from .._interop.moves import effect_of
from .._ranks import Ranks
from .._tables.transaction import Transaction
from .._torch_internals import uncompiled
from ..serving._source import Source
from ._checkpoint.gathering import gather_for_lightning
from ._exchange.batch import BatchReader, NamedBatch
from ._named_tables import NamedTables
from ._planning.groups import read_tables
from ._planning.placements import Placement
from ._planning.plan import ShardingPlan, costs_like, read_plan
from ._planning.planner import complete_plan
from ._shards.first_weights import draw_seed
from ._shards.lookup import ShardedLookup
from ._shards.memory import MemoryShards
from ._shards.memory_move import prepare_move
from ._shards.opening import open_stored
from ._shards.outputs import Embeddings, Output, PendingEmbeddings, by_name
from ._shards.shards import LocalShard
from ._shards.stored_move import StoredMove
from ._values import PIECE_BYTES


class ShardedEmbeddingBags(NamedTables):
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
        options: More ``fused_params``, by keyword, such as ``update_on="step"``.

    Shape:
        - A dict of features gives what ``EmbeddingTables`` does.
        - Or: ``indices`` of shape ``[ids]`` and ``offsets`` of shape ``[features * bags + 1]``.
          Ranks may differ in both.
        - Their output: ``[bags, sum of the features' dims]``; with sequence tables, ``Embeddings``.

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

    memory_shards: list[MemoryShards]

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
        **options: Any,
    ) -> None:
        super().__init__()
        ranks = self._ranks = Ranks.of(process_group, checks.device(device))
        with ranks.together():
            for name in options.keys() & (fused_params or {}):
                raise ValueError(f"{name} is given twice: by keyword, and in fused_params")
            shared = {**(fused_params or {}), **options} if options else fused_params
            tables, groups = read_tables(tables, shared)
            self._comm_dtype = float_dtype(comm_dtype, "comm_dtype")
            self._plan = complete_plan(tables, costs_like(plan, groups, ranks.size), plan)
        ranks.require_same("their tables", [repr(replace(t, fused_params=None)) for t in tables])
        ranks.require_same(
            "fused_params", [f"{g.names}: {g.settings()}, {g.on_ssd=}" for g in groups]
        )
        ranks.require_same("gradient_division", [str(bool(gradient_division))])
        ranks.require_same("comm_dtype", [str(self._comm_dtype)])
        self._require_same_plan(self._plan)
        seed = ranks.gather_values(draw_seed())[0]

        with ranks.together():
            self.memory_shards = [
                MemoryShards(group, [self._plan[name] for name in group.names], ranks, seed)
                for group in groups
                if not group.on_ssd
            ]
        self.stored_shards = open_stored([g for g in groups if g.on_ssd], self._plan, ranks, seed)
        self._hold(tables)
        with Transaction(ranks) as transaction:  # a directory may be of another plan
            self._prepare_move(self._plan, PIECE_BYTES, transaction)
        self._output_dtype = groups[0].options.output_dtype
        self._reader = BatchReader(
            self._features, groups[0].options.bounds_check_mode, ranks.device
        )
        self._gradient_factor = 1 / ranks.size if gradient_division else 1.0
        self._lookup = self._make_lookup()

    def forward(
        self,
        indices: Tensor | Mapping[str, Any],
        offsets: Any = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        *,
        weights: Mapping[str, Any] | None = None,
        concatenate: bool = False,
        batch_size_per_feature: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Any:
        """Looks up this rank's batch. The output's backward trains the tables on all ranks.

        Args:
            indices, offsets, per_sample_weights, feature_requires_grad: As for
                ``TableBatchedEmbeddingBags``. A ``KeyedJaggedTensor`` must have ``feature_names``
                as its keys. Or, in place of all four, a dict of features.
            weights, concatenate: With such a dict, as for ``EmbeddingTables``.
            batch_size_per_feature: Each feature's number of bags, if they differ.
            async_op: Returns a ``PendingEmbeddings`` while the output is still on its way.

        Shape:
            As the class describes it. With ``batch_size_per_feature``, the pooled output is flat.
        """
        inputs = indices, offsets, per_sample_weights, feature_requires_grad, batch_size_per_feature
        if isinstance(indices, Mapping) or weights is not None or concatenate:
            pending = self._start_by_name(self._named_batch(inputs, weights), concatenate)
            return pending if async_op else pending.wait()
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

    def lookup(self, table: str, ids: Any) -> Tensor:
        """The rows of some ids, wherever they lie. All ranks call it, and its backward trains them.

        Args:
            table, ids: As for ``EmbeddingTables.lookup``.
        """
        batch = NamedBatch(partial(self._read_rows, table, ids), [ids])
        outputs: Any = self._start_by_name(batch, concatenate=False).wait()
        rows: Tensor = next(iter(outputs.values()))
        return rows

    def _named_batch(self, inputs: Sequence[Any], weights: Any) -> NamedBatch:
        features, offsets, *others = inputs

        def read() -> Any:
            # As in EmbeddingTables, the weights may come second.
            if any(each is not None for each in others) or not (offsets is None or weights is None):
                raise ValueError("a dict of features takes only weights, concatenate and async_op")
            return self._read_features(features, offsets if weights is None else weights)

        dicts = [each for each in (features, offsets, weights) if isinstance(each, Mapping)]
        return NamedBatch(read, [value for each in dicts for value in each.values()])

    @uncompiled
    def _start_by_name(self, batch: NamedBatch, concatenate: bool) -> PendingEmbeddings:
        anchor, inputs = self.placeholder_autograd_tensor, (batch, None, None, None, None)
        try:
            finish = self._lookup.start(inputs, anchor, self._output_dtype, self.training)
        except ValueError:
            if fault := explain_fault(batch.features, self._device):
                raise ValueError(fault) from None
            raise

        def finish_by_name() -> Output:
            outputs = by_name(finish(), batch.features)
            return concatenated(outputs) if concatenate else outputs

        return PendingEmbeddings(finish_by_name)

    def _restore_duplicates(
        self, finish: Callable[[], Tensor | Embeddings], jagged: Any
    ) -> Tensor | Embeddings:
        if isinstance(output := finish(), Embeddings):
            return output  # the reader has refused duplicates
        return restore_duplicates(output, jagged, [each.table.dim for each in self._features])

    def prefetch(
        self,
        indices: Tensor | Mapping[str, Any],
        offsets: Any = None,
        per_sample_weights: Tensor | None = None,
        *,
        weights: Mapping[str, Any] | None = None,
        batch_size_per_feature: Sequence[int] | None = None,
    ) -> None:
        """Starts to send a later batch's ids, so that they travel while this step computes.

        The lookup that is given these very tensors uses them. They must not change until then.

        Args:
            indices, offsets, per_sample_weights, weights, batch_size_per_feature: The lookup's.
        """
        inputs: Sequence[Any] = indices, offsets, per_sample_weights, None, batch_size_per_feature
        if isinstance(indices, Mapping) or weights is not None:
            inputs = self._named_batch(inputs, weights), None, None, None, None
        self._lookup.prefetch(inputs)

    @property
    def plan(self) -> ShardingPlan:
        """Where each table lies now."""
        return self._plan

    @property
    def bounds_check_warning(self) -> Tensor:
        """The number of faults repaired in this rank's batches."""
        return torch.tensor([self._reader.fault_count], device="cpu")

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
                if any(shards.has_gradient() for shards in self._groups):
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

    def local_shard(self, table: str) -> LocalShard | None:
        """Views of what this rank holds of a table, if anything.

        Args:
            table: Its name.
        """
        shards, position = self._place(table)
        return shards.local_shard(position)

    def _source(self) -> Source:
        return self._source_as("sharded", self._output_dtype)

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

    def on_replicated_within(self, model: nn.Module) -> None:
        gather_for_lightning(model)

    def on_averaged(self, wrapper: AveragedModel) -> None:
        raise ValueError(
            "AveragedModel is not supported with sharded tables, which it would never update; "
            "give it only the model's dense part"
        )

    def extra_repr(self) -> str:
        return str(self._plan)
