"""What a pending gradient needs to know of sharding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._ops import RowGradients
from ..._ranks import Ranks
from ..._tables.pending import PendingGradient
from ..._torch_internals import sparse_matrix
from .._planning.placements import Placement, Replicated


class ShardsOfRanks:
    """The ``OtherShards`` of one group. A reshard changes the list ``placements`` in place."""

    def __init__(self, ranks: Ranks, placements: list[Placement]) -> None:
        self._ranks, self._placements = ranks, placements

    def gather(self, number: Tensor) -> Tensor:
        return self._ranks.gather(number.view(1), [1] * self._ranks.size)

    def counted_elsewhere(self) -> set[int]:
        copies = {t for t, at in enumerate(self._placements) if isinstance(at, Replicated)}
        return copies if self._ranks.rank > 0 else set()


class SparseShardGradients(PendingGradient):
    """Of unfused shards. Each one's part is also its sparse ``grad``, over the same memory."""

    _shown: Sequence[tuple[Tensor, Tensor | None]] = ()  # each shard, and the grad that it got

    def show_on(self, shards: Sequence[Tensor]) -> None:
        if (sums := self.sums()) is None:
            return
        parts = sums.split([weights.shape[1] for weights in shards])
        for weights, (rows, values) in zip(shards, parts, strict=True):
            weights.grad_dtype = torch.float32
            weights.grad = sparse_matrix(rows[None], values, weights.shape) if len(rows) else None
        self._shown = [(weights, weights.grad) for weights in shards]

    def follow_changes(self) -> None:
        """Also what has been assigned to a shard's ``grad``."""
        super().follow_changes()
        if any(weights.grad is not given for weights, given in self._shown):
            shards, self._shown = [weights for weights, _ in self._shown], ()
            self._set_sums(RowGradients.join(map(_sums_of, shards)))
            self.show_on(shards)

    def _set_sums(self, sums: RowGradients) -> None:
        super()._set_sums(sums)
        self._shown = ()

    def drop(self) -> None:
        super().drop()
        for weights, _ in self._shown:
            weights.grad = None
        self._shown = ()


def _sums_of(weights: Tensor) -> RowGradients:
    if weights.grad is None:
        rows = weights.new_empty(0, dtype=torch.int64)
        return RowGradients(rows, rows.float(), [0])
    gradient = weights.grad.coalesce()
    rows = gradient.indices()[0]
    return RowGradients(rows, gradient.values().flatten(), [len(rows)])
