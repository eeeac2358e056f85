"""What a sharded lookup returns, if not a tensor."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..._torch_internals import uncompiled


class Embeddings(NamedTuple):
    """The output of a sharded module that has sequence tables.

    Args:
        pooled: The output of the other tables' features.
        sequences: For each feature of a sequence table, by name, the row of each of its ids.

    Shape:
        - ``pooled``: ``[bags, sum of the pooled features' dims]``.
        - A sequence: ``[ids, dim]``.

    Example:
        >>> from torch_tbe import PoolingMode, pack_bags
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> tables = [Table("user", 1000, 16), Table("word", 500, 8, pooling=PoolingMode.NONE)]
        >>> output = ShardedEmbeddingBags(tables)(*pack_bags([[7], [[3, 11, 5]]]))
        >>> output.pooled.shape, output.sequences["word"].shape
        (torch.Size([1, 16]), torch.Size([3, 8]))
    """

    pooled: Tensor
    sequences: dict[str, Tensor]


class PendingEmbeddings:
    """An output that is still on its way, as a lookup with ``async_op=True`` returns it.

    Example:
        >>> from torch_tbe import pack_bags
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> bags = ShardedEmbeddingBags([Table("user", 1000, 16)])
        >>> pending = bags(*pack_bags([[7, 42]]), async_op=True)
        >>> pending.wait().shape
        torch.Size([2, 16])
    """

    def __init__(self, finish: Callable[[], Tensor | Embeddings]) -> None:
        self._output: Callable[[], Tensor | Embeddings] | Tensor | Embeddings = finish

    @uncompiled
    def wait(self) -> Tensor | Embeddings:
        """The output, which is the same at every call. On a GPU, only the stream waits for it."""
        if callable(self._output):
            self._output = self._output()
        return self._output
