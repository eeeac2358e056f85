"""EmbeddingTables and sharded tables load each other's state, and evaluation loads any rows."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import torch_tbe
from support.ranks import on_ranks
from support.twins import ADAGRAD, STORAGES, rows_of, shop_batch, shop_loss, shop_tables
from torch_tbe import EmbeddingTables, OptimType, Table, WeightDecayMode
from torch_tbe.distributed import (
    ColumnWise,
    RowWise,
    ShardedEmbeddingBags,
    gather_state_dict,
    load_checkpoint,
    save_checkpoint,
)

DECAY = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
ROWWISE = ADAGRAD | {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD}


def train(tables, seeds):
    for seed in seeds:
        shop_loss(tables(shop_batch(seed, 2))).backward()
        tables.fused_optimizer.step()
    return tables


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def job(tables):
    return {"model": nn.ModuleDict({"tables": tables}), "optimizer": tables.fused_optimizer}


@pytest.mark.parametrize("loader", [EmbeddingTables, ShardedEmbeddingBags])
@pytest.mark.parametrize("saver", [EmbeddingTables, ShardedEmbeddingBags])
def test_each_goes_on_from_the_others_state_dict(saver, loader):
    first = train(saver(shop_tables(), **ADAGRAD), range(2))
    second = loader(shop_tables(), **ADAGRAD)
    assert first.state_dict().keys() == second.state_dict().keys()
    second.load_state_dict(through_a_file(first.state_dict()))
    second.fused_optimizer.load_state_dict(through_a_file(first.fused_optimizer.state_dict()))
    assert_close(rows_of(train(second, [2])), rows_of(train(first, [2])))


def _there_and_back(world, storage, folder):
    """Every rank trains on the same batches, whose mean gradient is that of one."""
    tables, group = shop_tables(**STORAGES[storage]), {"process_group": world.group}
    sharded = ShardedEmbeddingBags(tables, ROWWISE, {"item": RowWise()}, **group)
    load_checkpoint(job(sharded), folder / "local", **group)
    save_checkpoint(job(train(sharded, [2])), folder / "sharded", **group)


@pytest.mark.parametrize("storage", ["in memory", "stored"])
def test_a_checkpoint_goes_to_two_ranks_and_back(storage, tmp_path):
    first, last = (EmbeddingTables(shop_tables(**STORAGES[storage]), **ROWWISE) for _ in range(2))
    save_checkpoint(job(train(first, range(2))), tmp_path / "local")
    on_ranks(2, _there_and_back, storage, tmp_path)
    load_checkpoint(job(last), tmp_path / "sharded")
    assert_close(rows_of(train(last, [3])), rows_of(train(first, [2, 3])))


def _gather(world, folder):
    plan, options = {"item": RowWise(), "user": ColumnWise()}, ROWWISE | DECAY
    sharded = ShardedEmbeddingBags(shop_tables(), options, plan, process_group=world.group)
    saved = train(sharded, range(4)).state_dict()
    with pytest.raises(RuntimeError, match="gather_state_dict"):
        EmbeddingTables(shop_tables()).load_state_dict(saved)
    whole, rows = gather_state_dict(saved), rows_of(sharded)
    save_checkpoint({"tables": sharded}, folder, process_group=world.group)
    evaluating = ShardedEmbeddingBags(shop_tables(), process_group=world.group)
    load_checkpoint({"tables": evaluating}, folder, process_group=world.group)
    assert_close(rows_of(evaluating), rows)
    if world.rank == 0:
        (local := EmbeddingTables(shop_tables())).load_state_dict(through_a_file(whole))
        assert_close(rows_of(local), rows)
        (resumed := EmbeddingTables(shop_tables(), **options)).load_state_dict(whole)
        squares = whole["embedding_bags.user.momentum1"]
        assert_close(resumed.state_dict()["embedding_bags.user.momentum1"], squares.mean(1))


def test_gathered_shards_of_any_placement_load_whole(tmp_path):
    on_ranks(2, _gather, tmp_path)


@pytest.mark.parametrize("options", [ROWWISE | DECAY, {"optimizer": OptimType.ADAM}], ids=str)
@pytest.mark.parametrize("storage", STORAGES)
def test_a_job_that_names_no_optimizer_loads_the_rows(storage, options, tmp_path):
    tables = shop_tables(**STORAGES[storage])
    trained = train(EmbeddingTables(tables, **options), range(5))
    save_checkpoint(job(trained), tmp_path)
    loaded = [EmbeddingTables(tables) for _ in range(1 if storage == "stored" else 2)]
    load_checkpoint({"model": nn.ModuleDict({"tables": loaded[0]})}, tmp_path)
    for each in loaded[1:]:
        each.load_state_dict(through_a_file(trained.state_dict()))
    for each in loaded:
        assert_close(rows_of(each), rows_of(trained))
        with pytest.raises(RuntimeError, match="name no optimizer"):
            train(each, [0])


def test_it_also_loads_tables_that_had_rates_of_their_own():
    own = [Table("a", 5, 2, learning_rate=0.1), Table("b", 5, 2, learning_rate=0.2)]
    trained, loaded = EmbeddingTables(own), EmbeddingTables([Table("a", 5, 2), Table("b", 5, 2)])
    loaded.load_state_dict(trained.state_dict())
    assert torch.equal(loaded.weight("b"), trained.weight("b"))


def test_a_job_that_names_another_optimizer_is_refused_and_stays():
    other = EmbeddingTables(shop_tables(), OptimType.EXACT_SGD)
    before = rows_of(other)
    with pytest.raises(RuntimeError, match="was saved with 'exact_adagrad"):
        other.load_state_dict(EmbeddingTables(shop_tables(), **ADAGRAD).state_dict())
    assert_close(rows_of(other), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [EmbeddingTables, ShardedEmbeddingBags])
def test_torchrecs_collection_has_the_same_keys(kind):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    config = EmbeddingBagConfig(7, 4, "item", feature_names=["item"])
    theirs, ours = EmbeddingBagCollection([config]), kind([Table("item", 7, 4)], **ADAGRAD)
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(ours.lookup("item", range(7)), theirs.embedding_bags["item"].weight)
    ours.lookup("item", [1]).sum().backward()
    ours.fused_optimizer.step()
    assert not theirs.load_state_dict(gather_state_dict(ours.state_dict()), False).missing_keys
    assert torch.equal(ours.lookup("item", range(7)), theirs.embedding_bags["item"].weight)


def test_safetensors_and_copies_keep_the_run():
    first = train(EmbeddingTables(shop_tables(), **ADAGRAD), [0])
    second, third = EmbeddingTables(shop_tables(), **ADAGRAD), copy.deepcopy(first)
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(first.state_dict())))
    for each in first, second, third:
        train(each, [1])
    assert_close([rows_of(second), rows_of(third)], [rows_of(first)] * 2, rtol=0, atol=0)


def test_torchs_state_dict_functions_resume_a_model_and_its_dense_optimizer():
    def make():
        model = nn.ModuleList([EmbeddingTables(shop_tables(), **ADAGRAD), nn.Linear(8, 1)])
        return model, torch.optim.Adam(torch_tbe.optim.dense_parameters(model))

    def step(model, dense):
        model[1](model[0]({"user": [1, 2]})["user"]).square().sum().backward()
        dense.step()
        model[0].fused_optimizer.step()
        dense.zero_grad()

    first, second = make(), make()
    step(*first)
    saved = through_a_file(get_state_dict(*first))
    set_state_dict(*second, model_state_dict=saved[0], optim_state_dict=saved[1])
    step(*first)
    step(*second)
    assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_the_one_optimizer_needs_tables():
    with pytest.raises(ValueError, match="the Linear has no tables"):
        torch_tbe.optimizer(nn.Linear(1, 1))
