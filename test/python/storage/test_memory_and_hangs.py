"""Memory follows the job and is freed at once; and no call runs on forever."""

import gc
import importlib
import weakref

import numpy as np
import pytest
import torch

from support.lockstep import run_python
from support.recipes import DIM, EVERY_KIND, batch, first_weights, make, train
from torch_tbe.distributed import RowWise, load_checkpoint, save_checkpoint
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

PRELUDE = """
import os, re, sys, torch, torch.distributed.checkpoint
from torch_tbe import pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, Table, load_checkpoint, save_checkpoint
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

def mebibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
"""


def printed_by(program, *arguments):
    result = run_python("-c", PRELUDE + program, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_checkpoint_of_many_stored_tables_passes_through_memory(tmp_path):
    program = """
options = {"ssd_storage_directory": sys.argv[1] + "/tables", "cache_bytes": 1 << 20}
bags = ShardedEmbeddingBags([Table(f"t{t}", 2**62, 1024) for t in range(64)], options)
for name in bags.plan:
    bags.local_shard(name).weights[:2048] = 1
bags.flush()
before = mebibytes("VmHWM")
save_checkpoint({"bags": bags}, sys.argv[1] + "/saved")
load_checkpoint({"bags": bags}, sys.argv[1] + "/saved")
print(mebibytes("VmHWM") - before)
"""
    assert int(printed_by(program, tmp_path)) < 512 // 2


def test_nearly_empty_hashed_tables_take_nearly_no_memory():
    program = """
tables = SSDTableBatchedEmbeddingBags([(2**62, 4)] * 2000, None, 64, backend_type=BackendType.DRAM)
tables(*pack_bags([[1]] * 2000)).sum().backward()
before = mebibytes("VmRSS")
tables.flush()
print(mebibytes("VmRSS") - before)
"""
    assert int(printed_by(program)) < 8


def test_a_hashed_table_keeps_its_rows_as_it_grows():
    bags = SSDTableBatchedEmbeddingBags([(2**62, 1000)], None, 1, backend_type=BackendType.DRAM)
    (weights,) = bags.split_embedding_weights()
    for id in range(150):  # past two blocks
        weights[id] = id
    assert torch.equal(weights[:150], torch.arange(150.0)[:, None].expand(-1, 1000))


def test_a_forked_process_is_refused_a_store_and_exits(tmp_path):
    program = """
import signal
SSDTableBatchedEmbeddingBags([(9, 4)], None, 1, sys.argv[1] + "/parent").close()
if (child := os.fork()) == 0:
    signal.alarm(60)
    try:
        SSDTableBatchedEmbeddingBags([(9, 4)], None, 1, sys.argv[1] + "/child")
    except RuntimeError as error:
        print(error, flush=True)
    sys.exit(0)
print(os.waitpid(child, 0)[1])
"""
    refusal, status = printed_by(program, tmp_path).splitlines()
    assert refusal.startswith("a forked process cannot open a store")
    assert status == "0"
    assert not (tmp_path / "child").exists()


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.tensor, np.asarray])
def test_a_view_converts_at_once_or_is_refused_at_once(convert):
    (small,) = make("in a hash store").split_embedding_weights()
    assert convert(small).tolist() == first_weights().tolist()
    bags = SSDTableBatchedEmbeddingBags([(2**63 - 1, DIM)], backend_type=BackendType.DRAM)
    with pytest.raises(torch.OutOfMemoryError, match="weights of table 0"):
        convert(bags.split_embedding_weights()[0])


@pytest.mark.parametrize("kind", sorted(set(EVERY_KIND) - {"compiled"}))
def test_dropping_a_module_frees_its_tables_without_the_cycle_collector(kind, tmp_path):
    def use():
        bags = make(kind, tmp_path / "tables")
        state = {"bags": train(bags, range(2), bags.fused_optimizer), "fused": bags.fused_optimizer}
        save_checkpoint(state, tmp_path / "saved", overwrite=True)
        load_checkpoint(state, tmp_path / "saved")
        bags.load_state_dict(bags.state_dict())
        for refused in (
            lambda: load_checkpoint(state, tmp_path / "missing"),
            lambda: bags(batch(0)[0] + 99, batch(0)[1]),
        ):
            try:
                refused()
            except (ValueError, RuntimeError, OSError):
                continue
        if "sharded" in kind:
            bags.reshard({"item": RowWise((0,))})
            (shards,) = [*bags.memory_shards, *bags.stored_shards]
            return weakref.ref(bags), weakref.ref(shards.storage)
        return weakref.ref(bags), weakref.ref(bags.table_set.storage)

    importlib.import_module("torch._dynamo")  # with which other code runs
    use()  # Torch keeps the frames of its first imports.
    gc.collect()
    gc.disable()
    try:
        assert [each() for each in use()] == [None, None]
    finally:
        gc.enable()
