"""After any rank is killed or ends, the directory and the checkpoint are those of one step."""

import json
import shutil
from collections import Counter

import pytest

from support.interrupts import IS_THOROUGH
from support.lockstep import run_python
from support.ranks import on_ranks
from support.sharded_jobs import ALONE
from support.whole_job import DIM, FIRST_WEIGHT, ON_SSD, ROWS, Job
from torch_tbe import OptimType, pack_bags
from torch_tbe._storage.persistent import PersistentStore
from torch_tbe.distributed import ShardedEmbeddingBags, Table
from torch_tbe.distributed._shards.directory import Directory
from torch_tbe.ssd import SSDTableBatchedEmbeddingBags


def kill(folder, count, *more):
    result = run_python("-m", "support.kill_trials", folder, str(count), *more)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_each_reopening_equals_an_unbroken_run(tmp_path):
    report = kill(tmp_path, count := 100 if IS_THOROUGH else 24)
    assert report["error"] is None, report["error"]
    assert len(report["kills"]) == count
    assert report["last_step"] > count // 4
    print(Counter(each["phase"] for each in report["kills"]))
    print(Counter(str(each["ranks"]) for each in report["kills"]))


def test_stores_that_commit_one_by_one_are_caught(tmp_path):
    report = kill(tmp_path, 100, "planted")
    assert "no flush in common" in report["error"] or "check" in report["error"]
    print("caught after", len(report["kills"]), "kills")


PROGRAM = """
import os, sys, torch, torch.distributed as dist
from support.ranks import World
from support.whole_job import Job
torch.set_num_threads(1)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int((child := os.fork()) == 0)

def main():
    dist.init_process_group("gloo", f"file://{{sys.argv[1]}}/meeting", world_size=2, rank=rank)
    job = Job(sys.argv[1] + "/tables", World(rank, 2, None)).train([0])
    job.bags.flush()
    job.train([1, 2])
    dist.barrier()
    dist.destroy_process_group()
    return job

job = main()
if rank == 0:
    os.waitpid(child, 0)
{end}
"""


def stored_step(world, folder):
    job = Job(folder, world)
    job.check(step := job.steps()["user"], ON_SSD)
    job.bags.close(flush=False)
    return step


@pytest.mark.parametrize(
    ("end", "step"),
    [
        ("pass", 3),
        ("if rank: del job", 3),
        ("job.bags.close()", 3),
        ("1 / (1 - rank)", 1),
        ("os._exit(0) if rank else job.bags.close()", 1),
    ],
    ids=["exit", "one drops it", "close", "one raises", "one dies"],
)
def test_the_training_since_the_last_flush_is_kept_if_all_ranks_end_well(end, step, tmp_path):
    result = run_python("-c", PROGRAM.format(end=end), tmp_path)
    assert result.returncode == 0, result.stderr
    assert on_ranks(2, stored_step, tmp_path / "tables") == [step, step]


def fail(*_):
    raise OSError("the disk is full")


def flush_again(world, folder):
    job = Job(folder, world).train([0])
    with pytest.MonkeyPatch.context() as patch:
        if world.rank == 1:
            patch.setattr(job.bags.stored_shards[1].storage.store, "write_commit", fail)
        with pytest.raises(OSError, match="the disk is full"):
            job.bags.flush()
    assert len(list(folder.glob(f"rank_{world.rank}/*/tbe-flush-*"))) == len(ON_SSD)
    job.train([1]).bags.flush()
    job.bags.close(flush=False)
    return stored_step(world, folder)


def test_a_flush_that_fails_on_one_rank_fails_on_all_and_can_be_tried_again(tmp_path):
    assert on_ranks(2, flush_again, tmp_path) == [2, 2]


def make_again(world, folder, owner, method):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Directory, "remove", lambda _: None)  # as after a kill
        patch.setattr(PersistentStore, "withdraw", lambda *_: None)
        if world.rank == 1:
            patch.setattr(owner, method, fail)
        with pytest.raises(OSError, match="the disk is full"):
            Job(folder, world)
    Job(folder, world, 1).train([0]).bags.close()
    return stored_step(world, folder)


