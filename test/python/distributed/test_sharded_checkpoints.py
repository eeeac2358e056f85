"""Checkpoints load under another plan and world size, or into an unsharded module."""

import copy
import io
import itertools
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from support.harness import assert_close, assert_same_bits, with_hyper_parameters
from support.lockstep import ADAM_WITH_DECAY, GLOBAL_DECAY
from support.ranks import on_ranks
from support.sharded_jobs import ALONE, RAMP, Job, resuming, saving
from support.sharded_runs import KINDS, NAMES, TABLES, Twins, local_tensors
from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import (
    ColumnWise,
    RowWise,
    ShardedEmbeddingBags,
    ShardedSparseOptimizer,
    Table,
    TableWise,
    load_checkpoint,
    load_unsharded,
    save_checkpoint,
)
from torch_tbe.optim import CombinedOptimizer, WarmupOptimizer


@pytest.mark.parametrize("plain", [False, True], ids=["ours", "torch's own"])
def test_save_on_four_ranks_load_on_three_and_on_one_and_go_on(plain, tmp_path):
    on_ranks(4, saving, tmp_path, plain, KINDS["mixed"](4))
    for kind in "table-wise", "row-wise", "replicated":
        on_ranks(3, resuming, tmp_path, plain, KINDS[kind](3))
    on_ranks(1, resuming, tmp_path, plain, None)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    on_ranks(4, saving, directory, False, KINDS["row-wise"](4))
    return directory


def test_states_are_saved_once(saved):
    names = dcp.FileSystemReader(saved).read_metadata().state_dict_metadata
    assert [name for name in names if "user" in name and "momentum1" in name] == [
        "model.bags.embedding_bags.user.momentum1"
    ]


def unsharded(names=("item", "user"), **options):
    shapes = {table.name: (table.rows, table.dim) for table in TABLES} | {"other": (1, 1)}
    specs = [shapes[name] for name in names]
    return TableBatchedEmbeddingBags(specs, table_names=names, **with_hyper_parameters(options))


