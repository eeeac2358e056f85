"""A store with the record that gives its rows their meaning, and the commits of the two."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _native
from .._config.optim_type import OptimType
from .._config.options import Options
from .._config.retention import Retention
from .._config.specs import TableSpec
from .._config.store_options import StoreOptions
from .cache import RowCache
from .clock import Clock, Progress
from .pools import CacheOptions
from .record import Initializer, Record, describe_layout
from .store import CachedStore, DraftRows, open_store
from .tracker import SavedCensuses, Tracker


class Draft(NamedTuple):
    """What is to replace all of a store. Until its commit is confirmed, the store is untouched."""

    rows: DraftRows
    progress: Progress
    edits: int
    initializer: Initializer
    is_snapshot: bool = False
    censuses: SavedCensuses | None = None  # those of the snapshot


class Commit(NamedTuple):
    """One that is on disk, beside the commit before it."""

    number: int
    record: Record
    draft: Draft | None
    censuses: list[_native.Census]  # of the draft


def require_storable(options: Options) -> None:
    names = options.table_names
    if options.config.type == OptimType.NONE:
        raise ValueError("optimizer NONE is not supported: a stored table is no parameter")
    if names is not None and len({n for n in names if isinstance(n, str)}) < len(names):
        raise ValueError(f"table_names is {names}; stored tables need distinct strings")


def cache_options_of(
    specs: list[TableSpec], retentions: list[Retention], options: Options, store: StoreOptions
) -> CacheOptions:
    tables, features = range(len(specs)), options.feature_table_map
    cache = store.cache_size, store.cache_algorithm
    return CacheOptions(
        specs, tables, features, options.quantities, *cache, retentions, store.needs_cache
    )


class PersistentStore:
    """Takes ``native`` to the ``commit`` of that number, if any, and resumes ``clock`` from it.

    Without ``native``, it makes a store in memory.
    """

    def __init__(
        self,
        specs: list[TableSpec],
        retentions: list[Retention],
        options: Options,
        store_options: StoreOptions,
        clock: Clock,
        native: _native.Store | None,
        commit: int | None,
    ) -> None:
        self.specs, self.options, self.store_options = specs, options, store_options
        self.clock = clock
        self.shard: dict[str, Any] | None = None  # what sharded tables add to the record
        self.starting_rate: float | None = None  # as last opened, loaded or snapshot
        cache_options = cache_options_of(specs, retentions, options, store_options)
        self._native = native = native or cache_options.make_memory_store()
        self._committed: Record | None = None
        self._unchanged: tuple[Record, Record] | None = None
        self._opened: tuple[tuple[int, int], SavedCensuses] | None = None  # the moment, and those
        self._snapshot_moment: tuple[int, int] | None = None

        # First weights go by a table's name. Without names, only the seed sets two modules apart.
        if (seed := store_options.init_seed) is None:
            seed = int(clock.first_seed) if options.table_names is None else 0
        self.initializer = Initializer(seed, store_options.init_lower, store_options.init_upper)
        found = None
        if commit is not None:
            found, self.initializer = self.check(native.go_to(commit), store_options.directory)

        initializers = self.initializer.for_tables(cache_options.all_specs, options)
        tracker = Tracker(cache_options, native)
        of_lookups = tracker if tracker.retentions else None
        self.cache = RowCache(cache_options, native, initializers, clock.step.device, of_lookups)
        self.rows = CachedStore(self.cache, native, tracker)
        if found is not None:
            censuses = tracker.censuses_of(native, found.progress.step, found.censuses)
            self._resume(found.progress, found.edits, censuses)
            self.shard, self._committed = found.shard, found.of_progress()
            self._unchanged = self.record(), self._committed
            self._opened = self.moment(), found.censuses or {}

    def check(self, encoded: str, directory: object) -> tuple[Record, Initializer]:
        """Raises ValueError unless rows that were stored with this record fit these tables."""
        record, initializer = Record.decode(encoded, str(directory)), self.initializer
        if self.store_options.init_seed is None and self.options.table_names is None:
            initializer = initializer._replace(seed=record.layout["ssd_init_seed"])
        layout = describe_layout(self.specs, self.options, initializer)
        record.require_layout(layout, str(directory))
        return record, initializer

    def _resume(self, progress: Progress, edits: int, censuses: list[_native.Census]) -> None:
        self.clock.resume(progress)
        self.rows.tracker.native.resume(progress.step, censuses)
        self.starting_rate = progress.starting_rate
        self.rows.edits = edits

    def layout_of(self, table: int) -> dict[str, Any]:
        """The layout that a store of this table alone would have."""
        return describe_layout(self.specs[table : table + 1], self.options, self.initializer)

    def current_record(self) -> Record:
        layout = describe_layout(self.specs, self.options, self.initializer)
        return Record(layout, self.clock.progress(), self.rows.edits)

    def record(self) -> Record:
        """Tables that were opened with another rate, but only read, keep the stored rate."""
        record = self.current_record()
        if self._unchanged is not None and record == self._unchanged[0]:
            return self._unchanged[1]
        return record

    def moment(self) -> tuple[int, int]:
        """Differs whenever the rows do: it is the step and the number of edits."""
        return int(self.clock.step), self.rows.edits

    # Commits. All that can fail is in write_commit.

    def was_written_to(self) -> bool:
        """Since the last commit. Rows that a lookup made, but nothing trained, do not count."""
        return self.record() != self._committed

    def needs_commit(self) -> bool:
        self.rows.write_back()
        return self._native.has_uncommitted_rows() or self.was_written_to()

    def write_commit(self, shard: dict[str, Any] | None, draft: Draft | None) -> Commit:
        if shard is None and self.shard is not None:
            raise ValueError(
                f"{self.store_options.directory} is one rank's part of sharded tables, so alone it "
                "can only be read; look rows up in eval mode, or close(flush=False)"
            )
        tracker = self.rows.tracker
        if draft is None:
            self.rows.write_back()
            store, record, censuses = self._native, self.record(), []
            saved = self._censuses_to_save()
        else:
            self.rows.wait()  # so that swapping the rows meets no error of an earlier write
            layout = describe_layout(self.specs, self.options, draft.initializer)
            store = draft.rows.native
            record = Record(layout, self.clock.after_resuming(draft.progress), draft.edits)
            censuses = tracker.censuses_of(store, draft.progress.step, draft.censuses)
            saved = tracker.to_save(censuses)
        record = record._replace(shard=shard, censuses=saved)
        return Commit(store.commit(record.encode()), record, draft, censuses)

    def _censuses_to_save(self) -> SavedCensuses:
        """Tables that were opened with fewer rules, but only read, keep what those rules need."""
        if self._opened is not None and self._opened[0] == self.moment():
            return self._opened[1]
        return self.rows.tracker.to_save(self.rows.tracker.censuses())

    def confirm(self, commit: Commit) -> None:
        """Deletes the commits before it."""
        if (draft := commit.draft) is not None:
            self.rows.swap(draft.rows)
            if draft.initializer != self.initializer:
                self.initializer = draft.initializer
                self.cache.set_initializers(
                    draft.initializer.for_tables(self.cache.options.all_specs, self.options)
                )
            self._resume(draft.progress, draft.edits, commit.censuses)
            self._unchanged = self._opened = None
            self._snapshot_moment = self.moment() if draft.is_snapshot else None
        self.shard, self._committed = commit.record.shard, commit.record.of_progress()
        self.keep_only(commit.number)

    def withdraw(self, commit: Commit) -> None:
        self._native.withdraw(commit.number)

    def keep_only(self, commit: int) -> None:
        self._native.keep_only(commit)

    # Drafts and snapshots.

    @contextlib.contextmanager
    def draft(self, progress: Progress) -> Iterator[Draft]:
        """An empty one, for the caller to fill."""
        with contextlib.closing(self.rows.make_draft()) as rows:
            yield Draft(rows, progress, self.rows.edits + 1, self.initializer)

    @contextlib.contextmanager
    def draft_of_record(self, encoded: str, directory: object) -> Iterator[Draft]:
        """An empty one, for the rows that were saved with this record."""
        record, initializer = self.check(encoded, directory)
        with self.draft(record.progress) as draft:
            yield draft._replace(
                edits=record.edits, initializer=initializer, censuses=record.censuses
            )

    @contextlib.contextmanager
    def draft_of_snapshot(self, directory: str) -> Iterator[Draft]:
        with (
            contextlib.closing(open_store(directory, read_only=True)) as snapshot,
            self.draft_of_record(snapshot.go_to(snapshot.commits()[0]), directory) as draft,
        ):
            draft.rows.native.copy_rows_from(snapshot, self.rows.row_bytes)
            yield draft._replace(is_snapshot=True)

    @contextlib.contextmanager
    def new_snapshot(self, directory: str) -> Iterator[_native.Store]:
        """An empty store for ``fill_snapshot``."""
        if directory == self.store_options.directory:
            raise ValueError(f"{directory} is the module's own directory; flush() saves there")
        with contextlib.closing(open_store(directory)) as snapshot:
            if snapshot.commits():
                raise FileExistsError(f"there is a store or snapshot in {directory} already")
            yield snapshot

    def fill_snapshot(self, snapshot: _native.Store) -> None:
        """To be called right after a flush."""
        snapshot.copy_rows_from(self._native, self.rows.row_bytes)
        record = self.record()._replace(censuses=self._censuses_to_save())
        snapshot.keep_only(snapshot.commit(record.encode()))
        self._snapshot_moment = self.moment()
        self.starting_rate = self.clock.starting_rate

    def has_snapshot_of(self, moment: tuple[int, int]) -> bool:
        return moment == self._snapshot_moment
