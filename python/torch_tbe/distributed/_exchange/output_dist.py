"""The output dist: returns sums to the ranks that asked for them, and brings their gradient."""

from collections.abc import Sequence

from torch import Tensor

from .input_dist import InputDist, ReceivedBatch


class OutputDist:
    """The way back of one ``InputDist``. The outputs are a matrix for each feature."""

    def __init__(self, input_dist: InputDist, received: ReceivedBatch) -> None:
        self._input_dist = input_dist
        self._ranks = input_dist.sharding.ranks
        self._sizes_summed_here = received.output_sizes
        self._sizes_asked_for = input_dist.output_sizes

    def forward(self, sums: Tensor, outputs: Sequence[Tensor]) -> None:
        """Fills the outputs of this sharding's features."""
        room = self._ranks.scratch(self._sizes_asked_for)
        message = self._ranks.exchange(sums, self._sizes_summed_here, self._sizes_asked_for, room)
        for bucketizer, blocks in self._input_dist.split(message).items():
            bucketizer.read_sums(blocks, [outputs[f] for f in bucketizer.run.features])

    def backward(self, gradients: Sequence[Tensor], factor: float) -> Tensor:
        """Sends ``factor`` times the outputs' gradients. Returns that of this rank's sums."""
        message = self._ranks.scratch(self._sizes_asked_for)
        for bucketizer, blocks in self._input_dist.split(message).items():
            bucketizer.write_gradients(
                blocks, [gradients[f] for f in bucketizer.run.features], factor
            )
        room = self._ranks.scratch(self._sizes_summed_here)
        return self._ranks.exchange(message, self._sizes_asked_for, self._sizes_summed_here, room)
