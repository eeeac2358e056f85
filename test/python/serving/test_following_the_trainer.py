"""A server that applies changes equals a fresh export, and refuses those that do not fit."""

import copy
import json
import os
import random
import threading

import pytest
import torch

from support.harness import need_rocksdb
from support.interrupts import CtrlC
from support.kinds import KINDS, make_kind
from support.lockstep import GLOBAL_DECAY
from support.serving import MIXED, assert_same, model_tables, train, trainer
from torch_tbe import EmbeddingTables, Table, pack_bags, serving
from torch_tbe.distributed import load_checkpoint, save_checkpoint
from torch_tbe.serving import _change_log


@pytest.fixture
def file(tmp_path):
    return tmp_path / "changes"


def follow(served, tables, file, **options):
    dtypes = [table.dtype for table in served.current_snapshot().schema.tables]
    keys = getattr(tables, "tables", range(len(dtypes)))
    usual = {"since": served.version, "dtype": dict(zip(keys, dtypes, strict=True))}
    version = tables.save_changes(file, **usual | options)
    served.apply_changes(file)
    assert served.version == version


def listed(file, table):
    """The ids that a file has rows for, and those that it deletes."""
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = json.loads(data[8:start])
    ids = (
        memoryview(data)[start:][slice(*tensors[f"{table}.ids"]["data_offsets"])].cast("q").tolist()
    )
    rows = tensors[f"{table}.rows"]["shape"][0]
    return ids[:rows], ids[rows:]


@pytest.mark.kernels
@pytest.mark.parametrize("rules", ["expiry", "all rules", "on SSD", "global decay"])
def test_a_server_equals_a_fresh_export_bit_for_bit(rules, file, tmp_path):
    of_url = {"admit_after": 1, "max_rows": 9} if rules == "all rules" else {}
    if rules == "on SSD":
        need_rocksdb()
        of_url = {"storage": tmp_path / "store"}
    tables = trainer(
        tables=model_tables(**of_url), **GLOBAL_DECAY if rules == "global decay" else {}
    )
    served, deleted = train(tables, range(2)).for_inference(MIXED, path=tmp_path / "first"), 0
    for step in range(2, 10):
        follow(served, train(tables, [step]), file)
        deleted += len(listed(file, 2)[1])
        assert_same(served, tables.for_inference(MIXED), [step - 3, step])
        assert len(served.row_ids()["url"]) == tables.num_rows()
    assert deleted >= 10
    served.save(tmp_path / "folded")
    tables.for_inference(MIXED).save(tmp_path / "fresh")
    assert (tmp_path / "folded").read_bytes() == (tmp_path / "fresh").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_has_only_what_changed(kind, file, tmp_path):
    module = make_kind(kind, [(90, 8), (70, 5)], tmp_path / "store", track_changes=True)
    module(*pack_bags([[1], [2]])).sum().backward()
    served = module.for_inference("int8")
    module(*pack_bags([[80, 3], [[], [2]]])).sum().backward()
    module.split_embedding_weights()[1][9] = torch.ones(5)
    follow(served, module, file, since=1)
    assert (listed(file, 0), listed(file, 1)) == (([3, 80], []), ([2, 9], []))
    torch.testing.assert_close(served.packed_rows(), module.for_inference("int8").packed_rows())


def test_random_edits_against_a_dict(file):
    """Changes of all sizes make layers that are merged, and servers lag by different amounts."""
    chance, rows = random.Random(0), {}
    tables = EmbeddingTables([Table("t", None, 64)], track_changes=True)
    servers, most_layers = [tables.for_inference() for _ in range(2)], 0
    for turn in range(60):
        ids = chance.sample(range(-500, 500), chance.choice([1, 1, 2, 10, 60, 600]))
        if chance.random() < 0.3:
            tables.delete(ids)
            rows = {id: row for id, row in rows.items() if id not in ids}
        else:
            tables.load_pretrained("t", torch.full((len(ids), 64), turn + 1.0), torch.tensor(ids))
            rows |= dict.fromkeys(ids, turn + 1.0)
        follow(server := chance.choices(servers, [4, 1])[0], tables, file)
        assert server.lookup("t", range(-500, 500))[:, 63].tolist() == [
            rows.get(id, 0) for id in range(-500, 500)
        ]
        assert sorted(server.row_ids()["t"].tolist()) == sorted(rows)
        most_layers = max(most_layers, len(server.current_snapshot().images))
    assert 4 <= most_layers <= 6


