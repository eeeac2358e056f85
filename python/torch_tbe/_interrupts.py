"""Keeps Ctrl-C from stopping a change halfway.

Python runs a signal's handler between any two lines. Within these contexts it runs at their end.
That also holds for a handler of SIGTERM, which many jobs use to exit when they are preempted.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class _Waiting(threading.local):
    """Only the main thread runs handlers, so in the others this stays as it is."""

    signals: dict[int, Any] | None = None  # each with the frame that it arrived in
    allows_checks = False


_waiting = _Waiting()


def uninterrupted() -> AbstractContextManager[None]:
    """For changes that must all be made."""
    return _deferring_signals(allows_checks=False)


def interruptible_at_checks() -> AbstractContextManager[None]:
    """For long work that may stop, but only where it calls ``check_for_interrupt``."""
    return _deferring_signals(allows_checks=True)


def check_for_interrupt() -> None:
    signals = _waiting.signals
    if signals and _waiting.allows_checks and signal.SIGINT in signals:
        del signals[signal.SIGINT]
        raise KeyboardInterrupt


@contextmanager
def _deferring_signals(allows_checks: bool) -> Iterator[None]:
    if _waiting.signals is not None or threading.current_thread() is not threading.main_thread():
        before = _waiting.allows_checks
        _waiting.allows_checks = before and allows_checks
        try:
            yield
        finally:
            _waiting.allows_checks = before
        return

    # SIGINT is taken first and given back last, so that it cannot fall between the two.
    found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    received: dict[int, Any] = {}
    for number in handlers:
        signal.signal(number, received.__setitem__)
    _waiting.signals = received
    _waiting.allows_checks = allows_checks and found[signal.SIGINT] is signal.default_int_handler
    try:
        yield
    finally:
        _waiting.signals = None
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        for number in filter(received.__contains__, handlers):
            handlers[number](number, received.pop(number))