@pytest.mark.parametrize("at", [(PersistentStore, "write_commit"), (Directory, "write_header")])
def test_a_directory_whose_making_was_cut_short_opens_as_a_new_one(at, tmp_path):
    assert on_ranks(2, make_again, tmp_path, *at) == [1, 1]


def test_groups_may_also_be_opened_apart(tmp_path):
    def train_once(*names):
        stores = {name: {"ssd_storage_directory": tmp_path / name} for name in names}
        bags = ShardedEmbeddingBags([Table(n, 9, 4, fused_params=p) for n, p in stores.items()])
        bags(*pack_bags([[1]] * len(names))).sum().backward()
        steps = [int(bags.state_dict()[f"embedding_bags.{name}.step"]) for name in names]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PersistentStore, "confirm", lambda *_: None)  # as on several ranks
            bags.close()
        return steps

    assert train_once("a", "b") == [1, 1]
    assert [train_once("a") for _ in range(2)] == [[2], [3]]
    assert train_once("a", "b", "c") == [4, 2, 1]


def test_a_store_that_has_lost_its_flushes_or_its_header_is_refused(tmp_path):
    Job(tmp_path / "first", ALONE).train([0]).bags.close()
    for pattern in "rank_0/group_1", "rank_0/group_1.json", "rank_0/group_1/tbe-flush-*":
        folder = shutil.copytree(tmp_path / "first", tmp_path / pattern.replace("/", " "))
        (lost,) = folder.glob(pattern)
        lost.rename(tmp_path / f"lost {lost.name}")
        with pytest.raises((OSError, ValueError), match=r"group_1.* is missing"):
            Job(folder, ALONE)


def backward_without_room(world, folder):
    job = Job(folder, world).train([0])
    loss = job.bags(*pack_bags([[1, 2, 3]] * 3)).sum()
    job.bags.flush()  # after which the backward must fetch its rows again
    with pytest.MonkeyPatch.context() as patch:
        if world.rank == 0:  # which holds that table
            patch.setattr(job.bags.stored_shards[1].storage.cache, "acquire", fail)
        with pytest.raises(OSError, match="the disk is full"):
            loss.backward()
    job.check(1)
    job.bags.stored_shards[0].table_set.set_step(1 + world.rank)
    with pytest.raises(ValueError, match="rank 0 has step 1, but rank 1 has step 2"):
        job.bags.flush()
    job.bags.close()
    with pytest.warns(match=r"goes back to step 1, .* \[\[1, 1\], \[2, 1\]\]"):
        return stored_step(world, folder)


def test_ranks_never_commit_different_steps(tmp_path):
    assert on_ranks(2, backward_without_room, tmp_path) == [1, 1]


def train_and_close(world, folder):
    Job(folder, world).train([0]).bags.close()


def test_damage_to_a_commit_that_is_not_needed_does_no_harm(tmp_path):
    on_ranks(2, train_and_close, tmp_path)
    earlier, _ = sorted(tmp_path.glob("rank_1/group_0/tbe-flush-*"))
    (earlier / "CURRENT").unlink()
    assert on_ranks(2, stored_step, tmp_path) == [1, 1]


def test_one_ranks_store_can_be_read_alone_but_not_flushed(tmp_path):
    on_ranks(2, train_and_close, tmp_path)
    first = dict.fromkeys(["ssd_uniform_init_lower", "ssd_uniform_init_upper"], FIRST_WEIGHT)
    options = {"table_names": ["user"], "optimizer": OptimType.EXACT_ADAGRAD} | first
    store = tmp_path / "rank_0" / "group_0"
    alone = SSDTableBatchedEmbeddingBags([(ROWS, DIM)], None, 1, store, **options)
    assert alone.get_optimizer_step() == 1
    alone(*pack_bags([[5]])).sum().backward()
    with pytest.raises(ValueError, match="can only be read"):
        alone.close()
    assert on_ranks(2, stored_step, tmp_path) == [1, 1]
