"""Replaces state in two phases, so that a load or a reshard does all of its work or none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._storage.clock import Progress
from .._storage.stored import StoredStorage
from .interrupts import uninterrupted
from .table_set import TableSet


class Transaction:
    """The body of ``with`` prepares: it checks, reads and allocates, and lists the changes here.

    If the body succeeds, the changes are made in their order, and Ctrl-C waits for the last. If it
    raises, none is. A transaction that is never entered only checks.
    """

    def __init__(self) -> None:
        self._changes: list[Callable[[], object]] = []
        self._undoings: list[Callable[[], object]] = []
        self._steps: dict[TableSet, int] = {}
        self._replaced: dict[StoredStorage, None] = {}

    def on_commit(self, change: Callable[..., object], *arguments: Any) -> None:
        self._changes.append(partial(change, *arguments))

    def on_abort(self, undo: Callable[[], object]) -> None:
        """For what preparing has left behind, such as copies of rows."""
        self._undoings.append(undo)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.on_commit(target.copy_, source)

    def resume(self, tables: TableSet, progress: Progress) -> None:
        """Follows the changes to the tables' rows. Rows of frozen tables then stop decaying."""
        self._steps[tables] = progress.step
        self.on_commit(tables.clock.resume, progress)
        self.on_commit(tables.stop_decay, tables.frozen)

    def step_of(self, tables: TableSet) -> int:
        """The step that the tables will be at after the changes so far."""
        return self._steps[tables] if tables in self._steps else tables.get_step()

    def replace_stored_rows(self, storage: StoredStorage, table: int) -> None:
        """Empties the table now, for the caller to fill, since its rows may not fit in memory.

        The store commits only with this transaction. Until then it can be neither flushed nor
        saved, so its directory keeps the rows from before.
        """
        self._replaced[storage] = None
        storage.start_replacing(table)

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        if error_type is None:
            self.commit()
            return
        for undo in reversed(self._undoings):
            undo()

    def commit(self) -> None:
        with uninterrupted(), torch.no_grad():
            for change in self._changes:
                change()
            for storage in self._replaced:
                storage.finish_replacing()
