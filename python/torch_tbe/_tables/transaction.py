"""Replaces state in two phases, so that a flush, a load or a reshard does all of it or nothing."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .._interrupts import check_for_interrupt, interruptible_at_checks, uninterrupted
from .._storage.clock import Clock, Progress
from .._storage.store_group import Flush
from .table_set import TableSet

_Held = TypeVar("_Held")
_Action = Callable[[], object]


class Peers(Protocol):
    def first_error(self, own: BaseException | None) -> BaseException | None:
        """An error for this rank to raise, if any rank has one. It raises if a rank is gone."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If the body raises on one rank, then all ranks raise."""


class Transaction:
    """The body of ``with`` prepares: it checks, reads and allocates, and lists the changes here.

    If the body succeeds, the stores write their commits beside the earlier ones, and the ranks
    agree that all have. Only then is anything changed or deleted. Ctrl-C takes effect where the
    body checks for it, or after the last change.

    With ``peers``, a body that raises must do so on all ranks.
    """

    def __init__(self, peers: Peers | None = None) -> None:
        self._peers = peers
        self._held = contextlib.ExitStack()
        self._attempts: list[tuple[_Action, _Action]] = []
        self._flushes: list[Flush] = []
        self._changes: list[_Action] = []
        self._undoings: list[_Action] = []
        self._progress: dict[Clock, Progress] = {}

    def hold(self, context: contextlib.AbstractContextManager[_Held]) -> _Held:
        """Enters the context until the transaction ends."""
        return self._held.enter_context(context)

    def on_commit(self, change: Callable[..., object], *arguments: Any) -> None:
        """For a change that has been checked, and so cannot fail."""
        self._changes.append(partial(change, *arguments))

    def on_abort(self, undo: _Action) -> None:
        """For what preparing has left behind, such as copies of rows."""
        self._undoings.append(undo)

    def attempt(self, load: Callable[[Any], object], new: Any, old: Any) -> None:
        """For a load that cannot be checked, such as a user's. It is made first, and undone."""
        self._attempts.append((partial(load, new), partial(load, old)))

    def flush(self, flush: Flush) -> Flush:
        """Other threads wait for these stores from now on."""
        for store in flush.stores:
            self.hold(store.cache)
        self._flushes.append(flush)
        return flush

    def add_to(self, whole: "Transaction") -> None:
        """For one that was never entered. Its changes follow those that ``whole`` has so far."""
        for change in self._changes:
            whole.on_commit(change)
        for clock, progress in self._progress.items():
            whole.expect(clock, progress)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.on_commit(target.copy_, source)

    def resume(self, tables: TableSet, progress: Progress) -> None:
        """Follows the changes to the tables' rows. Rows of frozen tables then stop decaying."""
        self.expect(tables.clock, progress)
        self.on_commit(tables.clock.resume, progress)
        self.on_commit(tables.stop_decay, tables.frozen)

    def expect(self, clock: Clock, progress: Progress) -> None:
        self._progress[clock] = progress

    def progress_of(self, clock: Clock) -> Progress:
        """What the changes so far will resume it from; without any, where it is now."""
        return self._progress[clock] if clock in self._progress else clock.progress()

    def __enter__(self) -> "Transaction":
        self.hold(interruptible_at_checks())
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        with self._held:
            with uninterrupted(), torch.no_grad(), contextlib.ExitStack() as unless_decided:
                unless_decided.callback(self._abort)
                if error_type is not None:
                    return
                self._decide()
                unless_decided.pop_all()
                errors = self._commit()
            try:
                check_for_interrupt()  # so that all ranks raise it
            except KeyboardInterrupt as interrupt:
                errors.insert(0, interrupt)
            self._share(errors)
            if errors:
                raise errors.pop()

    def _decide(self) -> None:
        """If a rank is gone, the written commits stay: the others may have confirmed theirs."""
        errors = []
        try:
            for load, undo in self._attempts:
                self.on_abort(undo)
                load()
            for flush in self._flushes:
                flush.write()
        except BaseException as error:
            errors.append(error)
        self._share(errors)
        if errors:
            for flush in self._flushes:
                flush.withdraw()
            raise errors.pop()

    def _abort(self) -> None:
        for undo in reversed(self._undoings):
            undo()

    def _commit(self) -> list[BaseException]:
        """A user's hook may raise even here. The other changes are then made all the same."""
        errors = []
        for change in [*(flush.confirm for flush in self._flushes), *self._changes]:
            try:
                change()
            except BaseException as error:
                errors.append(error)
        return errors

    def _share(self, errors: list[BaseException]) -> None:
        """Leaves the one error to raise. A variable would form a cycle with its traceback."""
        del errors[1:]
        if self._peers is not None:
            errors[:] = filter(None, [self._peers.first_error(errors[0] if errors else None)])
