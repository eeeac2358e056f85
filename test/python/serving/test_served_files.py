"""Saving, mapping, and refusing a file that is damaged."""

import json
import os
import random
import resource
import signal
from pathlib import Path

import pytest
import safetensors
import torch

from support.interrupts import CtrlC
from support.lockstep import run_python
from support.serving import MIXED, assert_same, train, trainer
from torch_tbe import EmbeddingTables, Table, serving

LARGE_ROWS = 100_000


@pytest.fixture
def served():
    return train(trainer(), range(3)).for_inference(MIXED)


@pytest.fixture
def path(served, tmp_path):
    served.save(tmp_path / "tables")
    return tmp_path / "tables"


def flip(path, position, bit=0):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), position)


def test_a_loaded_copy_is_the_same(served, path):
    loaded = serving.load(path)
    assert_same(loaded, served)
    assert (loaded.version, loaded.nbytes) == (served.version, path.stat().st_size)


def test_writing_straight_to_a_file_gives_the_same_bytes(tmp_path):
    tables = train(trainer(), range(3))
    tables.for_inference(MIXED).save(tmp_path / "a")
    tables.for_inference(MIXED, path=tmp_path / "new folder" / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "new folder" / "b").read_bytes()


def test_safetensors_reads_the_file(served, path):
    with safetensors.safe_open(path, "pt") as file:
        tables = json.loads(file.metadata()["torch_tbe"])["tables"]
        assert [(t["name"], t["dtype"]) for t in tables] == list(MIXED.items())
        assert torch.equal(
            file.get_tensor("1.rows")[1:], served.lookup("item", range(1, 200)).half()
        )
        assert torch.equal(file.get_tensor("2.rows"), served.packed_rows()["url"])


def test_names_stay_text(tmp_path):
    names = ['a/"b"\\', "__metadata__", "é\0"]
    tables = EmbeddingTables([Table(name, 5, 3) for name in names])
    served = tables.for_inference(path=tmp_path / os.fsdecode(b"\xff $(x)"))
    batch = {name: [1, 4] for name in names}
    torch.testing.assert_close(served(batch), tables(batch))


def test_a_file_that_is_replaced_or_deleted_goes_on_serving(served, path):
    loaded = serving.load(path)
    loaded.save(path)
    trainer().for_inference("int2").save(path)
    path.unlink()
    assert_same(loaded, served)


def memory_of(path):
    """The kilobytes of its mapping, by the names of /proc."""
    lines = Path("/proc/self/smaps").read_text().partition(f"{path}\n")[2].partition("VmFlags")[0]
    return {name: int(size) for name, size, *_ in map(str.split, lines.splitlines())}


@pytest.fixture
def large(tmp_path):
    """More blocks than a load checks. Returns the path, and where each tensor lies."""
    tables = EmbeddingTables([Table("a", LARGE_ROWS, 64), Table("b", None, 1)])
    tables.load_pretrained("b", torch.ones(4 * LARGE_ROWS, 1), torch.arange(4 * LARGE_ROWS))
    tables.for_inference(path=tmp_path / "large")
    data = (tmp_path / "large").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = json.loads(data[8:start])
    del tensors["__metadata__"]
    return tmp_path / "large", {n: start + t["data_offsets"][0] for n, t in tensors.items()}


def test_lookups_read_the_mapping_and_copy_none_of_it(large):
    loaded = serving.load(large[0])
    loaded({"a": torch.arange(LARGE_ROWS)})
    memory = memory_of(large[0])
    assert memory["Rss:"] * 1024 >= LARGE_ROWS * 64 * 4
    assert memory["Anonymous:"] == 0


FORKING_SERVER = """
import os, signal, sys, torch
from torch_tbe import serving
torch.set_num_threads(2)
served = serving.load(sys.argv[1])
served.verify()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(len(served({"a": torch.arange(5000)})["a"]) != 5000)
sys.exit(os.wait()[1] != 0)
"""


def test_a_server_may_fork_after_it_has_verified(large):
    result = run_python("-c", FORKING_SERVER, large[0])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("tensor", ["0.rows", "1.rows", "1.ids", "1.index"])
def test_no_lookup_reads_a_damaged_block(large, tensor):
    path, places = large
    for block in 3, 4:  # A load checks only one of two neighbours.
        flip(path, position := places[tensor] + block * 2**16)
        try:
            loaded = serving.load(path)
            break
        except ValueError:
            flip(path, position)
    batch = {"a": torch.arange(LARGE_ROWS), "b": torch.arange(4 * LARGE_ROWS)}
    loaded({"a": [LARGE_ROWS - 1]})
    for use in [
        lambda: loaded(batch),
        lambda: loaded(batch),
        loaded.verify,
        loaded.packed_rows,
        lambda: loaded.topk("a", torch.ones(64), 1),
        lambda: loaded.save(path),
        lambda: torch.export.export(loaded, ({"a": torch.tensor([1])},)),
    ]:
        with pytest.raises(ValueError, match=f"{path}: the file is damaged: the block from byte"):
            use()


def test_any_flipped_bit_of_a_small_file_is_refused_at_once(path):
    size, chance = path.stat().st_size, random.Random(0)
    directory = 8 + int.from_bytes(path.read_bytes()[:8], "little")
    for position in [
        *range(9),
        *range(directory, directory + 64),
        *chance.sample(range(size), 300),
        size - 1,
    ]:
        flip(path, position, bit := chance.randrange(8))
        with pytest.raises(ValueError, match=f"{path}: .*damaged"):
            serving.load(path)
        flip(path, position, bit)
    serving.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "holds no served tables"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "damaged: it has"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "holds no served tables"),
        (lambda data: data.replace(b"TBESERVE\1", b"TBESERVE\2"), "format version 2"),
    ],
)
def test_the_cause_is_named(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path}: .*{message}"):
        serving.load(path)


def test_other_things_than_files_are_refused(served, tmp_path):
    with pytest.raises(FileNotFoundError):
        serving.load(tmp_path / "missing")
    for call in serving.load, served.save, served.apply_changes:
        with pytest.raises(ValueError, match="not a file"):
            call(tmp_path)
        with pytest.raises(ValueError, match="must be the path of a file"):
            call(None)


def test_a_full_disk_leaves_the_old_file(path):
    other, before = trainer().for_inference("fp32"), path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            other.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (os.listdir(path.parent), path.read_bytes()) == (["tables"], before)


def test_ctrl_c_leaves_the_old_file_or_the_new_one(path):
    other, old = trainer().for_inference("int2"), path.read_bytes()
    with CtrlC() as dry_run:
        other.save(path)
    new = path.read_bytes()
    for point in dry_run.points(sample=40):
        path.write_bytes(old)
        with CtrlC(point) as ctrl_c:
            other.save(path)
        assert ctrl_c.was_raised == ctrl_c.was_sent
        assert os.listdir(path.parent) == ["tables"]
        assert path.read_bytes() in (old, new)
