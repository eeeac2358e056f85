"""One module of each kind of storage, all with the same first weights."""

import torch

from support.harness import need_rocksdb, with_hyper_parameters
from torch_tbe import ComputeDevice, EmbeddingLocation, OptimType, TableBatchedEmbeddingBags
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

KINDS = ["in memory", "cached", "in a hash store", "on SSD"]


def make_kind(kind, tables, folder=None, **options):
    """On the CPU, with a cache of 64 rows if it has one."""
    options = with_hyper_parameters({"optimizer": OptimType.EXACT_ADAGRAD} | options)
    if kind == "in memory":
        module = TableBatchedEmbeddingBags(tables, **options)
    elif kind == "cached":
        place = EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CPU
        module = TableBatchedEmbeddingBags([(*t, *place) for t in tables], cache_sets=2, **options)
    else:
        if kind == "on SSD":
            need_rocksdb()
        on_ssd = {"ssd_storage_directory": folder}
        store = on_ssd if kind == "on SSD" else {"backend_type": BackendType.DRAM}
        module = SSDTableBatchedEmbeddingBags(tables, cache_sets=2, **store, **options)
    generator = torch.Generator().manual_seed(0)
    for weights in module.split_embedding_weights():
        weights[:] = torch.rand(weights.shape, generator=generator)
    return module


def contents(module):
    """Copies of all weights and states."""
    states = [state for table in module.split_optimizer_states() for state in table]
    return [view[:].clone() for view in (*module.split_embedding_weights(), *states)]
