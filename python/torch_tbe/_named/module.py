"""The module for new code: tables and features by name, in one process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _native
from .._config import checks
from .._config.enums import EmbeddingLocation
from .._config.optim_type import OptimType
from .._config.table import Table, location_of, retention_of, rows_of
from .._interop.features import (
    Features,
    as_flat_batch,
    as_matrix_batch,
    concatenated,
    explain_fault,
    has_one_batch_size,
    split_output,
)
from .._interop.moves import effect_of
from .._interop.replicas import Replicas, refuse_replicas
from .._ranks import Ranks
from .._tables.table_set import BOUNDS_CHECK_WARNING
from .._tables.transaction import Transaction
from ..distributed._named_tables import NamedTables
from ..distributed._planning.groups import read_tables
from ..distributed._planning.placements import TableWise
from ..distributed._shards.first_weights import draw_seed
from ..distributed._shards.opening import open_stored
from ..distributed._shards.whole import WholeTables
from ..distributed._values import ShardedValues
from ..serving._source import Source
from . import torch_modules

_TABLES_IN_REPR = 8


class EmbeddingTables(NamedTables):
    """Named embedding tables that are looked up in one call, and trained by a fused optimizer.

    Backward leaves a pending gradient, which ``fused_optimizer.step()`` applies. So accumulation,
    clipping and a ``GradScaler`` work as they do with ``nn.Embedding``. The rows start random.

    Args:
        tables: Each with the features that read it.
        optimizer: The update rule of the tables that have none of their own. Without one they use
            SGD, and can load the rows of any run.
        learning_rate: 0.01 by default.
        update_on: ``"step"``, or ``"backward"`` for an update at the end of each backward pass.
        device: ``cpu`` or ``cuda``.
        options: Those of ``TableBatchedEmbeddingBags`` for precision, bounds, the rule's
            hyper-parameters, weight decay, ``skip_non_finite`` and ``track_changes``; and those for
            caches and stores.

    Shape:
        - Input: a dict with the ids of any of the features. ``forward`` lists their forms.
        - Output: a dict of ``[bags, dim]`` or, without pooling, ``[*shape of the ids, dim]``.

    Example:
        >>> from torch_tbe import EmbeddingTables, OptimType, Table
        >>> tables = EmbeddingTables(
        ...     [Table("user", 1000, 16), Table("item", 500, 8, {"liked": "mean", "seen": "none"})],
        ...     optimizer=OptimType.EXACT_ADAGRAD,
        ...     learning_rate=0.1,
        ... )
        >>> rows = tables({"user": [7, 42], "liked": [[3, 11], []], "seen": [[1, 2, 3], [4, 5, 6]]})
        >>> {name: list(each.shape) for name, each in rows.items()}
        {'user': [2, 16], 'liked': [2, 8], 'seen': [2, 3, 8]}
        >>> sum(each.sum() for each in rows.values()).backward()
        >>> tables.fused_optimizer.step()
    """

    memory_shards: list[WholeTables]

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: OptimType | None = None,
        learning_rate: float | None = None,
        update_on: str = "step",
        *,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options |= {"learning_rate": learning_rate, "update_on": update_on}
        options |= {} if optimizer is None else {"optimizer": optimizer}
        checked, groups = read_tables(tables, options, is_sharded=False)
        self._given = {table.name: table for table in tables}
        for group in groups:
            if group.options.config.type == OptimType.NONE:
                raise ValueError(
                    f"table {group.names[0]!r} has the optimizer NONE, which EmbeddingTables does "
                    'not take; update_on="step" gives a gradient that can be clipped and summed'
                )
        ranks = self._ranks = Ranks(checks.device(device))
        seed = draw_seed()
        self.memory_shards = [WholeTables(each, ranks, seed) for each in groups if not each.on_ssd]
        plan = dict.fromkeys((table.name for table in tables), TableWise(0))
        self.stored_shards = open_stored([g for g in groups if g.on_ssd], plan, ranks, seed)
        self.groups = nn.ModuleList(each.module for each in self.memory_shards)
        self._is_replicated = False
        self._hold(checked)
        self._output_order: list[str] | None = None  # Set if it is not table after table.

    def _list_features(self) -> None:
        super()._list_features()
        numbers = {shards: number for number, shards in enumerate(self._groups)}
        # For each feature, its group and its position among that group's features.
        self._group_of: dict[str, int] = {}
        self._positions: dict[str, int] = {}
        counts = [0] * len(numbers)
        for feature in self._features:
            group = self._group_of[feature.name] = numbers[self._places[feature.table.name][0]]
            self._positions[feature.name] = counts[group]
            counts[group] += 1

    def forward(
        self,
        features: Mapping[str, Any],
        weights: Mapping[str, Any] | None = None,
        *,
        concatenate: bool = False,
    ) -> Any:
        """Looks up some features.

        Args:
            features: The ids of each, by name: a tensor or an array, lists, a nested tensor or
                TorchRec's ``JaggedTensor``. A whole ``KeyedJaggedTensor`` works too.
            weights: For some features, a factor for each id, in the shape of the ids. They may
                require a gradient.
            concatenate: Returns one tensor, with the outputs side by side in the order of
                ``feature_names``.

        Shape:
            - Pooled: ``[bags]``, ``[bags, length]`` and ragged bags give ``[bags, dim]``.
            - Not pooled: ``[*]`` gives ``[*, dim]``, and ragged bags give a nested tensor.
        """
        given = self._read_features(features, weights)
        if concatenate and self._is_one_matrix(given):
            return self._pool(0, given, as_matrix=True)
        outputs = self._by_name(given)
        return concatenated(outputs) if concatenate else outputs

    def lookup(self, table: str, ids: Any) -> Tensor:
        """The row of each id. Its backward trains them.

        Args:
            table: Its name.
            ids: In any form that ``forward`` takes.

        Shape:
            ``[*]`` gives ``[*, dim]``.
        """
        return next(iter(self._by_name(self._read_rows(table, ids)).values()))

    def _is_one_matrix(self, given: Features) -> bool:
        """Whether the lookup itself can put the outputs side by side, which saves a copy."""
        if len(self._groups) > 1 or len(given) < len(self._features) or self._output_order:
            return False
        return has_one_batch_size(given)

    def _by_name(self, given: Features) -> dict[str, Tensor]:
        by_group: dict[int, Features] = {}
        for pair in given:
            by_group.setdefault(self._group_of[pair[0].name], []).append(pair)
        rows: dict[str, Tensor] = {}
        for group, own in by_group.items():
            rows.update(split_output(self._pool(group, own), own))
        outputs = {each.name: ids.as_output(each, rows[each.name]) for each, ids in given}
        if self._output_order is None:
            return outputs
        return {name: outputs[name] for name in self._output_order if name in outputs}

    def _pool(self, group: int, given: Features, as_matrix: bool = False) -> Tensor:
        """The output of some features of one group; unless ``as_matrix``, flat and in turn."""
        tables = self._groups[group].table_set
        try:
            if as_matrix:
                batch = as_matrix_batch(given, tables.total_dim)
            else:
                batch = as_flat_batch(given, self._positions, len(tables.feature_dims))
            if group < len(self.memory_shards):
                modules: Any = self._modules["groups"]
                output: Tensor = modules[group].look_up(batch, self._parameters, self.training)
                return output
            return tables.look_up_uncompiled(self._parameters, batch, None, self.training)
        except ValueError:
            if fault := explain_fault(given, self._device):
                raise ValueError(fault) from None
            raise

    def weight(self, table: str) -> Tensor:
        """A table's own memory, for a tied layer or to be read and set under ``torch.no_grad()``.

        In step mode its gradient joins the table's update. Ask for it in each forward call.

        Args:
            table: Its name.

        Shape:
            ``[rows, dim]``, in the table's precision. For a stored table, a lazy ``RowsView``.
        """
        shards, position = self._place(table)
        tables, config = shards.table_set, shards.group.tables[position]
        anchor = self.placeholder_autograd_tensor
        trains = torch.is_grad_enabled() and anchor.requires_grad and position not in tables.frozen
        if trains and (tables.storage.has_cache or tables.updater.pending is None):
            raise ValueError(
                f'weight({table!r}) has a gradient only with update_on="step", and for a table '
                "that is neither cached nor stored; to read or set it, use torch.no_grad()"
            )
        if torch.compiler.is_compiling() and not tables.storage.has_cache:
            return self._weight_in_graph(table, trains)
        tables.raise_late_error()
        tables.pay_decay([position])
        weights: Tensor = shards.local_shard(position).weights  # type: ignore[union-attr]
        return tables.tie(position, weights, config.padding_idx, anchor) if trains else weights

    def _weight_in_graph(self, table: str, trains: bool) -> Tensor:
        """A graph cannot give a buffer a gradient, so that goes to a lookup of all rows."""
        shards, position = self._places[table]
        assert isinstance(shards, WholeTables)
        weights = shards.module.weights_in_graph(position)
        decays = shards.table_set.options.config.decays_globally
        if not (trains or decays):
            return weights
        rows = self.lookup(table, torch.arange(len(weights), device=weights.device))
        rows = rows.to(weights.dtype)
        return rows if decays else weights + (rows - rows.detach())  # not rounded as an output is

    def resize(self, table: str, rows: int) -> None:
        """Adds rows to a table. The others keep their weights, states and pending gradient.

        Args:
            table: Its name. Its group of tables is copied, so grow it by large steps.
            rows: How many it is to have. The new ones start as the first did.
        """
        shards, position = self._place(table)
        if not isinstance(shards, WholeTables):
            raise ValueError(
                f"table {table!r} is stored, and cannot be resized; it gets its rows as they are "
                "trained, so declare all that it may ever have, or None"
            )
        present = rows_of(shards.group.tables[position])
        rows = checks.integer(rows, f"rows of table {table!r}", present, _native.MAX_ROWS)
        if rows > present:
            with Transaction() as transaction:
                shards.prepare_growth(position, rows, transaction)
                transaction.on_commit(self._list_features)

    @property
    def tables(self) -> dict[str, Table]:
        """Each table by name, with the rows that it has now."""
        result = {}
        for name, (shards, position) in self._places.items():
            given, now = self._given[name], shards.group.tables[position]
            is_same = given.rows == now.rows
            result[name] = (
                given if is_same else replace(given, rows=now.rows, padding_idx=now.padding_idx)
            )
        return result

    @property
    def feature_names(self) -> list[str]:
        """In the order of the output. One that reads several tables is ``<feature>@<table>``."""
        return list(self._output_order or [feature.name for feature in self._features])

    @property
    def bounds_check_warning(self) -> Tensor:
        """The number of faults that ``BoundsCheckMode.WARNING`` has repaired."""
        counts = [each.table_set.clock.tensors[BOUNDS_CHECK_WARNING] for each in self._groups]
        return torch.stack(counts).sum(0)

    @classmethod
    def from_modules(
        cls, modules: Mapping[str, nn.Embedding | nn.EmbeddingBag], *args: Any, **options: Any
    ) -> "EmbeddingTables":
        """A feature for each module, with a copy of its weights.

        Args:
            modules: By name. Those that share weights share a table, and frozen ones stay frozen.
            args, options: For the constructor.
        """
        tables, weights, defaults = torch_modules.read_modules(modules, options)
        with torch.random.fork_rng(devices=[]):  # so that a ported model's other layers start alike
            self = cls(tables, *args, **defaults | options)
        if list(modules) != self.feature_names:
            self._output_order = list(modules)
        for table, weight in zip(tables, weights, strict=True):
            self.load_pretrained(table.name, weight)
        pairs = zip(tables, weights, strict=True)
        self.freeze(table.name for table, weight in pairs if not weight.requires_grad)
        return self

    def to_modules(self) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
        """A module of torch for each of ``feature_names``, with a copy of its up-to-date rows."""
        weights = {}
        for name, (shards, position) in self._places.items():
            if not isinstance(shards, WholeTables):
                raise ValueError(f"table {name!r} is stored, so no module of torch can hold it")
            tables = shards.table_set
            tables.raise_late_error()
            rows = tables.current_weights(position)
            weights[name] = nn.Parameter(rows, requires_grad=position not in tables.frozen)
        return torch_modules.make_modules(self._features, weights)

    def _source(self) -> Source:
        output_dtype = self._groups[0].table_set.options.output_dtype
        return self._source_as("named", output_dtype, output_order=self._output_order)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves the tables but never casts them: a cast such as ``half()`` changes the output."""
        anchor, stored = self.placeholder_autograd_tensor, [s.table_set for s in self.stored_shards]
        dtype = self._groups[0].table_set.options.output_dtype
        target, dtype = effect_of(fn, anchor, dtype)
        if target.type == "meta" or (stored and target != anchor.device):
            kind = "stored tables" if stored else "the tables"
            raise ValueError(
                f"{kind} cannot move from {anchor.device} to {target}; pass device to the "
                "constructor"
            )
        super()._apply(fn, recurse)
        self._ranks.device = target
        for tables in stored:
            tables.change(output_dtype=dtype)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """The tables are whole, so their entries are plain tensors."""
        for shards in self._groups:
            shards.table_set.raise_late_error()
        super()._save_to_state_dict(entries := dict[str, Any](), prefix, keep_vars)
        for key, entry in entries.items():
            destination[key] = entry.local if isinstance(entry, ShardedValues) else entry

    def require_saveable(self, ranks: Ranks) -> None:
        if ranks.size > 1 and (self.stored_shards or not self._is_replicated):
            raise ValueError(
                "a checkpoint keeps one copy of an EmbeddingTables, so on several ranks its tables "
                "must be in memory and under DistributedDataParallel; or give each rank a "
                "process_group and a directory of its own"
            )

    def on_replicated(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        """The groups in memory are modules, and are told too."""
        self._is_replicated = True
        for shards in self._groups:
            shards.table_set.needs_backward_when_frozen = True  # DDP waits for the anchor
        for shards in self.stored_shards:
            shards.table_set.updater.require_no_replicas = Replicas(wrapper).refuse

    def on_managed_by_fsdp(self) -> None:
        for shards in self.stored_shards:
            shards.table_set.updater.require_no_replicas = partial(refuse_replicas, "FSDP")

    def __repr__(self) -> str:
        lines = [self._describe(name) for name in list(self._places)[:_TABLES_IN_REPR]]
        if len(self._places) > _TABLES_IN_REPR:
            lines.append(f"... and {len(self._places) - _TABLES_IN_REPR} more tables")
        return "\n  ".join([f"{type(self).__name__}(", *lines]) + "\n)"

    def _describe(self, name: str) -> str:
        shards, position = self._places[name]
        tables, table = shards.table_set, shards.group.tables[position]
        parts = [f"{name}: {table.rows or 'hashed'} x {table.dim}"]
        parts += [f"{f.key} ({f.pooling.name.lower()})" for f in self._features if f.table is table]
        parts += [] if table.padding_idx is None else [f"padding_idx={table.padding_idx}"]
        parts += [f"{name}={n}" for name, n in retention_of(table)._asdict().items() if n]
        if (store := shards.group.store_options) is not None:
            parts.append(f"stored in {store.directory or 'host memory'}")
        elif location_of(table) != EmbeddingLocation.DEVICE:
            parts.append(location_of(table).name)
        rule = f"{tables.options.config.type.name} on {tables.options.update_on}"
        parts.append("frozen" if position in tables.frozen else rule)
        return ", ".join(parts)
