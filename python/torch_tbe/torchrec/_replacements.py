"""What ``install()`` changes in TorchRec, which has no hook for another kernel."""

from typing import Any

from torch import nn
from torchrec.distributed import batched_embedding_kernel, embedding, embeddingbag, utils

from ._kernel import KernelFactory, kernels_in
from ._optimizers import CombinedOptimizer, EmbeddingFusedOptimizer
from ._reshard import carry_over, local_shards

_update_shards = embeddingbag.ShardedEmbeddingBagCollection.update_shards
_quantize = utils.EmbeddingQuantizationUtils.quantize_embedding_modules


def _update_shards_faithfully(
    collection: Any, changed_sharding_params: Any, env: Any, device: Any
) -> None:
    old_shards = local_shards(collection)
    _update_shards(collection, changed_sharding_params, env, device)
    # Once a plan's features were in the input's order, TorchRec would never again reorder them.
    collection._has_features_permute = True
    carry_over(old_shards, local_shards(collection), env, device)


def _quantize_only_fbgemm(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    # It would free the tables' memory before it found that it cannot set their precision.
    if any(kernels_in(module)):
        raise NotImplementedError(
            "quantize_embedding_modules is not supported on torch-tbe's kernels"
        )
    _quantize(self, module, *args, **kwargs)


REPLACEMENTS: list[tuple[object, str, Any]] = [
    (batched_embedding_kernel, "SplitTableBatchedEmbeddingBagsCodegen", KernelFactory),
    (batched_embedding_kernel, "EmbeddingFusedOptimizer", EmbeddingFusedOptimizer),
    (embeddingbag, "CombinedOptimizer", CombinedOptimizer),
    (embedding, "CombinedOptimizer", CombinedOptimizer),
    (embeddingbag.ShardedEmbeddingBagCollection, "update_shards", _update_shards_faithfully),
    (utils.EmbeddingQuantizationUtils, "quantize_embedding_modules", _quantize_only_fbgemm),
]
