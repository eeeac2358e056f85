"""A checkpoint is found damaged or is whole; and a save or load that fails changes nothing."""

import errno
import itertools
import os
import random
import re
import shutil
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from support.harness import assert_same_bits
from support.interrupts import IS_THOROUGH
from support.kinds import contents
from support.lockstep import GLOBAL_DECAY
from support.ranks import on_ranks
from support.recipes import Model, make, rows_of, train
from support.sharded_jobs import ALONE
from support.ssd_trials import files_limited_to
from support.whole_job import Job
from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import load_checkpoint, load_unsharded, save_checkpoint
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def saved(tmp_path):
    save_checkpoint(Job(tmp_path / "source", ALONE).train(range(5)).state, tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "tables", ALONE).train(range(2))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
def test_a_flipped_bit_is_refused_by_the_files_name_or_lies_in_padding(pattern, saved, job):
    (file,) = saved.glob(pattern)
    data, refused, step = file.read_bytes(), 0, 2
    places = random.Random(0).sample(range(len(data)), 1000 if IS_THOROUGH else 30)
    for at in places:
        file.write_bytes(flipped(data, at))
        try:
            load_checkpoint(job.state, saved)
            step = 5
        except (OSError, ValueError) as error:
            assert str(saved) in str(error)  # noqa: PT017
            refused += 1
        job.check(step)
        job.train([step])
        step += 1
        if step > 6:
            file.write_bytes(data)
            load_checkpoint(job.state, saved)
            step = 5
    assert refused > len(places) // 4
    print(refused, "of", len(places), "refused")


