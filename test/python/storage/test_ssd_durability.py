"""What a store's directory holds after flushes, snapshots, crashes and damage."""

import json
import shutil
import tarfile

import pytest
import torch

from support.lockstep import GLOBAL_DECAY, run_python, train
from support.paths import DATA
from support.ssd_trials import OPTIONS
from support.stored import ROWS, TABLES, assert_same_contents, contents, make_stored, make_twin
from torch_tbe import OptimType, SparseType


def trained_twin(steps):
    return train(make_twin(**OPTIONS), range(steps), ROWS)


@pytest.fixture
def flushed(tmp_path):
    """A closed store, ten steps in."""
    train(make_stored(tmp_path / "store", **OPTIONS), range(10), ROWS).close()
    return tmp_path / "store"


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_store_closed_without_a_flush_opens_as_of_its_last(flushed):
    module = train(make_stored(flushed, **OPTIONS), range(10, 15), ROWS)
    module.flush()
    train(module, range(50, 70), ROWS)
    assert module.cache_stats().rows_written > 200
    module.close(flush=False)
    reopened = make_stored(flushed, cache_bytes=10**6, **OPTIONS)
    assert_same_contents(train(reopened, range(15, 20), ROWS), trained_twin(20))


def test_the_learning_rate_and_seed_are_stored(tmp_path):
    module = make_stored(tmp_path)
    module.set_learning_rate(0.25)
    module.seed.fill_(5)
    module.close()
    module = make_stored(tmp_path)
    assert (module.get_learning_rate(), int(module.seed)) == (0.25, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables": TABLES[:2]}, "embedding_specs"),
        ({"tables": [*TABLES[:2], (100, 9)]}, "embedding_specs"),
        ({"table_names": ["a", "b", "c"]}, "table_names"),
        ({"optimizer": OptimType.ADAM}, "optimizer partial_row_wise_adam, but the module adam"),
        ({"weights_precision": SparseType.FP16}, "weights_precision bf16"),
        ({"optimizer_state_dtypes": {"momentum1": SparseType.BF16}}, "states"),
        ({"weight_decay_mode": 2}, "states .*prev_iter"),
        ({"ssd_init_seed": 1}, r"ssd_init_seed \d+, but the module 1"),
    ],
)
def test_another_layout_is_refused_and_changes_no_file(flushed, change, message):
    before = files_in(flushed)
    with pytest.raises(ValueError, match=message):
        make_stored(flushed, **OPTIONS | change)
    assert files_in(flushed) == before
    assert make_stored(flushed, **OPTIONS).get_optimizer_step() == 10


def test_a_later_format_is_refused(flushed):
    (flushed / "tbe-format").write_text("2\n")
    with pytest.raises(ValueError, match="format version 2; this release reads 1"):
        make_stored(flushed, **OPTIONS)


def test_a_store_has_one_user_at_a_time(flushed):
    module = make_stored(flushed, **OPTIONS)
    with pytest.raises(OSError, match="already open"):
        make_stored(flushed, **OPTIONS)
    other = run_python("-c", f"from support import stored; stored.make_stored({str(flushed)!r})")
    assert "already open" in other.stderr
    assert_same_contents(train(module, range(10, 12), ROWS), trained_twin(12))


def test_a_closed_module_says_so(flushed):
    module = make_stored(flushed, **OPTIONS)
    view = module.split_embedding_weights()[0]
    module.close()
    module.close()
    for use in (lambda: train(module, [0], ROWS), module.flush, lambda: view[0]):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_other_files_in_the_directory_are_left_alone(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "notes").write_text("mine")
    (tmp_path / "tbe-flush-1.bak").mkdir()
    (tmp_path / "tbe-flush-9.tmp").mkdir()  # as a crash leaves it
    for _ in range(2):
        train(make_stored(tmp_path), range(3), ROWS).close()
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"work", "tbe-flush-1.bak", "tbe-format", "tbe-lock", "tbe-flush-3"}


@pytest.mark.parametrize("source", ["disk", "memory"])
@pytest.mark.parametrize("target", ["disk", "memory"])
def test_a_snapshot_brings_a_module_back(tmp_path, source, target):
    first = make_stored(tmp_path / "first" if source == "disk" else None, **OPTIONS)
    train(first, range(10), ROWS).snapshot(tmp_path / "snapshot")
    state = first.state_dict()
    train(first, range(30, 50), ROWS).close()
    shutil.rmtree(tmp_path / "first", ignore_errors=True)
    before = files_in(tmp_path / "snapshot")

    second = make_stored(tmp_path / "second" if target == "disk" else None, **OPTIONS)
    train(second, range(60, 65), ROWS)
    with pytest.raises(RuntimeError, match=r"has iter 10, but the store 5.*load_snapshot"):
        second.load_state_dict(state)
    second.load_snapshot(tmp_path / "snapshot")
    second.load_state_dict(state)
    assert_same_contents(train(second, range(10, 20), ROWS), trained_twin(20))
    second.close()
    assert files_in(tmp_path / "snapshot") == before
    assert_same_contents(make_stored(tmp_path / "snapshot", **OPTIONS), trained_twin(10))


