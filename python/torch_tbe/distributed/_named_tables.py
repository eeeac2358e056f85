"""What ``EmbeddingTables`` and ``ShardedEmbeddingBags`` share: tables and features by name."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._config.entries import ANCHOR_NAME, VERSION_KEY, is_loaded_apart
from .._config.enums import PoolingMode
from .._config.ids import signed
from .._config.table import Table, list_features
from .._interop.features import Features, read_features
from .._interop.wrappers import KnowsItsWrappers
from .._modules.hashed import HashedTableMethods, TableKey
from .._ranks import Ranks
from .._storage.usage import Usage
from .._tables import parameters
from .._tables.pending_parameter import PendingParameters
from .._tables.transaction import Transaction
from ..optim import CombinedOptimizer
from ..serving._export import ExportMethods
from ..serving._schema import Schema
from ..serving._source import Source
from ._shards import pretrained
from ._shards import state_dict as sharded_state_dict
from ._shards.arrays import ArrayShards
from ._shards.optimizers import ShardsOptimizer, StoredShardsOptimizer
from ._shards.shards import Shards
from ._shards.stored import StoredShards


class NamedTables(KnowsItsWrappers, HashedTableMethods, ExportMethods):
    """A subclass makes the groups of its tables, and passes them to ``_hold``."""

    # These two lists are for this package, and are no public names.
    memory_shards: Sequence[ArrayShards]
    stored_shards: Sequence[StoredShards]

    def _hold(self, tables: Sequence[Table]) -> None:
        self._groups: list[Shards] = [*self.memory_shards, *self.stored_shards]
        places = {n: (g, t) for g in self._groups for t, n in enumerate(g.group.names)}
        self._places = {table.name: places[table.name] for table in tables}
        self._list_features()
        self._fused_optimizer: CombinedOptimizer | None = None
        self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=self._ranks.device))
        parameters.give_role(self.placeholder_autograd_tensor, parameters.ANCHOR)
        found = (shards.table_set.pending_parameter for shards in self._groups)
        if pending := [each for each in found if each is not None]:
            self.pending_gradients = PendingParameters(pending)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        parameters.give_role(self.placeholder_autograd_tensor, parameters.ANCHOR)

    def _list_features(self) -> None:
        self._features = list_features([g.group.tables[t] for g, t in self._places.values()])
        self._keys = dict.fromkeys(feature.key for feature in self._features)
        self._first_features = {each.table.name: each for each in reversed(self._features)}

    def _read_features(self, features: Any, weights: Any) -> Features:
        """Those that are given, in the module's order."""
        given = read_features(features, weights, self._keys, self._device)
        return [(each, given[each.key]) for each in self._features if each.key in given]

    def _read_rows(self, table: str, ids: Any) -> Features:
        """A bag of one id is that id's row, so any of the table's features can look it up."""
        self._place(table)
        given = read_features({table: ids}, None, {table: None}, self._device)[table]
        return [(self._first_features[table]._replace(key=table, pooling=PoolingMode.NONE), given)]

    @property
    def _device(self) -> torch.device:
        anchor: Any = self._parameters[ANCHOR_NAME]  # the attribute would show in a small step
        device: torch.device = anchor.device
        return device

    def _place(self, table: str) -> tuple[Shards, int]:
        if table not in self._places:
            raise ValueError(f"no table is named {table!r}; the tables are {list(self._places)}")
        return self._places[table]

    def _hashed_tables(self) -> dict[TableKey, Usage]:
        return {
            table.name: shards.storage.usage(position)
            for shards in self.stored_shards
            for position, table in enumerate(shards.group.tables)
            if table.rows is None
        }

    def _source_as(self, call: str, output_dtype: torch.dtype, **more: Any) -> Source:
        parts = [shards.part(position) for shards, position in self._places.values()]
        tables = [shards.group.tables[position] for shards, position in self._places.values()]
        served = [
            part.describe(table.name)._replace(
                rows=table.rows, dim=table.dim, padding_idx=table.padding_idx
            )
            for part, table in zip(parts, tables, strict=True)
        ]
        numbers = {name: number for number, name in enumerate(self._places)}
        features = [
            (f.name, f.key, numbers[f.table.name], f.pooling.name.lower()) for f in self._features
        ]
        schema = Schema.of(call, served, features, output_dtype, self._groups[0].group.options)
        return Source(schema._replace(**more), parts, self._ranks)

    @property
    def feature_names(self) -> list[str]:
        """In the order of the output. One that reads several tables is ``<feature>@<table>``."""
        return [feature.name for feature in self._features]

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        """An optimizer for each group of tables with equal options."""
        if self._fused_optimizer is None:
            optimizers = [
                *(ShardsOptimizer(each) for each in self.memory_shards if each.table_set.is_fused),
                *(StoredShardsOptimizer(each) for each in self.stored_shards),
            ]
            if not optimizers:
                raise ValueError("the tables' optimizer is NONE; use a ShardedSparseOptimizer")
            self._fused_optimizer = CombinedOptimizer(optimizers)
        return self._fused_optimizer

    @property
    def non_finite_rows(self) -> Tensor:
        """How many updates of this process's rows ``skip_non_finite`` has left out."""
        return torch.stack([shards.table_set.non_finite_rows() for shards in self._groups]).sum(0)

    def load_pretrained(self, table: str, vectors: Any, ids: Tensor | None = None) -> None:
        """Sets a table's weights. Every rank is given the same, and keeps its part.

        Args:
            table: Its name.
            vectors: A tensor or array with a row for each id. It is read in slices, so it may map
                a file.
            ids: The rows to set, as int64 or uint64; by default, all.
        """
        ids = signed(ids)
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
        names = self._places if tables is None else [tables] if isinstance(tables, str) else tables
        chosen: dict[Shards, list[int]] = {}
        for shards, table in map(self._place, names):
            chosen.setdefault(shards, []).append(table)
        return list(chosen.items())

    @property
    def frozen_tables(self) -> list[str]:
        """The names of the frozen tables."""
        places = [(name, *self._places[name]) for name in self._places]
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

    def require_saveable(self, ranks: Ranks) -> None:
        """Raises if a checkpoint of these ranks would lose rows. For this package's own use."""

    def on_averaged(self, wrapper: AveragedModel) -> None:
        if self.stored_shards:
            raise ValueError("AveragedModel is not supported with stored tables")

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
        destination.update(self.table_entries(prefix))

    def table_entries(self, prefix: str) -> dict[str, Tensor]:
        """As a checkpoint takes them. For this package's own use."""
        return {
            f"{prefix}{sharded_state_dict.TABLES_KEY}.{name}.{key}": entry
            for name, place in self._places.items()
            for key, entry in sharded_state_dict.table_entries(*place).items()
        }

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
        if own:  # TorchRec's dict has no anchor, and assign=True must not replace ours.
            rest[prefix + ANCHOR_NAME] = self.placeholder_autograd_tensor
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
