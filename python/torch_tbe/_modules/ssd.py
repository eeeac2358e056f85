"""FBGEMM's module for tables that live in a store."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._config import checks
from .._config.entries import ANCHOR_NAME, entries_under, is_loaded_apart
from .._config.enums import BackendType, CacheAlgorithm
from .._config.optim_type import OptimType
from .._config.options import read_options
from .._config.retention import read_retentions
from .._config.specs import MAX_STORED_ROWS, TableSpec, move_specs, read_specs
from .._config.store_options import Path, read_store_options
from .._interop import fbgemm_arguments
from .._ops.batch import BatchSizes
from .._storage.cache import CacheStats
from .._storage.clock import CLOCK_TYPES, Clock
from .._storage.rows_view import RowsView
from .._storage.store_group import Flush
from .._storage.stored import StoredStorage
from .._storage.usage import Usage
from .._tables.table_set import TableSet
from .._tables.transaction import Transaction
from ..optim import KeyValueEmbeddingFusedOptimizer
from . import ssd_state_dict
from .base import TablesModule
from .hashed import HashedTableMethods, TableKey

_Self = TypeVar("_Self", bound="SSDTableBatchedEmbeddingBags")
_PerTable = int | Sequence[int | None] | None
_HEADER = ("_format_version", "_edits")


class SSDTableBatchedEmbeddingBags(TablesModule[RowsView], HashedTableMethods):
    """Embedding tables whose rows come into being as they are trained.

    The rows lie in a store, behind a row cache on the module's device.

    Args:
        embedding_specs: ``(rows, dim)`` for each table, with up to 2⁶³ - 1 rows. ``None`` for the
            rows makes a hashed table, in which every int64 or uint64 but -1 is an id.
        feature_table_map: The table that each feature reads. By default, each table has one.
        cache_sets, cache_bytes: The size of the cache, in sets of 32 rows or in bytes; by default
            1 GiB.
        ssd_storage_directory: It is made if it is missing. A store that is there is continued.
        cache_algorithm: Which rows leave a full cache.
        backend_type: ``SSD``, or ``DRAM`` for a hash table in host memory, without a directory. On
            the CPU, that has a cache only if it is given one of the cache's arguments.
        ssd_uniform_init_lower, ssd_uniform_init_upper: The range of a row's first weights.
        ssd_init_seed: First weights depend only on this, the id and the table's name or position.
        admit_after, expire_after, max_rows, max_counters: As in ``Table``. Each is one value for
            all hashed tables, or a list with a value or ``None`` for each table.
        optimizer: Any but ``NONE``.
        device: ``cpu`` or ``cuda``.
        options: Those of ``TableBatchedEmbeddingBags`` for names, precision, pooling, bounds, the
            optimizer, weight decay, ``update_on``, ``skip_non_finite`` and ``track_changes``.

    Shape:
        - Input: ``indices`` of shape ``[ids]`` and ``offsets`` of shape ``[features * bags + 1]``.
        - Output: ``[bags, sum of the features' dims]``, or ``[ids, dim]`` without pooling.

    Example:
        >>> from torch_tbe import pack_bags
        >>> from torch_tbe.ssd import SSDTableBatchedEmbeddingBags
        >>> tbe = SSDTableBatchedEmbeddingBags([(None, 16)], ssd_storage_directory="tables")
        >>> tbe(*pack_bags([[2**62, 17]])).sum().backward()
        >>> tbe.close()
        >>> tbe = SSDTableBatchedEmbeddingBags([(None, 16)], ssd_storage_directory="tables")
        >>> tbe.get_optimizer_step()
        1
        >>> tbe.close()
    """

    def __init__(
        self,
        embedding_specs: Sequence[Sequence[int | None]],
        feature_table_map: Sequence[int] | None = None,
        cache_sets: int | None = None,
        ssd_storage_directory: Path | None = None,
        *,
        cache_bytes: int | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        backend_type: BackendType = BackendType.SSD,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ssd_init_seed: int | None = None,
        admit_after: _PerTable = None,
        expire_after: _PerTable = None,
        max_rows: _PerTable = None,
        max_counters: _PerTable = None,
        optimizer: OptimType = OptimType.EXACT_ROWWISE_ADAGRAD,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        specs, device = read_specs(embedding_specs, device, MAX_STORED_ROWS)
        for table, spec in enumerate(embedding_specs):
            if len(spec) != 2:
                raise ValueError(f"embedding_specs[{table}] is {spec!r}; allowed is (rows, dim)")
        _refuse_meta(device)
        options = fbgemm_arguments.OF_SSD_MODULE.remove_from(options)
        shared = read_options(specs, feature_table_map, optimizer=optimizer, **options)
        store_options = read_store_options(
            shared.weights_precision,
            ssd_storage_directory=ssd_storage_directory,
            backend_type=backend_type,
            cache_bytes=cache_bytes,
            cache_sets=cache_sets,
            cache_algorithm=cache_algorithm,
            ssd_uniform_init_lower=ssd_uniform_init_lower,
            ssd_uniform_init_upper=ssd_uniform_init_upper,
            ssd_init_seed=ssd_init_seed,
        )
        retentions = read_retentions(
            specs,
            admit_after=admit_after,
            expire_after=expire_after,
            max_rows=max_rows,
            max_counters=max_counters,
        )
        clock = Clock(self._tensors(), shared, device)
        self._storage = StoredStorage.open(specs, retentions, shared, store_options, clock)
        self._hold(TableSet(shared, self._storage, clock))

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Starts to read a later batch's rows in the background. It never changes a result.

        Args:
            indices, offsets, batch_size_per_feature_per_rank: The batch, as for ``forward``.
            weights: A hint to FBGEMM, which changes nothing here.
            forward_stream: FBGEMM's. A lookup on any stream follows the prefetch without it.
        """
        self._prefetch(indices, offsets, batch_size_per_feature_per_rank, forward_stream)

    @cached_property
    def fused_optimizer(self) -> KeyValueEmbeddingFusedOptimizer:
        """The update rule, as a ``torch.optim.Optimizer``."""
        return KeyValueEmbeddingFusedOptimizer(self)

    @property
    def embedding_specs(self) -> list[TableSpec]:
        """Each table's rows, which are ``None`` if it is hashed, its dim, and where it lies."""
        return [spec._replace(rows=spec.declared_rows) for spec in self._embedding_specs]  # type: ignore[arg-type]

    def _hashed_tables(self) -> dict[TableKey, Usage]:
        tables: dict[TableKey, Usage] = {}
        for table, spec in enumerate(self._storage.specs):
            if spec.is_hashed:
                tables[table] = self._storage.usage(table)
                tables |= {self.table_names[table]: tables[table]} if self.table_names else {}
        return tables

    def cache_stats(self) -> CacheStats:
        """The counts of the row cache."""
        return self._storage.cache.stats()

    def flush(self, force: bool = False) -> None:
        """Commits all rows, the step and the learning rate at once.

        Args:
            force: FBGEMM's. Here every flush commits.
        """
        with Transaction() as transaction:
            transaction.flush(Flush([self._storage.store]))

    def snapshot(self, directory: Path) -> None:
        """Flushes, and saves that state as a store of its own.

        Args:
            directory: A new one. On the same file system, the snapshot is made of hard links.
        """
        store, path = self._storage.store, checks.local_path(directory, "directory")
        with Transaction() as transaction:
            transaction.flush(Flush([store]))
            transaction.on_commit(store.fill_snapshot, transaction.hold(store.new_snapshot(path)))

    def load_snapshot(self, directory: Path) -> None:
        """Checks all of a snapshot, goes back to it, and flushes.

        Args:
            directory: The snapshot, which stays as it is.
        """
        store, path = self._storage.store, checks.local_path(directory, "directory")
        with Transaction() as transaction:
            flush = transaction.flush(Flush([store]))
            flush.drafts[store] = draft = transaction.hold(store.draft_of_snapshot(path))
            transaction.resume(self.table_set, draft.progress)

    def close(self, flush: bool = True) -> None:
        """Frees the cache and the directory.

        Args:
            flush: If false, the directory keeps the last flush.
        """
        self._storage.group.close(flush)

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        target = fn(self.iter.new_empty(0)).device
        _refuse_meta(target)
        move_specs(self._embedding_specs, target)  # refuses other devices before the cache moves
        self._storage.cache.move_to(target)
        return super()._apply(fn, recurse)

    # The header's entries are attributes, since torch.distributed.checkpoint expects that of keys.

    @property
    def _format_version(self) -> Tensor:
        return torch.tensor([ssd_state_dict.FORMAT_VERSION], device="cpu")

    @property
    def _edits(self) -> Tensor:
        return torch.tensor([self._storage.rows.edits], device="cpu")

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Copies: loading compares them with the module's, and a checkpoint fills them in place.
        for name in (*_HEADER, *CLOCK_TYPES):
            destination[prefix + name] = getattr(self, name).clone()
        if not self._storage.store.has_snapshot_of(moment := self._storage.store.moment()):
            entry = destination[prefix + "_edits"].as_subclass(ssd_state_dict.NeedsSnapshot)
            store = weakref.ref(self._storage.store)  # or a dict that is kept would keep the cache
            entry.has_snapshot = lambda: (
                (own := store()) is not None and own.has_snapshot_of(moment)
            )
            destination[prefix + "_edits"] = entry

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A state dict has no rows, so it loads only if the store is where the dict was made."""
        if is_loaded_apart(state_dict, prefix):
            return
        others = {k: v for k, v in state_dict.items() if k not in [prefix + n for n in _HEADER]}
        if entries := entries_under(prefix, state_dict):
            try:
                rate = self._read_state_dict(entries)
            except ValueError as error:
                *_, errors = rest
                errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
                return
            clock, started_at = self.table_set.clock, self._storage.store.starting_rate
            progress = clock.progress()._replace(learning_rate=rate, starting_rate=started_at)
            with Transaction() as transaction:
                transaction.on_commit(clock.resume, progress)
            # Pass torch our own tensors: its shape check runs after the rate has changed, too late
            # to fail cleanly.
            others |= {prefix + name: getattr(self, name) for name in (*CLOCK_TYPES, ANCHOR_NAME)}
        super()._load_from_state_dict(others, prefix, *rest)

    def _read_state_dict(self, entries: dict[str, Any]) -> float:
        own = {name: getattr(self, name) for name in ("iter", "seed", "_edits")}
        return ssd_state_dict.require_same_rows(entries, own)

    def check_state_dict(self, entries: dict[str, Any]) -> None:
        self._read_state_dict(entries)

    def _describe_memory(self) -> str:
        options = self._storage.store.store_options
        size, place = options.cache_size, options.directory or "host memory"
        if not options.needs_cache and self.current_device.type == "cpu":
            return f"stored in {place}"
        return f"stored in {place}, cached on {self.current_device}, {size.argument}={size.value}"


def _refuse_meta(device: torch.device) -> None:
    if device.type == "meta":
        raise ValueError("stored tables cannot be on meta; allowed are cpu and cuda")