def test_an_endless_stream_fills_neither_the_server_nor_the_log(file, monkeypatch):
    monkeypatch.setattr(_change_log, "_LEAST_GONE_ROWS", 0)
    tables = EmbeddingTables(
        [Table("t", None, 4, expire_after=2)], update_on="backward", track_changes=True
    )
    served, sizes = tables.for_inference(), []
    first = served.version
    for step in range(40):
        tables({"t": torch.arange(100) + 100 * step})["t"].sum().backward()
        follow(served, tables, file)
        sizes.append((served.nbytes, len(tables._change_log._rows[0].ids)))
    assert max(sizes[20:]) <= max(sizes[:10])
    assert served.row_ids()["t"].tolist() == list(range(3800, 4000))
    with pytest.raises(ValueError, match="no longer known"):
        tables.save_changes(file, first)


def test_writes_of_every_kind_are_followed(file):
    tables = trainer()
    served = train(tables, range(2)).for_inference()
    with torch.no_grad():
        tables.weight("user")[7] = 1
    follow(served, tables, file)
    assert listed(file, 0) == ([7], [])
    tables.weight("item").sum().backward()  # as a tied layer does
    tables.fused_optimizer.step()
    tables.resize("user", 310)
    follow(served, tables, file)
    assert_same(served, tables.for_inference())
    assert torch.equal(served.lookup("user", [309]), tables.lookup("user", [309]))
    with pytest.raises(ValueError, match=r"\[0, 310\)"):
        served({"user": [310]})


def test_readers_never_see_a_mixture(tmp_path):
    tables = EmbeddingTables([Table("a", 3000, 16), Table("b", None, 16)], track_changes=True)
    ids = torch.arange(3000)
    for number in range(41):
        for name in "ab":
            tables.load_pretrained(name, torch.full((3000, 16), float(number)), ids)
        if number == 0:
            served = tables.for_inference("int8")
            version = served.version
        version = tables.save_changes(tmp_path / str(number), version, "int8")
    seen, has_read, is_done = [[], [], []], threading.Semaphore(0), threading.Event()

    def read(own):
        while not is_done.is_set():
            own.append(served({"a": ids, "b": ids}, concatenate=True).aminmax())
            has_read.release()

    readers = [threading.Thread(target=read, args=[own]) for own in seen]
    for reader in readers:
        reader.start()
    try:
        for number in range(41):
            served.apply_changes(tmp_path / str(number))
            count = sum(map(len, seen))
            while sum(map(len, seen)) <= count + len(readers):  # one has then read this version
                assert has_read.acquire(timeout=60)
    finally:
        is_done.set()
        for reader in readers:
            reader.join()
    assert all(low == high for own in seen for low, high in own)
    assert all(own == sorted(own) for own in seen)
    assert {int(low) for own in seen for low, _ in own} == set(range(41))


def assert_refused(served, file, message):
    before = copy.deepcopy(served)
    with pytest.raises(ValueError, match=f"{file}.*{message}"):
        served.apply_changes(file)
    assert served.version == before.version
    assert_same(served, before, [3])


def test_a_gap_and_old_changes_are_refused_but_an_overlap_is_not(tmp_path):
    tables = train(trainer(), range(2))
    served = tables.for_inference(MIXED)
    train(tables, [2, 3]).save_changes(tmp_path / "2 to 4", since=2, dtype=MIXED)
    train(tables, [4, 5]).save_changes(tmp_path / "4 to 6", since=4, dtype=MIXED)
    tables.save_changes(tmp_path / "3 to 6", since=3, dtype=MIXED)
    for name in "4 to 6", "3 to 6":
        assert_refused(served, tmp_path / name, "there is a gap")
    for name in "2 to 4", "2 to 4", "3 to 6":
        served.apply_changes(tmp_path / name)
    assert_same(served, tables.for_inference(MIXED))
    assert_refused(served, tmp_path / "2 to 4", "older than this copy")


def test_an_edit_within_one_step_is_a_version_of_its_own(tmp_path):
    tables = trainer()
    served = tables.for_inference()
    tables.load_pretrained("user", torch.ones(300, 12))
    version = tables.save_changes(tmp_path / "first", served.version)
    train(tables, [0]).save_changes(tmp_path / "second", json.loads(json.dumps(version)))
    assert_refused(served, tmp_path / "second", "there is a gap")


