"""The output dist: returns sums to the ranks that asked for them, and brings their gradient."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._ops import exchange
from .blocks import Blocks
from .input_dist import InputDist


class Gathered(NamedTuple):
    """An array that every rank sends to all others, in the message of the gradients."""

    own: Tensor
    sizes: list[int]  # of each rank's
    of_all: Tensor  # gets them, rank after rank


class OutputDist:
    """The way back of one ``InputDist``. Making it starts the exchange of each lookup's sums."""

    def __init__(self, input_dist: InputDist, sums: Sequence[Tensor]) -> None:
        self._input_dist = input_dist
        ranks = self._ranks = input_dist.routes.ranks
        made = Blocks(input_dist.traffic.sums_made, ranks.rank)
        asked = Blocks(input_dist.traffic.sums_asked, ranks.rank)
        if (message := made.view_of(sums)) is None:
            parts = zip(sums, made.per_array, made.sizes, strict=True)
            message = made.join(
                [each[:sent].split_with_sizes(sizes) for each, sent, sizes in parts]
            )
        self._transfer = ranks.start_exchange(message, made.per_rank, asked.per_rank)
        self._sums, self._starts = sums, asked.starts(made.per_array)
        self._like = message.new_empty(0)

    def receive(self, dtype: torch.dtype) -> list[Tensor]:
        """The pooled output, and then each sequence."""
        dist, batch = self._input_dist, self._input_dist.batch
        sums = exchange.BlockPlaces(self._transfer.wait(), self._sums, self._starts)
        del self._transfer, self._sums
        return exchange.unpack_outputs(
            dist.routed,
            batch.bag_counts,
            dist.buckets,
            sums,
            is_flat=batch.is_variable,
            dtype=dtype,
        )

    def pack_gradients(
        self, gradients: Sequence[Tensor], factor: float, lookups: Collection[int]
    ) -> "GradientDist":
        """For the sums of those lookups."""
        return GradientDist(self._input_dist, self._like, gradients, factor, lookups)


class GradientDist:
    """Brings ``factor`` times the outputs' gradient to the ranks that made the sums.

    ``of_sums`` has a tensor for each lookup. At first, only this rank's own part of it is filled.
    """

    def __init__(
        self,
        dist: InputDist,
        like: Tensor,
        gradients: Sequence[Tensor],
        factor: float,
        lookups: Collection[int],
    ) -> None:
        ranks = self._ranks = dist.routes.ranks
        made, asked = (
            [each if lookup in lookups else [0] * ranks.size for lookup, each in enumerate(sizes)]
            for sizes in (dist.traffic.sums_made, dist.traffic.sums_asked)
        )
        self._made, self._asked = Blocks(made, ranks.rank), Blocks(asked, ranks.rank)
        self.of_sums = [exchange.new_message(like, sum(sizes)) for sizes in made]
        self._message = exchange.new_message(like, self._asked.total)
        starts = self._asked.starts(self._made.per_array)
        if len(lookups) < len(made):
            starts = [
                start if index // ranks.size in lookups else exchange.NO_BLOCK
                for index, start in enumerate(starts)
            ]
        exchange.pack_gradients(
            dist.routed,
            dist.batch.bag_counts,
            dist.buckets,
            exchange.BlockPlaces(self._message, self.of_sums, starts),
            gradients,
            factor=factor,
            max_gradients=dist.routes.max_gradients,
        )

    def send(self, gathered: Sequence[Gathered]) -> Callable[[], None]:
        """Starts the exchange. Returns what waits for it, and fills ``of_sums`` and ``of_all``."""
        ranks, message, sent, received = self._ranks, self._message, self._asked, self._made
        if gathered:
            blocks = [message.split_with_sizes(sent.per_rank)]
            blocks += [(each.own,) * ranks.size for each in gathered]
            sent = Blocks([list(map(len, each)) for each in blocks], ranks.rank)
            message = sent.join(blocks)
            received = Blocks([*received.sizes, *(each.sizes for each in gathered)], ranks.rank)
        in_place = None if gathered else received.view_of(self.of_sums)
        transfers = [ranks.start_exchange(message, sent.per_rank, received.per_rank, in_place)]

        def finish() -> None:
            if not transfers:
                return
            arrived = transfers.pop().wait()
            if in_place is not None:
                return
            blocks = received.split(arrived)
            for target, parts, size in zip(self.of_sums, blocks, received.per_array, strict=False):
                torch.cat(parts, out=target[:size])
            for array, parts in zip(gathered, blocks[len(self.of_sums) :], strict=True):
                parts[ranks.rank] = array.own
                torch.cat(parts, out=array.of_all)

        return finish
