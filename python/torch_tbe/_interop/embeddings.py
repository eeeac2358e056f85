"""The output of a call with indices and offsets, if only some of its features are pooled."""

from typing import NamedTuple

from torch import Tensor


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
