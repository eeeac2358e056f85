"""Which state of a training run a served copy has, and which copies a file of changes fits."""

from collections.abc import Sequence
from typing import NamedTuple


class Version(NamedTuple):
    """A state of the trainer's tables that was exported. As a list, it survives JSON.

    Args:
        run: Random text that stands for the module that was exported.
        number: Counts that module's exports, from 0.
        step: The number of updates that the tables had had.

    Example:
        >>> from torch_tbe import EmbeddingTables, Table
        >>> EmbeddingTables([Table("item", 100, 8)]).for_inference("int8").version.step
        0
    """

    run: str
    number: int
    step: int


class Since(NamedTuple):
    """The copies that some changes fit: those of this run with a number from first to last."""

    run: str
    first: int
    last: int
    step: int
    rolled_back: Sequence[Sequence[int]] = ()  # the first and last number of each such stretch

    def was_rolled_back(self, number: int) -> bool:
        return any(first <= number <= last for first, last in self.rolled_back)

    def refusal(self, own: Version, result: Version) -> str | None:
        """Why a copy with the version ``own`` must not take these changes."""
        if own.run != self.run:
            return f"the changes are from another run than this copy; {START_ANEW}"
        if self.was_rolled_back(own.number):
            return f"the run was rolled back to before this copy's step, {own.step}; {START_ANEW}"
        if own.number < self.first:
            return (
                f"there is a gap: the changes start at step {self.step} (version number "
                f"{self.first}), and this copy is at step {own.step} (number {own.number}); apply "
                "the earlier ones first"
            )
        if own.number > self.last:
            return (
                f"the changes lead to step {result.step} (version number {result.number}), and are "
                f"older than this copy, at step {own.step} (number {own.number}), or from a part "
                "of the run that was rolled back"
            )
        return None


START_ANEW = "export the tables anew, or give save_changes the served copy itself as since"