def test_changes_of_another_run_or_dtype_are_refused(file):
    torch.manual_seed(0)
    tables = trainer(tables=model_tables()[:2])
    served = tables.for_inference("int8")
    for other in trainer(tables=model_tables()[:2]), copy.deepcopy(tables):
        other.save_changes(file, 0, "int8")
        with pytest.raises(ValueError, match="from another run"):
            served.apply_changes(file)
        with pytest.raises(ValueError, match="version of another run"):
            other.save_changes(file, served.version)
    tables.load_pretrained("user", torch.ones(300, 12))
    tables.save_changes(file, served.version, "int4")
    with pytest.raises(ValueError, match="the dtype 'int4' for table 'user', not 'int8'"):
        served.apply_changes(file)


def test_after_a_rollback_only_earlier_copies_follow(file, tmp_path):
    tables = train(trainer(), range(3))
    early = tables.for_inference(MIXED)
    save_checkpoint({"tables": tables}, tmp_path / "checkpoint")
    late = train(tables, range(3, 5)).for_inference(MIXED)
    train(tables, [5]).save_changes(tmp_path / "of the lost part", late.version, MIXED)
    load_checkpoint({"tables": tables}, tmp_path / "checkpoint")
    train(tables, range(7, 12))
    with pytest.raises(ValueError, match="rolled back"):
        tables.save_changes(file, late.version)
    for step in 0, 5:
        tables.save_changes(file, step, MIXED)
        assert_refused(late, file, "rolled back")
    follow(early, tables, file)
    assert_refused(early, tmp_path / "of the lost part", "rolled back")
    follow(late, tables, file, since=late, dtype=None)
    for served in early, late:
        assert_same(served, tables.for_inference(MIXED))


def test_a_restarted_trainer_compares_with_the_served_file(file, tmp_path):
    tables = train(trainer(), range(3))
    served = tables.for_inference(MIXED, path=tmp_path / "served")
    save_checkpoint({"tables": tables}, tmp_path / "checkpoint")
    load_checkpoint({"tables": (resumed := trainer())}, tmp_path / "checkpoint")
    follow(served, train(resumed, range(3, 6)), file, since=serving.load(tmp_path / "served"))
    assert len(listed(file, 0)[0]) <= 3 * 6
    follow(served, train(resumed, [6]), file)
    assert_same(served, train(tables, range(3, 7)).for_inference(MIXED))


def test_a_table_shrinks_if_its_growth_is_rolled_back(file):
    small = EmbeddingTables([Table("t", 10, 4)], track_changes=True)
    (grown := copy.deepcopy(small)).resize("t", 20)
    served = grown.for_inference()
    follow(served, small, file, since=served)
    assert sorted(served.topk("t", torch.ones(4), 20).ids.tolist()) == list(range(10))
    assert torch.equal(served.weight("t"), small.weight("t"))


def test_a_forked_trainer_is_another_run(file, monkeypatch):
    served = (tables := trainer(tables=model_tables()[:2])).for_inference()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(ValueError, match="another run"):
        tables.save_changes(file, served.version)


def test_what_is_no_file_of_changes_is_refused(file, tmp_path):
    tables = trainer()
    served = tables.for_inference(path=tmp_path / "whole")
    assert_refused(served, tmp_path / "whole", "holds whole tables")
    train(tables, [0]).save_changes(file, 0)
    with pytest.raises(ValueError, match="holds changes"):
        serving.load(file)
    data = bytearray(file.read_bytes())
    data[-300] ^= 4
    file.write_bytes(data)
    assert_refused(served, file, "damaged")


def test_bad_arguments(file):
    with pytest.raises(ValueError, match="track_changes=True"):
        trainer(track_changes=False).save_changes(file, 0)
    for since in 1, -1, "0", None, True, ("run", 1):
        with pytest.raises(ValueError, match="since"):
            trainer().save_changes(file, since)
    with pytest.raises(ValueError, match="since is no copy of these tables"):
        trainer().save_changes(file, trainer(tables=model_tables()[:1]).for_inference())
    with pytest.raises(ValueError, match="track_changes holds for all tables"):
        EmbeddingTables([Table("t", 9, 4, fused_params={"track_changes": True})])
    assert not file.exists()


def test_ctrl_c_loses_no_change(file):
    tables = trainer()
    served = tables.for_inference(MIXED)

    def save_and_apply():
        tables.save_changes(file, served.version, MIXED)
        served.apply_changes(file)

    train(tables, [0])
    with CtrlC() as dry_run:
        save_and_apply()
    for step, point in enumerate(dry_run.points(sample=40), 1):
        train(tables, [step])
        with CtrlC(point):
            save_and_apply()
        save_and_apply()
        assert_same(served, tables.for_inference(MIXED), [step])