def test_a_state_dict_does_not_pass_for_rows_that_were_written():
    pretrained = make_stored()
    pretrained.split_embedding_weights()[0][3] = 1
    with pytest.raises(RuntimeError, match="holds no rows"):
        make_stored().load_state_dict(pretrained.state_dict())


def test_bad_snapshots_are_refused_with_nothing_changed(flushed, tmp_path):
    module = train(make_stored(tmp_path / "own", **GLOBAL_DECAY), range(3), ROWS)
    with pytest.raises(FileExistsError):
        module.snapshot(flushed)
    with pytest.raises(ValueError, match="own directory"):
        module.snapshot(tmp_path / "own")
    with pytest.raises(NotADirectoryError):
        module.snapshot(flushed / "tbe-format" / "below")
    with pytest.raises(ValueError, match="has optimizer"):
        module.load_snapshot(flushed)
    with pytest.raises(OSError, match="no store or snapshot"):
        module.load_snapshot(tmp_path / "missing")
    assert_same_contents(module, train(make_twin(**GLOBAL_DECAY), range(3), ROWS))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *(
            (p, d)
            for p in ("*/*.sst", "*/MANIFEST*", "*/CURRENT")
            for d in (flip_a_bit, cut_short, remove)
        ),
        ("tbe-flush-*", remove),
        ("tbe-format", lambda path: path.write_text("")),
    ],
)
def test_damage_raises_and_never_gives_wrong_rows(flushed, pattern, damage):
    damage(max(flushed.glob(pattern), key=lambda path: path.stat().st_size))
    before = files_in(flushed)
    with pytest.raises(OSError, match=r"store in .*|is damaged"):
        contents(make_stored(flushed, **OPTIONS))
    assert files_in(flushed) == before


def test_a_damaged_snapshot_does_not_replace_the_last_flush(flushed, tmp_path):
    flip_a_bit(max(flushed.glob("*/*.sst"), key=lambda path: path.stat().st_size))
    module = train(make_stored(tmp_path / "own", **OPTIONS), range(3), ROWS)
    with pytest.raises(OSError, match="checksum mismatch"):
        module.load_snapshot(flushed)
    module.close()
    assert_same_contents(make_stored(tmp_path / "own", **OPTIONS), trained_twin(3))


def test_the_optimizers_state_dict_cannot_rewind_the_step_alone():
    module = train(make_stored(**OPTIONS), [0], ROWS)
    early = module.fused_optimizer.state_dict()
    with pytest.raises(ValueError, match=r"has step 1, but the stored rows .* step 3"):
        train(module, [1, 2], ROWS).fused_optimizer.load_state_dict(early)
    assert_same_contents(module, trained_twin(3))


def test_a_frozen_decaying_table_is_restored(tmp_path):
    modules = [train(m, range(5), ROWS) for m in (make_stored(**OPTIONS), make_stored(**OPTIONS))]
    modules[0].snapshot(tmp_path)
    state = modules[0].state_dict()
    for module in modules:
        module.freeze([0])
    train(modules[0], range(5), ROWS).load_snapshot(tmp_path)
    modules[0].load_state_dict(state)
    assert_same_contents(*modules)


def run_trial(name, directory):
    result = run_python("-m", "support.ssd_trials", name, directory)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_full_disk_raises_and_leaves_the_last_flush(flushed):
    report = run_trial("full_disk", flushed)
    assert "File too large" in report["error"]
    assert report["step_while_full"] == 10
    assert_same_contents(train(make_stored(flushed, **OPTIONS), [10], ROWS), trained_twin(11))


def test_a_call_that_could_not_write_works_once_there_is_room(flushed):
    errors = [error for error in run_trial("retries", flushed) if error != "none"]
    assert len(errors) > 30
    assert all("File too large" in error and str(flushed) in error for error in errors), errors


def test_50_kills_each_leave_a_completed_flush(tmp_path):
    report = run_trial("kills", tmp_path)
    assert len(report["kills"]) == 50
    for kill in report["kills"]:
        assert kill["opened_at"] in kill["possible_flushes"]
        assert kill["same_bits"]
    assert sum(kill["during_flush"] for kill in report["kills"]) > 0
    assert report["kills"][-1]["opened_at"] >= 50
    assert report["same_bits_at_the_end"]


def test_version_1_opens_as_it_always_did(tmp_path):
    with tarfile.open(DATA / "ssd_store_v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    module = make_stored(tmp_path, [(4, 2), (2**63 - 1, 3)], table_names=["a", "b"], **OPTIONS)
    assert (module.get_optimizer_step(), int(module.seed)) == (9, 1234)
    views = [module.split_embedding_weights()[1], *module.split_optimizer_states()[1]]
    assert [view[2**62].tolist() for view in views] == [[1, 2, 3], [4, 5, 6], 7, 8]
    assert torch.cat(list(views[0].ids())).tolist() == [2**62]
