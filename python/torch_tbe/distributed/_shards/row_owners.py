"""Which rank holds each row of a group's SSD tables. Their ids are hashed to the shards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _ops
from ..._config.specs import MAX_STORED_ROWS
from .._planning.placements import Placement, holders
from .._ranks import Ranks


class RowOwners:
    def __init__(self, placements: Sequence[Placement], ranks: Ranks) -> None:
        self._placements = placements
        self._ranks = ranks

    def under(self, placement: Placement, ids: Tensor) -> Tensor:
        """The rank of each id."""
        ranks = holders(placement, self._ranks.size)
        _, lengths, places = _ops.bucketize(
            ids,
            ids.new_tensor([0, len(ids)]),
            feature_rows=[MAX_STORED_ROWS],
            batch_sizes=[],
            shards=len(ranks),
            hashed=True,
        )
        return ids.new_tensor(ranks)[
            torch.searchsorted(lengths[:, 0].cumsum(0), places, right=True)
        ]

    def is_own(self, table: int, ids: Tensor) -> Tensor:
        return self.under(self._placements[table], ids) == self._ranks.rank