def test_loading_into_an_unsharded_module(saved):
    job = Job(ALONE, None)
    job.replay_singles(range(4), size=4)
    job.set_single_rates(4)  # the rate at which the checkpoint owes its decay
    serving, training = unsharded(), unsharded(**ADAM_WITH_DECAY)
    load_unsharded(serving, saved)
    load_unsharded(training, saved, optimizer_state=True, prefix="model.bags")
    for table, name in enumerate(["item", "user"]):
        single = job.twins.singles[name]
        assert_close(training.split_embedding_weights()[table], single.split_embedding_weights()[0])
        every_row = torch.arange(single.embedding_specs[0].rows)
        read = single(*pack_bags([every_row] * len(single.feature_table_map)))
        assert_close(serving.split_embedding_weights()[table], read[:, : single.max_D])
        pairs = training.split_optimizer_states()[table], single.split_optimizer_states()[0]
        for actual, expected in zip(*pairs, strict=True):
            assert_close(actual.float(), expected)
    assert (training.get_optimizer_step(), serving.get_optimizer_step()) == (4, 0)
    assert training.get_learning_rate() == pytest.approx(0.07)

    for module, arguments, message in [
        (unsharded(["user", "other"]), {}, "0 sharded modules .* have a table 'other'"),
        (unsharded(), {"prefix": "teacher"}, "match prefix='teacher'"),
        (unsharded(), {"optimizer_state": True}, "but here it has 'exact_sgd'"),
        (TableBatchedEmbeddingBags([(9, 8)], table_names=["user"]), {}, r"shape \[23, 8\]"),
        (TableBatchedEmbeddingBags([(23, 8)]), {}, "with table_names"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_unsharded(module, saved, **arguments)
        assert not module.weights_dev.any()


def test_weights_loaded_without_states_owe_no_decay(saved):
    module = unsharded(**GLOBAL_DECAY)
    module.split_optimizer_states()[0][-1].fill_(1)
    module.set_optimizer_step(9)
    load_unsharded(module, saved)
    output = module(torch.tensor([0]), torch.tensor([0, 1, 1]))
    assert torch.equal(output[0, : module.dims[0]], module.split_embedding_weights()[0][0])


def test_a_dense_optimizer_that_does_not_fit_is_refused_before_tables_change(tmp_path):
    def state(parameters):
        dense = torch.optim.SGD([torch.zeros(1) for _ in range(parameters)])
        return {"bags": ShardedEmbeddingBags(TABLES), "dense": dense}

    save_checkpoint(state(2), tmp_path)
    other = state(1)
    before = local_tensors(other["bags"])
    with pytest.raises(ValueError, match=r"groups of \[2\] parameters"):
        load_checkpoint(other, tmp_path)
    assert_same_bits(local_tensors(other["bags"]), before)


def refusing(world, directory):
    def attempt(twins, message, error=ValueError, source=directory, **more):
        before = local_tensors(twins.bags)
        state = {"model": torch.nn.ModuleDict({"bags": twins.bags})} | more
        with pytest.raises(error, match=message):
            load_checkpoint(state, source, process_group=world.group)
        assert_same_bits(local_tensors(twins.bags), before)

    attempt(
        Twins(world, None, optimizer=OptimType.PARTIAL_ROWWISE_ADAM), "saved with .* prev_iter'"
    )
    longer = [*TABLES[:-1], replace(TABLES[-1], rows=3)]
    attempt(Twins(world, None, longer, **ADAM_WITH_DECAY), r"tiny.weight has shape \[2, 3\]")
    twins = Twins(world, None, **ADAM_WITH_DECAY)
    optimizer = WarmupOptimizer(CombinedOptimizer([twins.bags.fused_optimizer]), RAMP)
    attempt(twins, r"optimizer_keys \['k'\]", optim=optimizer)
    attempt(twins, "has no 'extra'", extra=1)
    missing = directory / "missing" if world.rank == 1 else directory
    attempt(twins, "no complete checkpoint", FileNotFoundError, missing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_tbe.distributed._shards.state_dict.FORMAT_VERSION", 1)
        attempt(twins, "format version 2; this release reads up to 1")
    with pytest.raises(FileExistsError):
        save_checkpoint({"bags": twins.bags}, directory, process_group=world.group)


def test_a_checkpoint_that_does_not_fit_changes_nothing(saved):
    on_ranks(2, refusing, saved)


def column_shards(world, directory):
    def make(plan):
        return Twins(world, plan, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, **GLOBAL_DECAY)

    twins = make(KINDS["column-wise"](world.size)).fill()
    twins.bags(**twins.arguments(twins.draw(1))).pooled.square().sum().backward()
    save_checkpoint({"bags": twins.bags}, directory, process_group=world.group)
    for placement in ColumnWise(), ColumnWise([2, 0]), RowWise(), TableWise(1):
        loaded, moved = (
            make(plan := dict.fromkeys(NAMES, placement)).bags,
            make(twins.bags.plan).bags,
        )
        load_checkpoint({"bags": loaded}, directory, process_group=world.group)
        moved.load_state_dict(twins.bags.state_dict())
        moved.reshard(plan)
        assert_same_bits(local_tensors(loaded), local_tensors(moved))


def test_loading_treats_a_column_shards_rowwise_state_as_resharding_does(tmp_path):
    on_ranks(3, column_shards, tmp_path)


def unfused_and_dense(world, directory):
    def make(kind):
        twins = Twins(world, KINDS[kind](world.size), optimizer=OptimType.NONE).fill()
        weight = torch.nn.Parameter(torch.ones(2))
        sparse = ShardedSparseOptimizer(twins.bags, OptimType.ADAM)
        return (
            twins,
            weight,
            {"bags": twins.bags, "sparse": sparse, "dense": torch.optim.Adam([weight])},
        )

    twins, weight, state = make("mixed")
    twins.step(1)
    weight.grad = torch.full([2], 3.0)
    CombinedOptimizer([state["sparse"], state["dense"]]).step()
    save_checkpoint(state, directory, process_group=world.group)
    other, other_weight, other_state = make("table-wise")
    load_checkpoint(other_state, directory, process_group=world.group)
    other.bags.reshard(twins.bags.plan)
    assert_same_bits(local_tensors(other.bags), local_tensors(twins.bags))
    assert_close(other_state["dense"].state[other_weight]["exp_avg"], torch.full([2], 0.3))


def test_unfused_and_dense_optimizers_are_saved_too(tmp_path):
    on_ranks(2, unfused_and_dense, tmp_path)


def own_files(world):
    first, second = (Twins(world, KINDS["mixed"](world.size), **ADAM_WITH_DECAY) for _ in range(2))
    first.fill().train(range(2))
    assert list(get_model_state_dict(first.bags)) == list(first.bags.state_dict())
    torch.save(first.bags.state_dict(), file := io.BytesIO())
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    second.bags.load_state_dict(saved)
    assert_same_bits(local_tensors(second.bags), local_tensors(first.bags))
    second.bags.reshard({"word": RowWise()})
    saved["embedding_bags.word.weight"].local.resize_(0, 5)  # as if rank 0 had the file of rank 1
    before = local_tensors(second.fill().bags)
    with pytest.raises(RuntimeError, match=r"word.weight is of another rank or plan"):
        second.bags.load_state_dict(saved)
    assert_same_bits(local_tensors(second.bags), before)
    with pytest.raises(TypeError, match="local_shard"):
        saved["embedding_bags.user.weight"].sum()


def test_a_ranks_own_state_dict_loads_under_the_same_plan():
    on_ranks(2, own_files)


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def files_that_do_not_belong_together(world):
    twins = Twins(world, KINDS["row-wise"](world.size), **ADAM_WITH_DECAY).fill()
    objects, files = (twins.bags, twins.bags.fused_optimizer), []
    for seed in range(2):
        twins.step(seed)
        files.append([through_a_file(each.state_dict()) for each in objects])
    for each, saved in zip(objects, files[world.rank], strict=True):
        with pytest.raises((RuntimeError, ValueError), match="the ranks differ in their"):
            each.load_state_dict(saved)
    with pytest.raises(ValueError, match="format_version"):
        objects[1].load_state_dict(
            files[0][1] | {"format_version": 99} if world.rank else files[0][1]
        )
    twins.check()


def test_files_of_different_steps_and_one_ranks_bad_file_are_refused_on_all():
    on_ranks(2, files_that_do_not_belong_together)


def own_files_of_another_plan(world, saved_as, loaded_as):
    first = Twins(world, KINDS[saved_as](world.size), **ADAM_WITH_DECAY).fill().train(range(2))
    second = Twins(world, KINDS[loaded_as](world.size), **ADAM_WITH_DECAY)
    second.bags.load_state_dict(through_a_file(first.bags.state_dict()))
    second.singles = first.singles
    second.check()
    for shard in filter(None, (second.bags.local_shard(table.name) for table in TABLES)):
        for state in shard.states.values():
            state.zero_()
    optimizer = through_a_file(first.bags.fused_optimizer.state_dict())
    second.bags.fused_optimizer.load_state_dict(optimizer)
    second.check()
    second.train([2])


@pytest.mark.parametrize(
    "kinds", itertools.permutations(["table-wise", "row-wise", "replicated", "mixed"], 2), ids=str
)
def test_the_ranks_own_state_dicts_load_under_another_plan_of_whole_rows(kinds):
    on_ranks(3, own_files_of_another_plan, *kinds)


def test_a_table_may_have_the_name_of_a_key(tmp_path):
    tables = [Table("embedding_bags", 3, 2), Table("weight", 3, 2)]
    first, second = (ShardedEmbeddingBags(tables, {"optimizer": OptimType.ADAM}) for _ in range(2))
    save_checkpoint({"bags": first, "optimizer": first.fused_optimizer}, tmp_path)
    load_checkpoint({"bags": second, "optimizer": second.fused_optimizer}, tmp_path)
    assert_same_bits(local_tensors(second), local_tensors(first))


def test_a_copy_trains_on_by_itself():
    twins = Twins(ALONE, None, **ADAM_WITH_DECAY).fill().train([0])
    original, twins.bags = twins.bags, copy.deepcopy(twins.bags)
    before = local_tensors(original)
    twins.train([1, 2])
    assert_same_bits(local_tensors(original), before)


def test_plain_values_come_back_whole(tmp_path):
    state = {"best": {"auc": 0.9}, "history": [{"loss": 1}, {"loss": 2}], "pair": (1, 2)}
    save_checkpoint(state, tmp_path)
    loaded = {"best": {}, "history": [{"loss": 0}], "pair": None}
    load_checkpoint(loaded, tmp_path)
    assert loaded == state


def test_a_prefix_names_a_whole_module(tmp_path):
    modules = {name: ShardedEmbeddingBags([Table("a", 3, 4)]) for name in ("bags", "bags2")}
    save_checkpoint(modules, tmp_path)
    serving = TableBatchedEmbeddingBags([(3, 4)], table_names=["a"])
    load_unsharded(serving, tmp_path, prefix="bags")
    assert torch.equal(
        serving.split_embedding_weights()[0], modules["bags"].local_shard("a").weights
    )
