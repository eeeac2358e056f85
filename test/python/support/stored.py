"""Modules behind the row cache, each beside an in-memory twin with the same rows and seed."""

import torch

from support.harness import (
    DEVICE,
    assert_same_bits,
    make_module,
    need_rocksdb,
    snapshot,
    with_hyper_parameters,
)
from torch_tbe import ComputeDevice, EmbeddingLocation, OptimType
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

TABLES = [(300, 8), (200, 6), (100, 8)]
ROWS = [rows for rows, _ in TABLES]


def make_stored(directory=None, tables=TABLES, **options):
    """On disk if there is a directory, else in memory."""
    if directory is not None:
        need_rocksdb()
    torch.manual_seed(1)
    options = with_hyper_parameters({"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD} | options)
    if "cache_sets" not in options:
        options.setdefault("cache_bytes", 1000)
    return SSDTableBatchedEmbeddingBags(
        tables,
        ssd_storage_directory=directory,
        backend_type=BackendType.DRAM if directory is None else BackendType.SSD,
        ssd_uniform_init_lower=-1,
        ssd_uniform_init_upper=1,
        device=DEVICE,
        **options,
    )


def make_twin(tables=TABLES, locations=None, **options):
    """An in-memory module that starts as `make_stored` does."""
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD} | options
    same = {k: v for k, v in options.items() if k in ("weights_precision", "table_names")}
    first = iter(make_stored(tables=tables, **same).split_embedding_weights())
    if locations is not None:
        compute = ComputeDevice[DEVICE.type.upper()]
        tables = [
            (*table, EmbeddingLocation[at], compute)
            for table, at in zip(tables, locations, strict=True)
        ]
    torch.manual_seed(1)
    return make_module(tables, lambda *shape: next(first)[:], **options)


def make_cached(tables=TABLES, **options):
    options.setdefault("cache_load_factor", 0.01)
    return make_twin(tables, ["MANAGED_CACHING"] * len(tables), **options)


def contents(module):
    """Like `snapshot`, for lazy views too."""
    if not isinstance(module, SSDTableBatchedEmbeddingBags):
        return snapshot(module)
    states = [state for table in module.split_optimizer_states() for state in table]
    return [view[:] for view in (*module.split_embedding_weights(), *states)]


def assert_same_contents(actual, expected):
    assert actual.get_optimizer_step() == expected.get_optimizer_step()
    assert_same_bits(contents(actual), contents(expected))


def existing_ids(module, table=0):
    return sorted(
        id for ids in module.split_embedding_weights()[table].ids() for id in ids.tolist()
    )
