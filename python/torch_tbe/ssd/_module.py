"""The module whose tables live in a store."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _checks, _specs
from .._cache import CacheOptions, CacheStats
from .._enums import CacheAlgorithm, OptimType, as_member
from .._jagged import BatchSizes
from .._layout import Quantity, description
from .._options import read_options
from .._tables import Tables
from ..optim import KeyValueEmbeddingFusedOptimizer
from . import _arguments, _record
from ._arguments import BackendType, Path
from ._rows import StoredRows, open_snapshot, open_store
from ._views import RowsView

_Self = TypeVar("_Self", bound="SSDTableBatchedEmbeddingBags")


class SSDTableBatchedEmbeddingBags(Tables[RowsView]):
    """Embedding tables of up to 2⁶³ - 1 rows, which come into being as they are trained.

    ``options`` are those of ``TableBatchedEmbeddingBags`` for names, precision, pooling, bounds,
    the optimizer and weight decay. docs/large-tables.md describes the rest.
    """

    def __init__(
        self,
        embedding_specs: Sequence[Sequence[int]],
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
        optimizer: OptimType = OptimType.EXACT_ROWWISE_ADAGRAD,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        specs, device = _specs.read_specs(embedding_specs, device, _specs.MAX_STORED_ROWS)
        for table, spec in enumerate(embedding_specs):
            if len(spec) != 2:
                raise ValueError(f"embedding_specs[{table}] is {spec!r}; allowed is (rows, dim)")
        _refuse_meta(device)
        if as_member(OptimType, optimizer, "optimizer") == OptimType.NONE:
            raise ValueError("optimizer NONE is not supported: a stored table is no parameter")
        options = _arguments.without_fbgemm_arguments(options)
        shared = read_options(specs, feature_table_map, optimizer=optimizer, **options)
        names = shared.table_names
        if names is not None and len({n for n in names if isinstance(n, str)}) < len(names):
            raise ValueError(f"table_names is {names}; stored tables need distinct strings")
        super().__init__(specs, shared, device)
        self._has_cache = True
        self._buffer_names = []
        self._describe()

        directory = _arguments.read_directory(backend_type, ssd_storage_directory)
        # First values go by a table's name. Without names, only the seed sets two modules apart.
        self._is_init_seed_given = ssd_init_seed is not None
        if ssd_init_seed is None:
            ssd_init_seed = int(self._first_seed) if names is None else 0
        self._initializer = _arguments.read_initializer(
            ssd_init_seed, ssd_uniform_init_lower, ssd_uniform_init_upper, shared.weights_dtype
        )
        cache = CacheOptions(
            specs,
            range(len(specs)),
            self.feature_table_map,
            self._quantities,
            _arguments.read_cache_size(cache_bytes, cache_sets),
            as_member(CacheAlgorithm, cache_algorithm, "cache_algorithm"),
        )
        self._snapshot_moment: tuple[int, int] | None = None  # the step and the edits
        self._stored_starting_rate: float | None = None
        self._open(directory, cache)

    def _open(self, directory: str | None, cache: CacheOptions) -> None:
        with contextlib.ExitStack() as unless_opened:
            store = unless_opened.enter_context(contextlib.closing(open_store(directory)))
            progress = None
            if record := store.metadata():
                self._initializer, progress = self._decode(record, str(directory))
            initializers = self._initializer.for_tables(cache, self.table_names)
            self._rows = StoredRows(cache, store, directory, initializers, self.current_device)
            unless_opened.callback(self._rows.close)
            if progress:
                self._resume(progress)
                self._rows.note_opening(str(record))
            else:
                self._share_record()
                self.flush()
            unless_opened.pop_all()
        self._rows.commits_when_dropped = directory is not None

    def _layout_with(self, initializer: _arguments.Initializer) -> dict[str, Any]:
        specs, optimizer = self.embedding_specs, self.optimizer.value
        return _record.describe_layout(
            specs, self.table_names, optimizer, self._quantities, initializer
        )

    @property
    def _layout(self) -> dict[str, Any]:
        return self._layout_with(self._initializer)

    def _decode(self, record: str, path: str) -> tuple[_arguments.Initializer, _record.Progress]:
        initializer = self._initializer
        if not self._is_init_seed_given and self.table_names is None:
            initializer = initializer._replace(seed=_record.init_seed(record))
        return initializer, _record.decode(record, self._layout_with(initializer), path)

    def _share_record(self) -> None:
        """The rows may outlive this module, and then commit without it."""
        arguments = self._layout, self._buffers, self._starting_rate
        self._rows.encode_record = partial(_record.encode, *arguments)

    def _resume_learning_rate(self, lr: float, starting_rate: float | None) -> None:
        super()._resume_learning_rate(lr, starting_rate)
        self._share_record()

    def _resume(self, progress: _record.Progress) -> None:
        self.set_optimizer_step(progress.step)
        self._resume_learning_rate(progress.learning_rate, progress.starting_rate)
        self._stored_starting_rate = progress.starting_rate
        self.seed.fill_(progress.seed)
        self._rows.edits = progress.edits

    def _moment(self) -> tuple[int, int]:
        return self.get_optimizer_step(), self._rows.edits

    def _row_cache(self) -> StoredRows:
        return self._rows

    def _describe(self) -> None:
        specs = enumerate(self.embedding_specs)
        self._tables = description([[s.rows, s.dim, t in self._trainable] for t, s in specs])

    def _views(self, quantity: Quantity) -> list[RowsView]:
        return [
            RowsView(self._rows, table, self._label(table), spec, quantity)
            for table, spec in enumerate(self.embedding_specs)
        ]

    def _decaying_rows(self, tables: Collection[int]) -> Iterator[tuple[int, Any, Any, Any]]:
        quantities = self._weights, self._config.states[-1]
        for table in sorted(tables):
            layout = self._rows.layout(table)
            for ids in self._rows.ids(table):
                packed = self._rows.read(table, ids)
                weights, prev_iter = (layout.unpack(packed, each) for each in quantities)
                steps = prev_iter.clone()
                yield table, ids, weights, prev_iter
                if torch.equal(prev_iter, steps):  # no row was owed anything
                    continue
                for quantity, values in zip(quantities, (weights, prev_iter), strict=True):
                    layout.pack(packed, quantity, values)
                self._rows.write(table, ids, packed, is_edit=False)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Starts to read a later batch's rows in the background. It never changes a result."""
        self._prefetch(indices, offsets, batch_size_per_feature_per_rank)

    @cached_property
    def fused_optimizer(self) -> KeyValueEmbeddingFusedOptimizer:
        """The optimizer that backward applies, as a ``torch.optim.Optimizer``."""
        return KeyValueEmbeddingFusedOptimizer(self)

    def cache_stats(self) -> CacheStats:
        return self._rows.stats()

    def flush(self, force: bool = False) -> None:
        """Commits all rows, the step and the learning rate at once. ``force`` is always implied."""
        self._rows.commit()

    def snapshot(self, directory: Path) -> None:
        """Flushes, and saves that state in a new directory, which is a store of its own."""
        path = _checks.local_path(directory, "directory")
        with self._rows:
            self._rows.save_to(path)
            self._snapshot_moment, self._stored_starting_rate = self._moment(), self._starting_rate

    def load_snapshot(self, directory: Path) -> None:
        """Goes back to a snapshot, which stays as it is, and flushes."""
        path = _checks.local_path(directory, "directory")
        with self._rows, open_snapshot(path) as snapshot:
            initializer, progress = self._decode(str(snapshot.metadata()), path)
            self._rows.replace_with(snapshot)
            if initializer != self._initializer:
                self._initializer = initializer
                self._rows.set_initializers(initializer.for_tables(self._rows.options, None))
            self._resume(progress)
            self._rows.is_incomplete = False
            self._snapshot_moment = self._moment()
            self._stop_decay(self.frozen_tables)
            self.flush()

    def close(self, flush: bool = True) -> None:
        """Frees the cache and the directory. Without ``flush``, the last flush is what remains."""
        try:
            if flush and not self._rows.is_closed:
                self.flush()
        finally:
            self._rows.close()

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        target = fn(self.iter.new_empty(0)).device
        _refuse_meta(target)
        _specs.move_specs(self.embedding_specs, target)
        self._rows.move_to(target)
        return super()._apply(fn, recurse)

    # Attributes, as torch.distributed.checkpoint expects of every key of a state dict.
    @property
    def _format_version(self) -> Tensor:
        return torch.tensor([_record.STATE_DICT_VERSION], device="cpu")

    @property
    def _edits(self) -> Tensor:
        return torch.tensor([self._rows.edits], device="cpu")

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Copies: loading compares them with the module's, and a checkpoint fills them in place.
        for name in ("_format_version", "_edits", "iter", "seed", "learning_rate_tensor"):
            destination[prefix + name] = getattr(self, name).clone()
        if (moment := self._moment()) != self._snapshot_moment:
            entry = destination[prefix + "_edits"].as_subclass(_record.NeedsSnapshot)
            module = weakref.ref(self)  # or a dict that is kept would keep the store open
            entry.has_snapshot = lambda: moment == getattr(module(), "_snapshot_moment", None)
            destination[prefix + "_edits"] = entry

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A state dict has no rows, so it loads only if the store is where the dict was made."""
        *_, errors = rest
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        own = {name: getattr(self, name) for name in ("iter", "seed", "_edits")}
        try:
            if entries:
                rate = _record.require_same_rows(entries, own)
                self._resume_learning_rate(rate, self._stored_starting_rate)
        except ValueError as error:
            errors.append(f"{prefix.removesuffix('.') or type(self).__name__}: {error}")
            return
        header = (prefix + "_format_version", prefix + "_edits")
        others = {key: value for key, value in state_dict.items() if key not in header}
        if entries:  # These are settled. Torch could still refuse a shape, and that is too late.
            settled = ("iter", "seed", "learning_rate_tensor", "placeholder_autograd_tensor")
            others |= {prefix + name: getattr(self, name) for name in settled}
        super()._load_from_state_dict(others, prefix, *rest)

    def _describe_memory(self) -> str:
        size = self._rows.options.size
        place = self._rows.directory or "host memory"
        return f"stored in {place}, cached on {self.current_device}, {size.argument}={size.value}"


def _refuse_meta(device: torch.device) -> None:
    if device.type == "meta":
        raise ValueError("stored tables cannot be on meta; allowed are cpu and cuda")
