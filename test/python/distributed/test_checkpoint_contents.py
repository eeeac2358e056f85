"""What comes back from a checkpoint beside the rows, and which checkpoints are refused."""

import pickle
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from support.lockstep import run_python
from support.paths import DATA
from support.ranks import on_ranks
from support.recipes import Model, first_weights, make, rows_of, train
from torch_tbe import OptimType, TableBatchedEmbeddingBags, WeightDecayMode, pack_bags
from torch_tbe.distributed import (
    RowWise,
    ShardedEmbeddingBags,
    Table,
    load_checkpoint,
    load_unsharded,
    save_checkpoint,
)
from torch_tbe.optim import CombinedOptimizer
from torch_tbe.ssd import BackendType

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Reader:
    def __init__(self, position=None):
        self.position = position or {}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


class Vocabulary(nn.Module):
    def __init__(self, **words):
        super().__init__()
        self.words = words

    def get_extra_state(self):
        return self.words

    def set_extra_state(self, state):
        self.words = state


def test_state_that_a_fresh_object_lacks_comes_back(tmp_path):
    position = {"day_0.csv": 4096, 7: {}, "order": torch.arange(3)}
    best = {"loss": torch.ones(1), "at": {"step": 5}}
    save_checkpoint({"reader": Reader(position), "words": Vocabulary(a=1), "best": best}, tmp_path)
    state = {
        "reader": Reader({"stale": 1}),
        "words": Vocabulary(),
        "best": {"loss": torch.zeros(1), "at": {}},
    }
    load_checkpoint(state, tmp_path)
    assert_close(
        [state["reader"].position, state["words"].words, state["best"]], [position, {"a": 1}, best]
    )


def resume_fsdp(world, folder, combines):
    def start():
        model = Model(make("sharded", group=world.group))
        fully_shard(model.top, mesh=DeviceMesh.from_group(world.group, "cpu"))
        dense = torch.optim.Adam(model.top.parameters(), 0.1)
        return {"model": model, "optimizer": CombinedOptimizer([dense]) if combines else dense}

    old, new = start(), start()
    train(old["model"], range(3), old["optimizer"])
    save_checkpoint(old, folder, process_group=world.group)
    load_checkpoint(new, folder, process_group=world.group)
    rows = [
        rows_of(train(each["model"], range(3, 6), each["optimizer"]).bags) for each in (old, new)
    ]
    assert torch.equal(*rows)


@pytest.mark.parametrize("combines", [False, True])
def test_adam_resumes_under_fsdp(combines, tmp_path):
    on_ranks(2, resume_fsdp, tmp_path, combines)


def per_rank_state(rank):
    norm = nn.BatchNorm1d(1)
    norm.running_mean.fill_(rank)
    return {
        "norm": norm,
        "reader": Reader({f"part_{rank}": 9}),
        "noise": torch.tensor([rank]) if rank else None,
        "epoch": 3,
    }


def resume_per_rank(world, folder):
    save_checkpoint(per_rank_state(world.rank + 1), folder, process_group=world.group)
    state = per_rank_state(0)
    load_checkpoint(state, folder, process_group=world.group)
    return state["norm"].running_mean.item(), state["reader"].position, state["noise"].item()


def test_values_that_differ_by_rank_come_back_on_as_many_ranks(tmp_path):
    assert on_ranks(2, resume_per_rank, tmp_path) == [(1, {"part_1": 9}, 1), (2, {"part_2": 9}, 2)]
    with pytest.raises(ValueError, match="reader differed by rank when 2 ranks saved it"):
        load_checkpoint(per_rank_state(0), tmp_path)
    state = {"norm": nn.BatchNorm1d(1), "epoch": 0}
    load_checkpoint(state, tmp_path)
    assert (state["norm"].running_mean.item(), state["epoch"]) == (1, 3)


def save_on_one_rank(world, folder):
    state = {"bags": train(make("sharded", plan=RowWise(), group=world.group), [1]).state_dict()}
    if world.rank == 0:
        dcp.save(state, checkpoint_id=folder, no_dist=True)


def test_a_checkpoint_that_lacks_a_ranks_rows_does_not_load(tmp_path):
    on_ranks(2, save_on_one_rank, tmp_path)
    sharded, plain = make("sharded"), make("in memory")
    with pytest.raises(ValueError, match=r"only 40 of the 80 values of .*item"):
        load_checkpoint({"bags": sharded}, tmp_path)
    with pytest.raises(ValueError, match=r"only 40 of the 80 values of .*item"):
        load_unsharded(plain, tmp_path)
    assert_close([rows_of(sharded), rows_of(plain)], [first_weights()] * 2)


def compiled_inside(model):
    model.bags, model.top = (torch.compile(each, backend="eager") for each in model.children())
    return model


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, backend="eager"), compiled_inside]
)
@pytest.mark.parametrize("saves_compiled", [False, True])
def test_compiled_and_eager_models_share_checkpoints(wrap, saves_compiled, tmp_path):
    old, new = train(Model(make("sharded")), range(3)), Model(make("sharded"))
    bags, expected = new.bags, rows_of(old.bags)
    save_checkpoint({"model": wrap(old) if saves_compiled else old}, tmp_path)
    load_checkpoint({"model": new if saves_compiled else wrap(new)}, tmp_path)
    assert torch.equal(rows_of(bags), expected)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(tmp_path):
    marker, folder = tmp_path / "marker", tmp_path / "checkpoint"
    save_checkpoint({"epoch": CreatesFile(marker)}, folder)
    with pytest.raises(RuntimeError, match=r"epoch holds objects .*safe_globals"):
        load_checkpoint({"epoch": 0}, folder)
    (folder / ".metadata").write_bytes(pickle.dumps(CreatesFile(marker)))
    with pytest.raises(ValueError, match="is no checkpoint's index"):
        load_checkpoint({"epoch": 0}, folder)
    assert not marker.exists()


