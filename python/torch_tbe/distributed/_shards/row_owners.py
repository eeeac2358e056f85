"""Which rank holds each row of a group's SSD tables. Their ids are hashed to the shards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._config.specs import HASHED
from ..._ops.exchange import FeatureSharding, bucketize
from ..._ranks import Ranks
from .._planning.placements import Placement, holders


class RowOwners:
    def __init__(self, placements: Sequence[Placement], ranks: Ranks) -> None:
        self._placements = placements
        self._ranks = ranks

    def under(self, placement: Placement, ids: Tensor) -> Tensor:
        """The rank of each id."""
        ranks = holders(placement, self._ranks.size)
        feature = FeatureSharding(HASHED, 1, 0, len(ranks), splits_rows=True, is_hashed=True)
        features, offsets = torch.tensor([feature], device="cpu"), ids.new_tensor([0, len(ids)])
        buckets = bucketize(features, ids, offsets, gives_places=True)
        ends = buckets.counts[2::2].cumsum(0)
        return ids.new_tensor(ranks)[torch.searchsorted(ends, buckets.places.long(), right=True)]

    def is_own(self, table: int, ids: Tensor) -> Tensor:
        """``table`` may be one of counters, which lie where their rows would."""
        return self.under(self._placements[table % len(self._placements)], ids) == self._ranks.rank
