"""Sends this process Ctrl-C just before a chosen line of the package runs."""

import os
import random
import signal
import sys
from collections import Counter
from typing import NamedTuple

import torch_tbe

PACKAGE = os.path.dirname(torch_tbe.__file__)
IS_THOROUGH = os.environ.get("TBE_TEST_THOROUGH") == "1"


class Point(NamedTuple):
    line: tuple[str, int]
    visit: int  # counted from 1


class CtrlC:
    """Without a point, it only notes the lines that run. It swallows the KeyboardInterrupt."""

    def __init__(self, at=None):
        self.at = at
        self.visits = Counter()
        self.before_guard = set()  # the points at which the call has not yet taken over SIGINT
        self.was_sent = self.was_raised = self._is_guarded = False

    def _trace(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            line = frame.f_code.co_filename, frame.f_lineno
            self.visits[line] += 1
            point = Point(line, self.visits[line])
            if not self._is_guarded:
                self._is_guarded = signal.getsignal(signal.SIGINT) is not signal.default_int_handler
                self.before_guard |= set() if self._is_guarded else {point}
            if point == self.at:
                self.was_sent = True
                signal.raise_signal(signal.SIGINT)
        return self._trace

    def __enter__(self):
        # A process that was started in the background ignores SIGINT.
        self._handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(self._trace)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(None)
        assert signal.signal(signal.SIGINT, self._handler) is signal.default_int_handler
        self.was_raised = kind is KeyboardInterrupt
        return self.was_raised

    def points(self, sample):
        """The first and the last visit of each line or, in a quick run, so many of those."""
        points = sorted({Point(line, v) for line, last in self.visits.items() for v in (1, last)})
        if IS_THOROUGH:
            return points
        return random.Random(0).sample(points, min(sample, len(points)))
