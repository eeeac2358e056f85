"""The first message of a step. Reading it is the step's one wait for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from .routes import Routes


class Status(NamedTuple):
    """What the host of each rank tells all others."""

    has_failed: int = False
    is_weighted: int = False
    needs_weights_gradient: int = False
    settings: int = 0  # a hash of what the ranks must agree on
    prefetched: int = 0  # the number of the batch, if its ids were sent ahead


class Header(NamedTuple):
    """What all ranks have sent, on the host."""

    of_any: Status
    settings_agree: bool
    prefetches_agree: bool
    faults: list[int]  # the bad indices and offsets of each rank
    distinct_rows: list[list[int]]  # for each rank and replicated table
    bucket_sizes: Tensor  # this rank's own
    received: Tensor  # a row from each rank, which ends with the sizes of the buckets that it sends


class HeaderExchange:
    """A header has one length whatever it says, so ranks that disagree can still find that out."""

    def __init__(self, routes: Routes) -> None:
        ranks = self._ranks = routes.ranks
        # A rank's numbers are its status and then bucketize's counts. The first few go to every
        # rank. Two follow for each bucket, its parts and its ids, and go to those that get it.
        common = self._common = len(Status._fields) + 1 + routes.replica_count
        positions = [
            [*range(common), *(common + 2 * bucket + i for bucket in buckets for i in (0, 1))]
            for buckets in routes.buckets_of_ranks
        ]
        self._positions = ranks.upload([each for of_rank in positions for each in of_rank])
        self._sent = list(map(len, positions))
        self._received = [self._sent[ranks.rank]] * ranks.size
        self._no_counts = ranks.upload([0] * (1 + routes.replica_count + 2 * routes.bucket_count))

    def exchange(self, status: Status, counts: Tensor | None) -> Header:
        """``counts`` are those of a batch's buckets, if any are to be sent."""
        ranks, common, fields = self._ranks, self._common, len(status)
        own = torch.cat([ranks.upload(status), self._no_counts if counts is None else counts])
        received = ranks.exchange(own.index_select(0, self._positions), self._sent, self._received)
        on_host = torch.cat([own, received]).cpu()
        received = on_host[len(own) :]
        rows = received.view(ranks.size, -1)[:, :common].tolist()
        statuses = [Status(*row[:fields]) for row in rows]
        return Header(
            Status(*map(max, zip(*statuses, strict=True))),
            all(each.settings == status.settings for each in statuses),
            all(each.prefetched == status.prefetched for each in statuses),
            [row[fields] for row in rows],
            [row[fields + 1 :] for row in rows],
            on_host[common : len(own)],
            received,
        )
