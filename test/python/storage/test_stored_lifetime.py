"""What stored tables keep when their program ends, and when their state dict can be saved."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save as save_safetensors
from torch.testing import assert_close

from support.lockstep import run_python
from support.recipes import DIM, ROWS, batch, make, rows_of, torch_adagrad, torch_twin, train
from torch_tbe import OptimType
from torch_tbe.distributed import ShardedEmbeddingBags, Table
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

OPTIONS = {"optimizer": OptimType.EXACT_ADAGRAD, "cache_sets": 2}


def reopened(kind, folder, **more):
    options = OPTIONS | more | {"ssd_storage_directory": folder}
    if kind == "sharded on SSD":
        return ShardedEmbeddingBags([Table("item", ROWS, DIM)], options)
    return SSDTableBatchedEmbeddingBags([(ROWS, DIM)], table_names=["item"], **options)


def rows_after(steps):
    twin = torch_twin()
    return train(twin, range(steps), torch_adagrad(twin)).weight


PROGRAM = """
import multiprocessing, sys
from support.recipes import batch, make, train

def main():
    global bags
    bags = make(sys.argv[1], sys.argv[2])
    train(bags, [0]).flush()
    train(bags, [1, 2])
    bags.fused_optimizer, bags(*batch(3))
    {end}

{start}
"""
IN_A_CHILD = 'child = multiprocessing.get_context("fork").Process(target=main); child.start()'


@pytest.mark.parametrize(
    ("kind", "start", "end", "steps"),
    [
        ("on SSD", "main()", "pass", 3),
        ("on SSD", IN_A_CHILD, "pass", 3),
        ("on SSD", "main()", "1 / 0", 1),
        ("on SSD", "main()", "bags.close(flush=False)", 1),
        ("sharded on SSD", "main()", "sys.exit()", 3),
    ],
    ids=["normal", "in a child", "exception", "discarded", "sharded"],
)
def test_only_a_normal_exit_commits(kind, start, end, steps, tmp_path):
    result = run_python("-c", PROGRAM.format(start=start, end=end), kind, tmp_path)
    assert result.returncode == (end == "1 / 0"), result.stderr
    assert_close(rows_of(reopened(kind, tmp_path)), rows_after(steps))


@pytest.mark.parametrize("kind", ["on SSD", "sharded on SSD"])
def test_dropping_the_module_commits(kind, tmp_path):
    assert train(make(kind, tmp_path), range(3)).fused_optimizer
    gc.collect()
    assert_close(rows_of(reopened(kind, tmp_path)), rows_after(3))


def test_a_kept_loss_or_state_dict_keeps_no_store_open(tmp_path):
    bags = make("on SSD", tmp_path)
    loss, saved = bags(*batch(0)).sum(), bags.state_dict()
    loss.backward()
    del bags
    assert reopened("on SSD", tmp_path).get_optimizer_step() == saved["iter"] + 1


@pytest.mark.parametrize(
    "end", [lambda bags: None, lambda bags: bags.close()], ids=["drop", "close"]
)
def test_reading_a_store_at_another_rate_leaves_its_schedule(end, tmp_path):
    bags = make("on SSD", tmp_path)
    bags.set_learning_rate(0.03)
    bags.close()
    bags = reopened("on SSD", tmp_path, learning_rate=0)
    assert_close(rows_of(bags), rows_after(0))
    end(bags)
    del bags
    assert reopened("on SSD", tmp_path, learning_rate=0.1).get_learning_rate() == 0.03


def test_a_view_that_outlives_its_module_commits_too(tmp_path):
    view = train(make("on SSD", tmp_path), range(3)).split_embedding_weights()[0]
    view[5] = 7
    del view
    bags = reopened("on SSD", tmp_path)
    assert (bags.get_optimizer_step(), rows_of(bags)[5].tolist()) == (3, [7] * DIM)


SAVES = {
    "torch.save": lambda saved, _: torch.save(saved, io.BytesIO()),
    "of copies": lambda saved, _: torch.save(
        {k: v.clone() for k, v in saved.items()}, io.BytesIO()
    ),
    "deepcopy": lambda saved, _: copy.deepcopy(saved),
    "safetensors": lambda saved, _: save_safetensors(saved),
    "dcp": lambda saved, folder: dcp.save(saved, checkpoint_id=folder, no_dist=True),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", SAVES)
def test_a_state_dict_is_saved_only_beside_a_snapshot_of_its_moment(way, tmp_path):
    bags = train(make("in a hash store"), range(3))
    bags.snapshot(tmp_path / "snapshot")
    SAVES[way](bags.state_dict(), tmp_path / "first")
    with pytest.raises((RuntimeError, dcp.CheckpointException), match=r"first call snapshot\("):
        SAVES[way](train(bags, [3]).state_dict(), tmp_path / "second")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_checkpoint_fills_a_state_dict_after_its_snapshot_is_loaded(tmp_path):
    old, new = train(make("in a hash store"), range(3)), make("in a hash store")
    old.snapshot(tmp_path / "snapshot")
    old.set_learning_rate(0.03)
    dcp.save(old.state_dict(), checkpoint_id=tmp_path / "rest", no_dist=True)
    saved = new.state_dict()
    dcp.load(saved, checkpoint_id=tmp_path / "rest", no_dist=True)
    new.load_snapshot(tmp_path / "snapshot")
    new.load_state_dict(saved)
    assert new.get_learning_rate() == 0.03


def test_unnamed_modules_start_apart_and_keep_their_first_rows(tmp_path):
    def unnamed(name):
        return SSDTableBatchedEmbeddingBags([(ROWS, DIM)], None, 2, tmp_path / name)

    users, items = unnamed("users"), unnamed("items")
    first = rows_of(users)
    assert not (first == rows_of(items)).any()
    users.snapshot(tmp_path / "snapshot")
    users.close()
    in_memory = SSDTableBatchedEmbeddingBags([(ROWS, DIM)], None, 2, backend_type=BackendType.DRAM)
    for other in items, in_memory:
        other.load_snapshot(tmp_path / "snapshot")
    items.close()
    for each in unnamed("users"), unnamed("items"), in_memory:
        assert torch.equal(rows_of(each), first)


def test_a_url_is_no_directory():
    with pytest.raises(ValueError, match="URL is not supported"):
        make("on SSD", "s3://bucket/tables")