@pytest.mark.parametrize("writer", ["ours", "ours without checksums", "torch's"])
def test_every_flipped_bit_of_a_row_is_refused(writer, tmp_path, monkeypatch):
    source, bags = train(make("sharded"), range(3)), make("sharded")
    if writer == "torch's":  # as in versions 1 and 2
        dcp.save({"bags": source.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    else:
        with torch.utils.serialization.config.patch({"save.compute_crc32": writer == "ours"}):
            save_checkpoint({"bags": source}, tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    data, before = file.read_bytes(), rows_of(bags)
    first = data.index(rows_of(source)[3].numpy().tobytes())
    for at in range(first, first + 16):
        file.write_bytes(flipped(data, at))
        with pytest.raises(OSError, match=f"{re.escape(str(file))} is damaged, in .*item.weight"):
            load_checkpoint({"bags": bags}, tmp_path)
    with pytest.raises(OSError, match="is damaged"):
        load_unsharded(make("in memory"), tmp_path)
    assert torch.equal(rows_of(bags), before)


def test_no_bit_of_an_archive_changes_its_tensor_unnoticed(tmp_path):
    """Two libraries read the archive, and they could differ over a damaged header."""
    save_checkpoint({"rows": (rows := torch.arange(1.0, 200))}, tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    data = file.read_bytes()
    entry = data.rindex(b"PK\1\2", 0, data.rindex(b"data/0"))  # in the central directory
    places = range(len(data)) if IS_THOROUGH else range(entry, entry + 46)
    for at, bit in itertools.product(places, range(8)):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        state = {"rows": torch.zeros(199)}
        try:
            load_checkpoint(state, tmp_path)
        except OSError:
            assert not state["rows"].any()
        else:
            assert torch.equal(state["rows"], rows), (at, bit)


def test_a_checkpoint_that_torch_wrote_without_checksums_loads(tmp_path):
    source, bags = train(make("sharded"), range(3)), make("sharded")
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        dcp.save({"bags": source.state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    load_checkpoint({"bags": bags}, tmp_path)
    assert torch.equal(rows_of(bags), rows_of(source))


def test_torch_loads_our_checkpoint(tmp_path):
    source, bags = train(make("sharded"), range(3)), make("sharded")
    save_checkpoint({"bags": source}, tmp_path)
    dcp.load({"bags": bags}, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(rows_of(bags), rows_of(source))


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
@pytest.mark.parametrize("share", [0, 0.5, 0.98, None], ids=["empty", "half", "most", "missing"])
def test_a_file_that_was_cut_short_is_named(pattern, share, saved, job):
    (file,) = saved.glob(pattern)
    data = file.read_bytes()
    file.unlink() if share is None else file.write_bytes(data[: int(share * len(data))])
    with pytest.raises((OSError, ValueError), match=re.escape(str(saved))):
        load_checkpoint(job.state, saved)
    job.check(2)
    file.write_bytes(data)
    load_checkpoint(job.state, saved)
    job.check(5)


def test_a_later_version_is_refused(saved, job):
    index = saved / ".metadata"
    index.write_bytes(index.read_bytes().replace(b"checkpoint 3,", b"checkpoint 4,"))
    with pytest.raises(ValueError, match="format version 4; this release reads up to 3"):
        load_checkpoint(job.state, saved)


def save_without_room(world, folder):
    job, saved = Job(folder / "tables", world).train([0]), folder / "saved"
    group = {"process_group": world.group}
    save_checkpoint(job.state, saved, **group)
    files = sorted(saved.iterdir())
    job.train([1]).bags.flush()
    for limit in 0, 100, 3000:
        with (
            files_limited_to(limit if world.rank == 1 else 2**40),
            pytest.raises(OSError, match=f"{os.strerror(errno.EFBIG)}.*{re.escape(str(saved))}"),
        ):
            save_checkpoint(job.state, saved, overwrite=True, **group)
    other = Job(folder / "other", world)
    load_checkpoint(other.state, saved, **group)
    other.check(1)
    assert sorted(saved.iterdir()) == files
    save_checkpoint(job.state, saved, overwrite=True, **group)
    load_checkpoint(other.state, saved, **group)
    other.check(2)
    assert len(list(saved.iterdir())) == len(files)
    job.bags.close(), other.bags.close()


def test_a_save_that_fails_on_one_rank_leaves_the_checkpoint_before_it(tmp_path):
    on_ranks(2, save_without_room, tmp_path)


def test_a_load_without_room_for_the_rows_can_be_tried_again(saved, job, tmp_path):
    job.bags.flush()
    with files_limited_to(100), pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
        load_checkpoint(job.state, saved)
    job.check(2)
    load_checkpoint(job.state, saved)
    job.check(5)


class Reader:
    def __init__(self, position, refuses=None):
        self.position, self.refuses = position, refuses

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position[:] = saved["position"]
        if self.position == self.refuses:
            raise ValueError("that file is gone")


class Vocabulary(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.reader = Reader(*arguments)
        self.weight = nn.Parameter(torch.tensor(self.reader.position, dtype=torch.float32))

    def get_extra_state(self):
        return self.reader.state_dict()

    def set_extra_state(self, state):
        self.reader.load_state_dict(state)


class Hooked(nn.Module):
    """It refuses a value of its tensor."""

    def __init__(self, position, refuses=None):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(position, dtype=torch.float32))
        self.register_load_state_dict_post_hook(partial(self.check, refuses))

    @staticmethod
    def check(refuses, module, _):
        if module.position == refuses:
            raise ValueError("that file is gone")

    @property
    def position(self):
        return self.weight.tolist()


def load_with_a_refusal(world, folder, kind):
    group = {"process_group": world.group}
    source, job = (Job(folder / str(n), world).train(range(n)) for n in (5, 2))
    save_checkpoint({"first": Reader([5]), "last": kind([5])} | source.state, folder / "c", **group)
    first, last = Reader([2]), kind([2], [5] if world.rank == 1 else None)
    job.state = {"first": first, "last": last} | job.state
    with pytest.raises(ValueError, match="that file is gone"):
        load_checkpoint(job.state, folder / "c", **group)
    job.check(2)
    assert first.position == getattr(last, "reader", last).position == [2]
    assert kind is Reader or last.weight == 2
    job.bags.close(flush=False), source.bags.close()
    reopened = Job(folder / "2", world)
    reopened.check(0)
    reopened.bags.close()


@pytest.mark.parametrize("kind", [Reader, Vocabulary, Hooked])
def test_an_object_that_refuses_its_state_on_one_rank_undoes_the_load_on_all(kind, tmp_path):
    on_ranks(2, load_with_a_refusal, tmp_path, kind)


def test_unsharded_tables_of_another_rule_are_refused_before_they_are_overwritten(tmp_path):
    adam, lamb = (
        TableBatchedEmbeddingBags([(9, 4)], optimizer=each)
        for each in (OptimType.ADAM, OptimType.LAMB)
    )
    adam(*pack_bags([[1]])).sum().backward()
    save_checkpoint({"bags": adam}, tmp_path)
    with pytest.raises(ValueError, match="of optimizer adam, the module of lamb"):
        load_checkpoint({"bags": lamb}, tmp_path)
    assert not any(tensor.any() for tensor in contents(lamb))
    assert lamb.get_optimizer_step() == 0


@pytest.mark.parametrize("kind", ["in memory", "cached", "in a hash store", "on SSD"])
def test_a_checkpoint_holds_a_model_with_any_unsharded_tables(kind, tmp_path, monkeypatch):
    def start(name):
        model = Model(make(kind, tmp_path / name))
        dense = torch.optim.Adam(model.top.parameters())
        return {"model": model, "dense": dense, "fused": model.bags.fused_optimizer}

    monkeypatch.setattr("torch_tbe.distributed._values.PIECE_BYTES", 100)  # several chunks
    old, new = start("old"), start("new")
    train(old["model"], range(3), old["dense"])
    save_checkpoint(old, tmp_path / "saved")
    shutil.rmtree(tmp_path / "old", ignore_errors=True)
    train(new["model"], [9], new["dense"])
    load_checkpoint(new, tmp_path / "saved")
    assert_same_bits(contents(new["model"].bags), contents(old["model"].bags))
    assert new["model"].bags.get_optimizer_step() == 3
    assert torch.equal(new["model"].top.weight, old["model"].top.weight)
    getattr(old["model"].bags, "close", lambda flush: None)(flush=False)


def own_hashed_tables(world, folder):
    old, new = (
        SSDTableBatchedEmbeddingBags([(2**62, 4), (9, 2)], backend_type=BackendType.DRAM)
        for _ in range(2)
    )
    old.split_embedding_weights()[0][2**40 + world.rank] = 7
    save_checkpoint({"bags": old}, folder, process_group=world.group)
    load_checkpoint({"bags": new}, folder, process_group=world.group)
    unseen = pack_bags([[5], [5]])
    assert torch.equal(new.eval()(*unseen), old.eval()(*unseen))
    return [(i.tolist(), v.tolist()) for i, v in new.split_embedding_weights()[0].items()]


def test_each_rank_gets_back_its_own_unsharded_store(tmp_path):
    rows = on_ranks(2, own_hashed_tables, tmp_path)
    assert rows == [[([2**40 + rank], [[7] * 4])] for rank in range(2)]
    with pytest.raises(ValueError, match="differed by rank"):
        load_checkpoint({"bags": make("in a hash store")}, tmp_path)


def test_a_checkpoint_that_is_replaced_during_its_load_loads_whole(saved, job, monkeypatch):
    def replace_it(*_):
        shutil.rmtree(saved, ignore_errors=True)

    monkeypatch.setattr("torch_tbe.distributed._values.PIECE_BYTES", 1)  # so that none is kept
    job.top.register_load_state_dict_pre_hook(replace_it)
    load_checkpoint(job.state, saved)
    job.check(5)


@pytest.mark.parametrize("kind", ["in memory", "in a hash store", "sharded", "sharded on SSD"])
def test_a_frozen_table_stops_decaying_after_a_load(kind, tmp_path):
    old, new = (make(kind, tmp_path / name, **GLOBAL_DECAY) for name in ("old", "new"))
    save_checkpoint({"bags": train(old, range(5))}, tmp_path / "saved")
    new.freeze()
    load_checkpoint({"bags": new}, tmp_path / "saved")
    torch.testing.assert_close(rows_of(new), rows_of(old))
    is_sharded = "sharded" in kind
    states = new.local_shard("item").states if is_sharded else new.get_optimizer_state()[0]
    assert not states["prev_iter"][:].any()
