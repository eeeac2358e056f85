"""The methods that every module has for serving."""

import os
from functools import partial
from typing import Any

import torch

from .._config import checks
from .._config.store_options import Path
from .._interrupts import interruptible_at_checks
from ._calls import serve
from ._change_log import ChangeLog
from ._image import HOST, Header, Image
from ._layers import positions_in, without
from ._module import ServedTables
from ._schema import RowTypes
from ._snapshot import Snapshot
from ._source import Source
from ._versions import Since, Version
from ._writer import Contents, image_in_memory, write_image


class ExportMethods:
    """With sharded tables, all ranks call each method with the same arguments."""

    _change_log: ChangeLog | None = None  # made by the first export

    def _source(self) -> Source:
        raise NotImplementedError

    def for_inference(
        self,
        dtype: RowTypes = None,
        *,
        path: Path | None = None,
        device: torch.device | str | int | None = None,
    ) -> ServedTables:
        """A copy of the rows that only looks up, and is called as this module is.

        It has no states, and any decay that the rows are owed is applied. Of sharded tables, every
        rank gets the whole.

        Args:
            dtype: ``"fp32"``, ``"fp16"``, ``"bf16"``, ``"int8"``, ``"int4"`` or ``"int2"``; or a
                dict with one for some tables. By default a table keeps its precision.
            path: Writes the copy straight to this file and maps it, so it need not fit in memory.
            device: That of the copy; by default, this module's.
        """
        source = self._source()
        ranks = source.ranks
        with interruptible_at_checks():
            with ranks.together():
                step = _current_step(source)
                source = source._replace(schema=source.schema.with_dtypes(dtype))
                file = None if path is None else checks.local_path(path, "path", "file")
                target = checks.device(
                    source.table_sets[0].clock.step.device if device is None else device
                )
            _require_same_call(source, "for_inference", file)
            header = Header(source.schema, self._record(source, step))
            contents = [source.contents(table) for table in range(len(source.parts))]
            if file is None:
                image = image_in_memory(header, contents, source.read_packed, ranks)
            else:
                _write_file(source, header, contents, file)
            with ranks.together():
                image = image if file is None else Image.map(file)
                if image.header.version != header.version:
                    raise ValueError(
                        f"{file} is not the file that was just written: either another process "
                        "writes there too, or the ranks of sharded tables see different files"
                    )
                return serve(image, target)

    def save_changes(self, path: Path, since: Any, dtype: RowTypes = None) -> Version:
        """Writes the rows that were changed, added or deleted, for a served copy to apply.

        It needs ``track_changes=True``, and reads all rows. It returns the version that a copy will
        have afterwards.

        Args:
            path: The file. It appears whole, or not at all.
            since: The ``version`` of a served copy, or a step. After a restart or a rollback, the
                served copy itself, which is then compared row by row.
            dtype: As it was for ``for_inference``. It is not needed if ``since`` is the copy.
        """
        source = self._source()
        with interruptible_at_checks():
            with source.ranks.together():
                if not source.table_sets[0].options.track_changes:
                    raise ValueError(
                        "save_changes needs a module that was made with track_changes=True"
                    )
                step, file = _current_step(source), checks.local_path(path, "path", "file")
                start = _read_since(since, step)
                source = source._replace(schema=source.schema.with_dtypes(dtype))
                if isinstance(start, Snapshot):
                    source = _with_dtypes_of(source, start, dtype)
            _require_same_call(source, "save_changes", file, getattr(start, "version", start))
            version, tables = self._record(source, step), range(len(source.parts))
            if isinstance(start, Snapshot):
                run, number, first_step = start.version
                fits = Since(run, number, number, first_step)
                contents = [_differences(source, table, start) for table in tables]
            else:
                assert self._change_log is not None
                fits, number = self._change_log.since(start)
                contents = [self._change_log.changes(source, table, number) for table in tables]
            _write_file(source, Header(source.schema, version, fits), contents, file)
        return version

    def _record(self, source: Source, step: int) -> Version:
        step = int(source.ranks.gather_counts([step]).max())
        if not source.table_sets[0].options.track_changes:
            return Version(source.ranks.draw_tag(), 0, step)
        if self._change_log is None or self._change_log.process != os.getpid():
            self._change_log = ChangeLog()  # A forked process is another run too.
        return self._change_log.record(source, step)


def _with_dtypes_of(source: Source, served: Snapshot, dtype: RowTypes) -> Source:
    """Unless ``dtype`` is given. Raises if the copy is not one of these tables."""
    schema = source.schema
    if dtype is None and len(schema.tables) == len(served.schema.tables):
        pairs = zip(schema.tables, served.schema.tables, strict=True)
        schema = schema._replace(tables=[own._replace(dtype=each.dtype) for own, each in pairs])
    if difference := schema.difference(served.schema, ["dtype"]):
        raise ValueError(f"since is no copy of these tables: {difference}")
    served.verify()
    return source._replace(schema=schema)


def _current_step(source: Source) -> int:
    """Groups of tables count their own steps, and the module's is the highest."""
    if source.table_sets[0].clock.step.is_meta:
        raise ValueError("tables on meta have no rows to export")
    return max(tables.get_step() for tables in source.table_sets)


def _require_same_call(source: Source, *call: object) -> None:
    dtypes = [table.dtype for table in source.schema.tables]
    source.ranks.require_same("their call", [*map(repr, call), *dtypes])


def _read_since(since: object, step: int) -> Snapshot | Version | int:
    if isinstance(since, ServedTables):
        return since.current_snapshot()
    if not isinstance(since, list | tuple):
        return checks.integer(since, "since, unless it is a version or a served copy,", 0, step)
    if list(map(type, since)) != [str, int, int]:
        raise ValueError(f"since is {since!r}; a version has a run, a number and a step")
    return Version(*since)


def _write_file(source: Source, header: Header, contents: list[Contents], path: str) -> None:
    write_image(
        header, contents, partial(source.read_packed, first_rank_only=True), path, source.ranks
    )


def _differences(source: Source, table: int, served: Snapshot) -> Contents:
    """The rows that the served copy lacks or has otherwise, and those that it has too many."""
    own, theirs = source.contents(table), served.contents(table).ids
    changed = [torch.empty(0, dtype=torch.int64, device=HOST)]
    for ids in own.pieces(source.schema.tables[table].dim):
        rows = source.read_packed(table, ids)
        is_there = ids < theirs if isinstance(theirs, int) else positions_in(theirs, ids)[0]
        changed.append(ids[~is_there | (rows != served.read(table, ids)).any(1)])
    if isinstance(theirs, int) or isinstance(own.ids, int):
        return Contents(torch.cat(changed))
    return Contents(torch.cat(changed), without(theirs, own.ids))
