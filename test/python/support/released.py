"""One of each thing that users store, trained a little. As a script it writes them to a folder.

The archives `data/stored_by_<commit>.tar.gz` were written so by the code of that commit. The data
are exact in FP32, so a test can work out the rows by hand.
"""

import sys
from pathlib import Path

import torch

from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import (
    RowWise,
    ShardedEmbeddingBags,
    Table,
    save_checkpoint,
)
from torch_tbe.optim import CombinedOptimizer, SparseOptimizer
from torch_tbe.ssd import SSDTableBatchedEmbeddingBags

ADAGRAD = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.5, "eps": 0.0}
FROM_ONES = {"weight_init_min": 1.0, "weight_init_max": 1.0}


def local(**options):
    module = TableBatchedEmbeddingBags([(4, 2)], table_names=["t"], **options or ADAGRAD)
    module.init_embedding_weights_uniform(1, 1)
    return module


def unfused():
    module = local(optimizer=OptimType.NONE)
    return module, SparseOptimizer(module, OptimType.EXACT_ADAGRAD, lr=0.5, eps=0.0)


def on_ssd(directory):
    ones = {"ssd_uniform_init_lower": 1, "ssd_uniform_init_upper": 1}
    return SSDTableBatchedEmbeddingBags(
        [(4, 2)], ssd_storage_directory=directory, table_names=["t"], **ones, **ADAGRAD
    )


def sharded(directory=None):
    store = {} if directory is None else {"ssd_storage_directory": directory}
    return ShardedEmbeddingBags([Table("t", 4, 2, **FROM_ONES)], ADAGRAD | store)


def trained(module):
    """Row 1 gets a gradient of 2, so it becomes 1 - 0.5 * 2 / 2, and its sum of squares 4."""
    module(*pack_bags([[1, 1]])).sum().backward()
    return module


def hashed(directory):
    table = Table("t", None, 1024, storage=directory, admit_after=1, expire_after=3, **FROM_ONES)
    return ShardedEmbeddingBags([table], ADAGRAD)


def write_hashed(folder):
    """`data/hashed_v4.tar.gz`. It has enough rows for the store to be split into partitions."""
    module = hashed(folder / "store")
    for ids in [5000], range(-1500, 1500), range(-1500, 1501), [-1, 7]:
        module.lookup("t", list(ids)).sum().mul(2).backward()
    save_checkpoint({"bags": module}, folder / "checkpoint")
    module.close()


def write(folder):
    module = trained(local())
    torch.save(module.state_dict(), folder / "module.pt")
    torch.save(CombinedOptimizer([module.fused_optimizer]).state_dict(), folder / "combined.pt")
    module, optimizer = unfused()
    trained(module)
    optimizer.step()
    torch.save([module.state_dict(), optimizer.state_dict()], folder / "unfused.pt")

    module = trained(on_ssd(folder / "store"))
    module.snapshot(folder / "snapshot")
    torch.save(module.state_dict(), folder / "on_ssd.pt")
    module.close()

    torch.save(trained(sharded()).state_dict(), folder / "sharded.pt")
    module = trained(sharded(folder / "sharded_store"))
    settings = [OptimType.ADAM, RowWise((0,))]
    save_checkpoint({"bags": module, "settings": settings}, folder / "checkpoint")
    module.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
