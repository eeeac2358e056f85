"""The batches whose ids were sent ahead of their lookup."""

from .batch import LocalBatch
from .input_dist import InputDist

MAX_BATCHES = 8


class PrefetchedBatches:
    """Each has a number, which is the same on all ranks. A copy of this is empty."""

    def __init__(self) -> None:
        self._waiting: dict[int, InputDist] = {}
        self._count = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PrefetchedBatches, ()

    def add(self, dist: InputDist) -> None:
        self._count += 1
        self._waiting[self._count] = dist
        if len(self._waiting) > MAX_BATCHES:
            self.take(min(self._waiting)).transfer.wait()

    def number_of(self, batch: LocalBatch) -> int:
        """0 if it was not prefetched."""
        return next((n for n, dist in self._waiting.items() if dist.batch.is_same(batch)), 0)

    def take(self, number: int) -> InputDist:
        return self._waiting.pop(number)
