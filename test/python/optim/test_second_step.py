"""step() applies a gradient once, wherever the rows lie and whenever the update is made."""

import pytest

from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, ShardedSparseOptimizer, Table
from torch_tbe.optim import SparseOptimizer
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

SGD = {"optimizer": OptimType.EXACT_SGD, "learning_rate": 0.5}
NONE = {"optimizer": OptimType.NONE}
IN_DRAM = {"backend_type": BackendType.DRAM, "cache_sets": 1}
TABLE = Table("t", 2, 1, weight_init_min=0, weight_init_max=0)


def fused(module):
    return module, module.fused_optimizer


def unfused(module, kind):
    return module, kind(module, OptimType.EXACT_SGD, lr=0.5)


def stored():
    zeros = {"ssd_uniform_init_lower": 0, "ssd_uniform_init_upper": 0}
    return SSDTableBatchedEmbeddingBags([(2, 1)], **IN_DRAM, **zeros, **SGD)


KINDS = {
    "local": lambda: fused(TableBatchedEmbeddingBags([(2, 1)], **SGD)),
    "stored": lambda: fused(stored()),
    "sharded": lambda: fused(ShardedEmbeddingBags([TABLE], SGD)),
    "sharded, stored": lambda: fused(ShardedEmbeddingBags([TABLE], SGD | IN_DRAM)),
    "local, unfused": lambda: unfused(TableBatchedEmbeddingBags([(2, 1)], **NONE), SparseOptimizer),
    "sharded, unfused": lambda: unfused(
        ShardedEmbeddingBags([TABLE], NONE), ShardedSparseOptimizer
    ),
}


def rows(module):
    return module(*pack_bags([[0, 1]])).flatten().tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_step_does_nothing_and_the_next_backward_starts_a_new_gradient(kind):
    module, optimizer = KINDS[kind]()
    module(*pack_bags([[0]])).sum().backward()
    optimizer.step()
    optimizer.step()
    assert rows(module) == [-0.5, 0]
    module(*pack_bags([[1]])).sum().backward()
    optimizer.step()
    assert rows(module) == [-0.5, -0.5]


def test_a_local_gradient_can_still_be_read_after_its_step():
    module, optimizer = KINDS["local, unfused"]()
    module(*pack_bags([[1, 1]])).sum().backward()
    optimizer.step()
    assert module.split_embedding_gradients()[0].to_dense().tolist() == [[0], [2]]
