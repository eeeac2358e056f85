"""What earlier releases stored opens whole. support/released.py wrote the archives."""

import tarfile

import pytest
import torch

from support import released
from support.paths import DATA
from support.ranks import on_ranks
from support.whole_job import ON_SSD, Job
from torch_tbe import OptimType, serving
from torch_tbe.distributed import RowWise, load_checkpoint
from torch_tbe.optim import CombinedOptimizer

WEIGHTS = [[1, 1], [0.5, 0.5], [1, 1], [1, 1]]
SQUARES = [[0, 0], [4, 4], [0, 0], [0, 0]]


@pytest.fixture(params=["c61a08d", "d169d49", "6dad578"])
def folder(request, tmp_path):
    with tarfile.open(DATA / f"stored_by_{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_is_trained(module):
    assert module.split_embedding_weights()[0][:].tolist() == WEIGHTS
    assert module.split_optimizer_states()[0][0][:].tolist() == SQUARES
    assert module.get_optimizer_step() == 1


def assert_shards_are_trained(bags):
    shard = bags.local_shard("t")
    assert shard.weights[:].tolist() == WEIGHTS
    assert shard.states["momentum1"][:].tolist() == SQUARES
    assert bags.state_dict()["embedding_bags.t.step"] == 1


def test_a_modules_state_dict(folder):
    module = released.local()
    module.load_state_dict(torch.load(folder / "module.pt", weights_only=True))
    assert_is_trained(module)


def test_a_combined_optimizers_state_dict(folder):
    module = released.local()
    saved = torch.load(folder / "combined.pt", weights_only=True)
    CombinedOptimizer([module.fused_optimizer]).load_state_dict(saved)
    assert module.split_optimizer_states()[0][0].tolist() == SQUARES
    assert module.get_optimizer_step() == 1


def test_the_state_dicts_of_unfused_tables_and_their_optimizer(folder):
    module, optimizer = released.unfused()
    saved_module, saved_optimizer = torch.load(folder / "unfused.pt", weights_only=True)
    module.load_state_dict(saved_module)
    optimizer.load_state_dict(saved_optimizer)
    assert module.split_embedding_weights()[0].tolist() == WEIGHTS
    assert optimizer.split_optimizer_states()[0][0].tolist() == SQUARES


def test_a_store(folder):
    assert_is_trained(released.on_ssd(folder / "store"))


def test_a_snapshot_and_the_state_dict_beside_it(folder):
    module = released.on_ssd(folder / "new")
    module.load_snapshot(folder / "snapshot")
    module.load_state_dict(torch.load(folder / "on_ssd.pt", weights_only=True))
    assert_is_trained(module)


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_sharded_state_dict(folder, weights_only):
    bags = released.sharded()
    bags.load_state_dict(torch.load(folder / "sharded.pt", weights_only=weights_only))
    assert_shards_are_trained(bags)


def test_a_sharded_directory(folder):
    assert_shards_are_trained(released.sharded(folder / "sharded_store"))


def test_a_checkpoint_that_holds_objects_of_this_package(folder):
    state = {"bags": released.sharded(folder / "new"), "settings": None}
    with torch.serialization.safe_globals([OptimType, RowWise]):
        load_checkpoint(state, folder / "checkpoint")
    assert_shards_are_trained(state["bags"])
    assert state["settings"] == [OptimType.ADAM, RowWise((0,))]


def go_on_from_version_1(world, folder):
    for step, plan_number in (3, 0), (4, 1), (5, 1):
        job = Job(folder, world, plan_number)
        job.check(step, ON_SSD)
        job.train([step]).bags.close()


def test_a_directory_of_two_ranks_and_two_groups_in_version_1(tmp_path):
    """The code of d169d49 trained the job of support/whole_job.py for three steps."""
    with tarfile.open(DATA / "two_rank_directory_v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    on_ranks(2, go_on_from_version_1, tmp_path / "tables")


@pytest.mark.parametrize("source", ["store", "checkpoint"])
def test_a_hashed_table_in_version_4(source, tmp_path):
    with tarfile.open(DATA / "hashed_v4.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    bags = released.hashed(tmp_path / ("store" if source == "store" else "new"))
    if source == "checkpoint":
        load_checkpoint({"bags": bags}, tmp_path / "checkpoint")
    ids = [-1500, -1, 1500, 5000]
    assert (bags.num_rows(), bags.counts(ids).tolist()) == (3000, [2, 3, 1, 0])
    assert bags.last_seen(ids).tolist() == [3, 4, 3, -1]
    rows = bags.lookup("t", ids)[:, -1].tolist()
    assert rows == pytest.approx([0.5, 0.5 - 0.5**1.5, 1, 0])


def test_served_tables_and_their_changes(tmp_path):
    with tarfile.open(DATA / "served_v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    served = serving.load(tmp_path / "tables")
    batch = {"fp32": [1], "fp16": [1], "bf16": [1], "int8": [1], "int4": [[0, 1]], "int2": [1]}
    assert served(batch, concatenate=True).tolist() == [
        [0, 1, 3] * 3 + [0, 1, 255, 0, 1, 15, 0, 1, 3]
    ]
    assert served.lookup("hashed", [-1, 2**63, 5]).tolist() == [[1], [2], [0]]
    assert served.lookup("stored", [2**39, 7]).tolist() == [[4], [0.5]]
    served.apply_changes(tmp_path / "changes")
    assert served.lookup("hashed", [-1, 2**63, 5]).tolist() == [[0], [2], [3]]
