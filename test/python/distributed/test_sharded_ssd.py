"""SSD tables, sharded: training, resharding, their directories and checkpoints."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.harness import assert_close, with_hyper_parameters
from support.lockstep import ADAM_WITH_DECAY
from support.ranks import counting_bytes, on_ranks
from support.sharded_jobs import ALONE, METADATA_BYTES, STATEFUL, Job, random_plan, resuming, saving
from support.sharded_runs import ID_RANGE, KINDS, TABLES, Twins, on_ssd, raw_ids
from torch_tbe import pack_bags
from torch_tbe._storage.cache import RowCache
from torch_tbe._storage.persistent import PersistentStore
from torch_tbe._storage.store import CachedStore
from torch_tbe.distributed import (
    RowWise,
    ShardedEmbeddingBags,
    Table,
    TableWise,
    load_checkpoint,
    load_unsharded,
    save_checkpoint,
)
from torch_tbe.optim import (
    EmbeddingFusedOptimizer,
    KeyValueEmbeddingFusedOptimizer,
    WarmupOptimizer,
    WarmupPolicy,
    WarmupStage,
)
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

IN_DRAM = [on_ssd(table, backend_type=BackendType.DRAM) for table in TABLES]


def mostly_on_ssd(directory):
    return [t if t.name == "item" else on_ssd(t, ssd_storage_directory=directory) for t in TABLES]


def row_count(bags, table):
    shard = bags.local_shard(table)
    return 0 if shard is None else sum(map(len, shard.weights.ids()))


def training_and_resharding(world, tables, options):
    twins = Twins(world, KINDS["table-wise"](world.size), tables, **options).fill()
    generator = random.Random(world.size)
    for seed in range(6):
        twins.train([seed], weighted=seed % 2 == 1, variable=seed > 3)
        twins.bags.reshard(random_plan(generator, world.size), piece_bytes=1000)
    twins.bags.freeze("user")
    twins.singles["user"].freeze()
    twins.train([6], weighted=True)
    count = row_count(twins.bags, "user")
    twins.bags.close()
    return count


@pytest.mark.parametrize(("size", "optimizer"), list(zip([2, 3, 2, 4], STATEFUL, strict=True)))
def test_training_with_reshards_equals_the_single_module(size, optimizer):
    assert sum(on_ranks(size, training_and_resharding, IN_DRAM, STATEFUL[optimizer])) == 23


def test_the_same_on_disk_beside_a_table_in_memory(tmp_path):
    assert sum(on_ranks(3, training_and_resharding, mostly_on_ssd(tmp_path), ADAM_WITH_DECAY)) == 23


def raw_table(world, placement, **store):
    params = (store or {"backend_type": BackendType.DRAM}) | {"cache_bytes": 1 << 16}
    table = Table("t", ID_RANGE, 8, fused_params=params, weight_init_min=1, weight_init_max=2)
    options = with_hyper_parameters(ADAM_WITH_DECAY)
    return ShardedEmbeddingBags([table], options, {"t": placement}, process_group=world.group)


def moved_bytes(world):
    bags, batch = raw_table(world, RowWise()), pack_bags([raw_ids(torch.arange(3000))])
    first = bags(*batch)
    first.sum().backward()
    before, trained = row_count(bags, "t"), bags(*batch).detach()
    with counting_bytes(world) as sent:
        bags.reshard({"t": TableWise(1)})
    assert torch.equal(bags(*batch), trained)
    record_bytes = 8 + (8 * 4 + 8 * 4 + 4 + 8)  # the id; weights, two momenta and prev_iter
    assert 0 <= sum(sent) - (world.rank != 1) * before * record_bytes < METADATA_BYTES
    return first.tolist(), row_count(bags, "t")


def test_only_moved_rows_travel_and_new_rows_do_not_depend_on_the_plan():
    values, counts = zip(*on_ranks(3, moved_bytes), strict=True)
    assert counts == (0, 3000, 0)
    alone = raw_table(ALONE, TableWise(0))(*pack_bags([raw_ids(torch.arange(3000))]))
    assert values == (alone.tolist(),) * 3
    assert 1 <= alone.min() < alone.max() <= 2


def failing(world, directory, method):
    twins = Twins(world, KINDS["row-wise"](world.size), mostly_on_ssd(directory), **ADAM_WITH_DECAY)
    twins.fill().train([1])
    owner = {"acquire": RowCache, "write_commit": PersistentStore}.get(method, CachedStore)
    before, original, calls = row_count(twins.bags, "user"), getattr(owner, method), []

    def fails_once(*arguments):
        calls.append(None)
        if world.rank == 0 and len(calls) == 1:
            raise OSError("the disk is full")
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, fails_once)
        with pytest.raises((OSError, RuntimeError), match="the disk is full"):  # noqa: PT012
            twins.bags.reshard(
                {"user": TableWise(0 if method == "write" else 1), "item": TableWise(1)}
            )
            twins.step(2)
    if method != "acquire":
        assert row_count(twins.bags, "user") == before
        assert twins.bags.plan["item"] == RowWise((0, 1))
        twins.train([2])
    twins.bags.close()


@pytest.mark.parametrize("method", ["read", "write", "write_commit", "acquire"])
def test_a_store_that_fails_on_one_rank_raises_on_all(method, tmp_path):
    on_ranks(2, failing, tmp_path, method)


BATCH = pack_bags([raw_ids(torch.arange(50))])


def training_once(world, directory, placement):
    """Returns the rows before and after."""
    bags = raw_table(world, placement, ssd_storage_directory=directory)
    before = bags(*BATCH)
    before.sum().backward()
    bags.reshard({"t": RowWise([1, 0])})
    after = bags(*BATCH).tolist()
    bags.close()
    return before.tolist(), after


def left_with_copies(world, directory):
    def fail(*_):
        patch.setattr(CachedStore, "erase", fail)
        raise OSError("the disk is gone")

    bags = raw_table(world, RowWise(), ssd_storage_directory=directory / "tables")
    bags(*BATCH).sum().backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PersistentStore, "write_commit", fail)
        with pytest.warns(match="are left here"), pytest.raises(OSError, match="is gone"):
            bags.reshard({"t": TableWise(0)})
    with_copies = sum(map(len, bags.stored_shards[0].storage.ids(0)))
    bags(*BATCH).sum().backward()  # the copies are out of date now
    trained = bags(*BATCH).detach()
    save_checkpoint({"bags": bags}, directory / "saved", process_group=world.group)
    bags.reshard({"t": TableWise(1)})
    assert torch.equal(bags(*BATCH), trained)
    bags.close()
    return with_copies


def test_copies_from_a_reshard_that_was_cut_short_are_neither_moved_nor_saved(tmp_path):
    assert on_ranks(2, left_with_copies, tmp_path)[0] == 50
    saved = dcp.FileSystemReader(tmp_path / "saved").read_metadata().state_dict_metadata
    assert saved["bags.embedding_bags.t.rows"].size[0] == 50


def refused(world, directory, message):
    with pytest.raises(ValueError, match=message):
        raw_table(world, RowWise(), ssd_storage_directory=directory)


def test_a_directory_migrates_to_another_plan_and_refuses_all_else(tmp_path):
    root, stale = tmp_path / "tables", tmp_path / "stale"
    (_, trained), _ = on_ranks(2, training_once, root, RowWise())
    shutil.copytree(root / "rank_1", stale)
    (reopened, _), _ = on_ranks(2, training_once, root, TableWise(1))
    assert reopened == trained

    on_ranks(1, refused, root, "has world_size 2, but this process 1")
    on_ranks(3, refused, root, "has world_size 2, but this process 3")
    shutil.rmtree(root / "rank_1")
    on_ranks(2, refused, root, "rank_1/group_0.json is missing")
    assert not (root / "rank_1").exists()
    stale.rename(root / "rank_1")
    on_ranks(2, refused, root, r"no flush in common; .* steps \[\[2, 2\], \[1, 1\]\]")
    record = root / "rank_1" / "group_0.json"
    saved = json.loads(record.read_text())
    record.write_text(json.dumps(saved | {"tables": ["other"]}))
    on_ranks(2, refused, root, r"holds the tables \['other'\], not \['t'\]")
    record.write_text(json.dumps(saved | {"format_version": 3}))
    on_ranks(2, refused, root, "has format version 3; this release reads up to 2")


def test_save_on_four_ranks_load_on_three_and_on_one_and_go_on(tmp_path):
    saved = tmp_path / "checkpoint"
    on_ranks(4, saving, saved, False, KINDS["row-wise"](4), mostly_on_ssd(tmp_path / "four"))
    on_ranks(3, resuming, saved, False, KINDS["row-wise"](3), mostly_on_ssd(tmp_path / "three"))
    on_ranks(1, resuming, saved, False, None, mostly_on_ssd(tmp_path / "one"))

    job = Job(ALONE, None)
    job.replay_singles(range(4), size=4)
    options = with_hyper_parameters(ADAM_WITH_DECAY) | {"backend_type": BackendType.DRAM}
    module = SSDTableBatchedEmbeddingBags([(ID_RANGE, 8)], table_names=["user"], **options)
    load_unsharded(module, saved)
    rows = module.split_embedding_weights()[0][raw_ids(torch.arange(23))]
    assert_close(rows, job.twins.singles["user"].split_embedding_weights()[0])
    assert module.get_optimizer_step() == 4
    with pytest.raises(ValueError, match=r"table 'user' was saved with 'ssd "):
        load_checkpoint(job.state, saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_way_of_saving_misses_the_rows(tmp_path):
    bags = raw_table(ALONE, RowWise())
    stale = bags.state_dict()
    save_checkpoint({"bags": bags}, tmp_path / "empty")
    first = bags(*BATCH)
    first.sum().backward()
    with pytest.raises(TypeError, match="needs save_checkpoint"):
        torch.save(bags.state_dict(), tmp_path / "file")
    with pytest.raises(dcp.CheckpointException, match="needs save_checkpoint"):
        dcp.save({"bags": bags}, checkpoint_id=tmp_path / "plain")
    with pytest.raises(RuntimeError, match="holds no rows"):
        bags.load_state_dict(stale)
    load_checkpoint({"bags": bags}, tmp_path / "empty")
    assert row_count(bags, "t") == 0
    assert torch.equal(bags(*BATCH), first)


@pytest.mark.parametrize("sharded", [True, False])
def test_a_load_that_fails_midway_changes_nothing(tmp_path, monkeypatch, sharded):
    def opened():
        store = {"ssd_storage_directory": tmp_path / "store"}
        if sharded:
            return raw_table(ALONE, RowWise(), **store)
        store |= {"ssd_uniform_init_lower": 1, "ssd_uniform_init_upper": 2}
        options = with_hyper_parameters(ADAM_WITH_DECAY) | store
        return SSDTableBatchedEmbeddingBags([(ID_RANGE, 8)], table_names=["t"], **options)

    def load(module):
        saved = tmp_path / "saved"
        load_checkpoint({"bags": module}, saved) if sharded else load_unsharded(module, saved)

    def unreadable(*_):
        raise OSError("cut short")

    empty = raw_table(ALONE, RowWise())
    save_checkpoint({"bags": empty}, tmp_path / "saved")
    module = opened()
    module(*BATCH).sum().backward()
    trained = module(*BATCH).detach()
    with monkeypatch.context() as patch:
        patch.setattr("torch_tbe.distributed._checkpoint.reader.Reader.records", unreadable)
        with pytest.raises(OSError, match="cut short"):
            load(module)
        assert torch.equal(module(*BATCH), trained)
        module.close()
        module = opened()
        assert torch.equal(module(*BATCH), trained)
        with pytest.raises(OSError, match="cut short"):
            load(module)
    load(module)
    assert torch.equal(module(*BATCH), empty(*BATCH))
    module.close()


def test_a_close_that_fails_frees_all_stores_and_commits_none(tmp_path, monkeypatch):
    def opened():
        stores = {name: {"ssd_storage_directory": tmp_path / name} for name in "abc"}
        return ShardedEmbeddingBags([Table(n, 9, 4, fused_params=p) for n, p in stores.items()])

    def full(*_):
        raise OSError("full")

    bags, batch = opened(), pack_bags([[1], [2], [3]])
    first = bags(*batch)
    first.sum().backward()
    monkeypatch.setattr(bags.stored_shards[1].storage.store, "write_commit", full)
    with pytest.raises(OSError, match="full"):
        bags.close()
    assert torch.equal(opened()(*batch), first)


def two_schedules(world, directory):
    table = Table("memory", 10, 4, fused_params={"optimizer_key": "near", "learning_rate": 0.4})
    far = {"optimizer_key": "far", "learning_rate": 0.8, "ssd_storage_directory": directory}
    tables = [table, replace(table, name="ssd", rows=ID_RANGE, fused_params=far)]
    bags = ShardedEmbeddingBags(tables, process_group=world.group)
    optimizer = WarmupOptimizer(
        bags.fused_optimizer,
        {
            "near": [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.0)],
            "far": [WarmupStage(WarmupPolicy.STEP, max_iters=100, value=0.5, decay_iters=2)],
        },
    )
    assert isinstance(optimizer.by_key("near"), EmbeddingFusedOptimizer)
    assert isinstance(optimizer.by_key("far"), KeyValueEmbeddingFusedOptimizer)
    batch, moves = pack_bags([[3], [2**62]]), []
    for step in range(6):
        bags.reshard(dict.fromkeys(["memory", "ssd"], TableWise(step % 2)))
        before = bags(*batch)
        before.sum().backward()  # SGD with a mean gradient of 1: a row moves by its rate
        moves.append((before - bags(*batch))[0, [0, 4]].tolist())
        optimizer.step()
    bags.close()
    return moves


def test_a_key_in_memory_and_one_on_ssd_follow_two_schedules(tmp_path):
    expected = torch.tensor([[0, 0.1, 0.2, 0.3, 0.4, 0.4], [0.8, 0.8, 0.4, 0.4, 0.2, 0.2]]).T
    for moves in on_ranks(2, two_schedules, tmp_path):
        assert_close(torch.tensor(moves), expected)


def test_the_key_value_optimizer_of_an_unsharded_module(tmp_path):
    def make():
        options = {"backend_type": BackendType.DRAM, "optimizer_key": "far", "learning_rate": 0.5}
        return SSDTableBatchedEmbeddingBags([(ID_RANGE, 4)], table_names=["t"], **options)

    module, other = make(), make()
    optimizer = module.fused_optimizer
    assert isinstance(optimizer, KeyValueEmbeddingFusedOptimizer)
    module(*pack_bags([[2**62]])).backward(torch.full([1, 4], 3.0))
    assert optimizer.optimizer_key == "far"
    assert optimizer.state["t.weight"]["momentum1"][2**62] == 9
    optimizer.param_groups[0]["lr"] = 0.25
    module.snapshot(tmp_path)
    other.load_snapshot(tmp_path)
    other.set_learning_rate(0.9)
    other.fused_optimizer.load_state_dict(optimizer.state_dict())
    assert (other.get_learning_rate(), other.get_optimizer_step()) == (0.25, 1)
    with pytest.raises(ValueError, match="need a KeyValueEmbeddingFusedOptimizer"):
        EmbeddingFusedOptimizer(module)


def opening_after_a_refusal(world, directory):
    def open_tables(cache_bytes):
        store = {"ssd_storage_directory": directory, "cache_bytes": cache_bytes}
        return ShardedEmbeddingBags([Table("a", 9, 4)], store, process_group=world.group)

    with pytest.raises(ValueError, match="cache_bytes is -1"):
        open_tables(-world.rank)
    open_tables(1000).close()


def test_a_refused_construction_leaves_no_store_behind(tmp_path):
    on_ranks(2, opening_after_a_refusal, tmp_path)


@pytest.mark.parametrize(
    "store", [{}, {"backend_type": BackendType.DRAM}], ids=["memory", "stored"]
)
def test_pretrained_vectors_owe_no_decay(store):
    bags = ShardedEmbeddingBags([Table("a", 3, 4)], ADAM_WITH_DECAY | store)
    for row in [1, 2, 2, 2]:
        bags(*pack_bags([[row]])).sum().backward()
    bags.load_pretrained("a", torch.ones(3, 4))
    assert (bags(*pack_bags([[0, 1, 2]])) == 1).all()