def test_loading_needs_neither_the_gpu_that_saved_nor_numpy(tmp_path, monkeypatch):
    model = Model(make("sharded"))
    dense = torch.optim.Adam(model.parameters())
    train(model, [1], dense)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    save_checkpoint({"model": model, "dense": dense}, tmp_path)
    program = """
import sys
sys.modules["numpy"] = None
import torch
from support.recipes import Model, make
from torch_tbe.distributed import load_checkpoint
model = Model(make("sharded"))
dense = torch.optim.Adam(model.parameters())
load_checkpoint({"model": model, "dense": dense}, sys.argv[1])
print(int(dense.state[model.top.bias]["step"]))
"""
    result = run_python("-c", program, tmp_path)
    assert result.stdout == "1\n", result.stderr


@pytest.mark.parametrize("function", [save_checkpoint, load_checkpoint])
def test_a_url_is_refused(function, tmp_path):
    with pytest.raises(ValueError, match="URL is not supported"):
        function({"epoch": 0}, tmp_path.as_uri())
    assert not any(tmp_path.iterdir())


def named(*names):
    shapes = {"user": (3, 2), "item": (5, 4), "genre": (3, 2), "other": (3, 2)}
    bags = TableBatchedEmbeddingBags(
        [shapes[n] for n in names], table_names=names, optimizer=OptimType.ADAM
    )
    bags.init_embedding_weights_uniform(-1, 1)
    bags(*pack_bags([[1]] * len(names))).square().sum().backward()
    return bags


@pytest.mark.parametrize("in_place", [False, True])
def test_named_tables_load_by_name(in_place, tmp_path):
    old, new = named("user", "item", "genre"), named("item", "genre", "user")
    saved = old.state_dict()
    if in_place:
        dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
        dcp.load(saved := new.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    new.load_state_dict(saved)
    for part in "params", "state":
        assert_close(*(getattr(each.fused_optimizer, part) for each in (new, old)), rtol=0, atol=0)


def test_a_table_that_the_dict_does_not_name_is_refused():
    with pytest.raises(RuntimeError, match=r"no table with the name of table 1 \('other'\)"):
        named("user", "other").load_state_dict(named("user", "genre").state_dict())


@pytest.mark.parametrize("kind", ["in memory", "cached", "sharded"])
def test_torchs_get_state_dict_recipe_resumes(kind, tmp_path):
    old, new = Model(make(kind)), Model(make(kind))
    before, after = (torch.optim.Adam(model.parameters(), 0.1) for model in (old, new))
    train(old, range(3), before)
    dcp.save(dict(enumerate(get_state_dict(old, before))), checkpoint_id=tmp_path, no_dist=True)
    saved = dict(enumerate(get_state_dict(new, after)))
    dcp.load(saved, checkpoint_id=tmp_path, no_dist=True)
    set_state_dict(new, after, model_state_dict=saved[0], optim_state_dict=saved[1])
    rows = [rows_of(train(m, range(3, 6), o).bags) for m, o in [(old, before), (new, after)]]
    assert torch.equal(*rows)


@pytest.mark.parametrize("kind", ["in memory", "cached"])
def test_accelerate_resumes(kind, tmp_path):
    from accelerate import Accelerator

    saver, loader = Accelerator(cpu=True), Accelerator(cpu=True)
    old, new = saver.prepare(Model(make(kind))), loader.prepare(Model(make(kind)))
    train(old, range(3))
    saver.save_state(tmp_path)
    loader.load_state(tmp_path)
    assert torch.equal(*(rows_of(train(each, range(3, 6)).bags) for each in (old, new)))


DECAY = {"weight_decay": 1.0, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}


@pytest.fixture(params=[1, 2])
def stored(request, tmp_path):
    """Rows of 8, and two steps of SGD at a rate of 0.5 with a gradient of 1. The rate is then 0.25.

    The first step read row 0 of "item", the second row 1, and both row 2^39 of "url".
    """
    with tarfile.open(DATA / f"checkpoint_v{request.param}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return request.param, tmp_path / "checkpoint"


def test_every_version_opens(stored):
    store = {"backend_type": BackendType.DRAM, "cache_sets": 1}
    tables = [Table("item", 3, 2, fused_params=DECAY), Table("url", 2**40, 2, fused_params=store)]
    model = nn.ModuleDict(
        {"bags": ShardedEmbeddingBags(tables, {"learning_rate": 0.5}), "top": nn.Linear(4, 1)}
    )
    dense = torch.optim.Adam(model.parameters())
    state = {
        "model": model,
        "fused": model.bags.fused_optimizer,
        "dense": dense,
        "reader": Reader(),
        "epoch": 0,
    }
    load_checkpoint(state, stored[1])
    output = model.bags(*pack_bags([[0, 1, 2], [2**39] * 3]))
    assert_close(output[:, ::2], torch.tensor([[3.5 * 0.75, 7], [3.5, 7], [8, 7]]))
    assert (state["epoch"], state["reader"].position) == (3, {"day_0.csv": 4096})
    assert dense.state[model.top.bias]["step"] == 1


def test_every_version_is_served_with_its_decay(stored):
    version, folder = stored
    serving = TableBatchedEmbeddingBags([(3, 2)], table_names=["item"])
    if version == 1:
        with pytest.raises(ValueError, match="give the module the weight_decay"):
            load_unsharded(serving, folder)
        serving = TableBatchedEmbeddingBags([(3, 2)], table_names=["item"], **DECAY)
    load_unsharded(serving, folder)
    assert serving.split_embedding_weights()[0][:, 0].tolist() == [3.5 * 0.75, 3.5, 8]
