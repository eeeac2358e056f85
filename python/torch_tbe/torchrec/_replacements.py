"""What ``install()`` changes in TorchRec, which has no hook for another kernel."""

import weakref
from typing import Any

from torch import nn
from torchrec.distributed import (
    batched_embedding_kernel,
    embedding,
    embeddingbag,
    model_parallel,
    utils,
)
from torchrec.optim import keyed

from ._kernel import Kernel, KernelFactory, TableParameter, kernels_in
from ._optimizers import CombinedOptimizer, EmbeddingFusedOptimizer
from ._reshard import carry_over, local_shards
from ._torchrec_internals import NAMED_PARAMETERS, named_parameters_by_table, reorder_features_again

_update_shards = embeddingbag.ShardedEmbeddingBagCollection.update_shards
_load_state_dict = keyed.KeyedOptimizer.load_state_dict
_quantize = utils.EmbeddingQuantizationUtils.quantize_embedding_modules


def _update_shards_faithfully(
    collection: Any, changed_sharding_params: Any, env: Any, device: Any
) -> None:
    old_shards = local_shards(collection)
    _update_shards(collection, changed_sharding_params, env, device)
    reorder_features_again(collection)
    carry_over(old_shards, local_shards(collection), env, device)


def _quantize_only_fbgemm(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    # It would free the tables' memory before it found that it cannot set their precision.
    if any(kernels_in(module)):
        raise NotImplementedError(
            "quantize_embedding_modules is not supported on torch-tbe's kernels"
        )
    _quantize(self, module, *args, **kwargs)


def _note_parameters(emb_module: Any, table_name_to_count: Any, config: Any, **rest: Any) -> Any:
    """Makes freezing a table's parameter freeze the table."""
    parameters = dict(named_parameters_by_table(emb_module, table_name_to_count, config, **rest))
    for name, parameter in parameters.items() if isinstance(emb_module, Kernel) else []:
        parameter.__class__ = TableParameter
        parameter.kernel = weakref.proxy(emb_module)
        parameter.tables = [
            t for t, table in enumerate(config.embedding_tables) if table.name == name
        ]
    return iter(parameters.items())


def _load_with_or_without_steps(optimizer: Any, state_dict: Any) -> None:
    """A dict that FBGEMM's kernels or version 1 of ours wrote has no step for Adam and LAMB."""
    states, saved = optimizer.state, dict(state_dict["state"])
    for key, parameter in optimizer.params.items():
        if key in saved and parameter in states:
            steps = {n: step for n, step in states[parameter].items() if str(n).endswith(".iter")}
            saved[key] = steps | saved[key]
    _load_state_dict(optimizer, {**state_dict, "state": saved})


REPLACEMENTS: list[tuple[object, str, Any]] = [
    (batched_embedding_kernel, "SplitTableBatchedEmbeddingBagsCodegen", KernelFactory),
    (batched_embedding_kernel, "EmbeddingFusedOptimizer", EmbeddingFusedOptimizer),
    (keyed.KeyedOptimizer, "load_state_dict", _load_with_or_without_steps),
    (embeddingbag, "CombinedOptimizer", CombinedOptimizer),
    (model_parallel, "CombinedOptimizer", CombinedOptimizer),
    (batched_embedding_kernel, NAMED_PARAMETERS, _note_parameters),
    (embedding, "CombinedOptimizer", CombinedOptimizer),
    (embeddingbag.ShardedEmbeddingBagCollection, "update_shards", _update_shards_faithfully),
    (utils.EmbeddingQuantizationUtils, "quantize_embedding_modules", _quantize_only_fbgemm),
]
