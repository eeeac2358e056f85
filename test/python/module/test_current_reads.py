"""Whatever shows rows shows them as they are now, and saving it saves nothing else."""

import copy
import gc
import io

import pytest
import torch
from torch.testing import assert_close

from support.kinds import make_kind
from support.lockstep import GLOBAL_DECAY
from support.ranks import on_ranks
from support.recipes import (
    DIM,
    ROWS,
    Model,
    batch,
    for_every_kind,
    make,
    make_unfused,
    rows_of,
    torch_adagrad,
    torch_twin,
    train,
)
from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import ColumnWise, RowWise, load_unsharded, save_checkpoint
from torch_tbe.optim import SparseOptimizer


def decayed_rows(steps):
    """Once a row has been read, it decays at every step."""
    twin, seen = torch_twin(), torch.zeros(ROWS, dtype=torch.bool)
    optimizer = torch_adagrad(twin)
    for step in range(steps):
        seen[batch(step)[0]] = True
        twin.weight.data[seen] *= 1 - 0.1 * GLOBAL_DECAY["weight_decay"]
        train(twin, [step], optimizer)
    return twin.weight


@for_every_kind
def test_eval_mode_sees_global_decay(kind, tmp_path):
    bags = train(make(kind, tmp_path, **GLOBAL_DECAY), range(5))
    assert_close(rows_of(bags.eval()), decayed_rows(5))


def test_an_exported_program_and_aot_inductor_see_global_decay(tmp_path):
    bags = train(make("in memory", **GLOBAL_DECAY), range(5)).eval()
    program = torch.export.export(bags, pack_bags([torch.zeros(ROWS, dtype=torch.int64)]))
    assert_close(rows_of(program.module()), decayed_rows(5))
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/model.pt2")
    assert_close(rows_of(torch._inductor.aoti_load_package(path)), decayed_rows(5))


def save_decaying(world, plan, folder):
    bags = make("sharded", plan=plan, group=world.group, **GLOBAL_DECAY)
    save_checkpoint({"bags": train(bags, range(5))}, folder, process_group=world.group)


@pytest.mark.parametrize("plan", [RowWise(), ColumnWise()], ids=str)
def test_tables_that_are_loaded_for_serving_have_their_global_decay(plan, tmp_path):
    on_ranks(2, save_decaying, plan, tmp_path)
    serving = make("in memory")
    load_unsharded(serving, tmp_path)
    assert_close(rows_of(serving), decayed_rows(5))


KEPT = {
    "view": lambda bags: bags.split_embedding_weights()[0],
    "view of a view": lambda bags: bags.split_embedding_weights()[0].detach().t().flatten(0, 0).T,
    "buffer": lambda bags: dict(Model(bags.float()).named_buffers())["bags.weights_uvm"],
    "state dict": lambda bags: bags.state_dict()["weights_uvm"],
    "optimizer": lambda bags: bags.fused_optimizer.params["item.weight"],
}


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("what", KEPT)
@pytest.mark.parametrize("read", [torch.clone, copy.deepcopy, reloaded, lambda t: torch.cat([t])])
def test_a_tensor_that_is_kept_of_a_cached_table_is_never_stale(what, read):
    bags, twin = make("cached"), torch_twin()
    kept, optimizer = KEPT[what](bags), torch_adagrad(twin)
    for step in range(2):
        train(bags, [step])
        result = read(kept)
        assert type(result) is torch.Tensor
        assert_close(result.view(ROWS, DIM), train(twin, [step], optimizer).weight)
    train(bags, [2])
    kept.fill_(7)
    assert rows_of(bags).unique().tolist() == [7]


def test_a_view_that_outlives_its_cached_module_has_all_updates():
    bags, twin = make("cached"), torch_twin()
    view = bags.split_embedding_weights()[0]
    train(bags, range(3))
    del bags
    gc.collect()
    assert_close(view, train(twin, range(3), torch_adagrad(twin)).weight)


def test_functional_call_sees_what_another_modules_cache_holds():
    bags, other, twin = make("cached"), make("cached"), torch_twin()
    buffers, optimizer = dict(other.named_buffers()), torch_adagrad(twin)
    for step in range(2):
        train(other, [step])
        rows = rows_of(lambda *inputs: torch.func.functional_call(bags, buffers, inputs))
        assert_close(rows, train(twin, [step], optimizer).weight)


def test_a_view_that_is_kept_but_not_read_leaves_the_cache_at_work():
    bags = make("cached")
    view = bags.split_embedding_weights()[0]
    for _ in range(4):
        assert train(bags, [1]).max_D == view.shape[1]
    assert bags.cache_stats().hit_rate == 0.75


@pytest.mark.parametrize("kind", ["in memory", "cached"])
def test_a_kept_view_serves_a_compiled_layer(kind):
    bags, twin = make(kind), torch_twin()
    view, optimizer = bags.split_embedding_weights()[0], torch_adagrad(twin)
    torch.compiler.reset()
    scores = torch.compile(lambda query: view @ query)
    for step in range(3):
        train(bags, [step])
        assert_close(scores(torch.ones(DIM)), train(twin, [step], optimizer).weight.sum(1))


def read_stored_shard(world, folder):
    bags = make("sharded on SSD", folder, plan=RowWise(), group=world.group)
    trained = rows_of(train(bags, range(3)))
    weights = bags.local_shard("item").weights
    with pytest.raises(IndexError, match="belongs to another rank"):
        weights[:]
    ((ids, rows),) = weights.items()
    assert torch.equal(rows, trained[ids])
    bags.close()
    return ids.tolist()


def test_a_stored_shard_shows_only_its_ranks_rows(tmp_path):
    first, second = on_ranks(2, read_stored_shard, tmp_path)
    assert sorted(first + second) == list(range(ROWS))


@pytest.mark.parametrize(
    "part",
    [
        lambda bags: bags.split_embedding_weights()[1],
        lambda bags: bags.split_embedding_weights()[1].detach().cpu()[:3],
        lambda bags: bags.split_embedding_weights()[1][:, 0],
        lambda bags: bags.split_optimizer_states()[1][0],
        lambda bags: bags.fused_optimizer.params["table_1.weight"],
    ],
)
@pytest.mark.parametrize("copy_of", [reloaded, copy.deepcopy])
@pytest.mark.parametrize("kind", ["in memory", "cached"])
def test_saving_part_of_one_table_saves_no_other(part, copy_of, kind):
    bags = make_kind(kind, [(ROWS, DIM)] * 3, optimizer=OptimType.ADAM)
    bags.init_embedding_weights_uniform(-1, 1)
    saved = copy_of(part(bags))
    assert torch.equal(saved, part(bags))
    assert saved.untyped_storage().nbytes() == ROWS * DIM * 4


@pytest.mark.parametrize("optimizer", [OptimType.EXACT_SGD, OptimType.NONE])
def test_a_view_keeps_its_memory_when_the_buffer_moves_to_shared_memory(optimizer):
    """The table is so large that freeing it would unmap it."""
    bags = TableBatchedEmbeddingBags([(100_000, 128)], optimizer=optimizer)
    view = bags.split_embedding_weights()[0].fill_(7)
    bags.weights_dev.share_memory_()
    assert view.min() == 7
    bags.split_embedding_weights()[0][0] = 1
    assert bags.weights_dev.min() == 1


def test_a_view_of_shared_tables_is_shared_and_saves_no_other_table():
    view = TableBatchedEmbeddingBags([(ROWS, DIM)] * 3).share_memory().split_embedding_weights()[1]
    assert view.is_shared()
    assert reloaded(view).untyped_storage().nbytes() == view.nbytes


def test_saving_one_state_of_a_sparse_optimizer_saves_no_other():
    bags = TableBatchedEmbeddingBags([(ROWS, DIM)] * 3, optimizer=OptimType.NONE)
    saved = reloaded(SparseOptimizer(bags, OptimType.ADAM).split_optimizer_states()[1][0])
    assert saved.untyped_storage().nbytes() == ROWS * DIM * 4


def test_a_sparse_gradient_is_saved_as_a_plain_tensor():
    gradient = train(make_unfused("in memory"), [1]).weights_dev.grad
    assert torch.equal(reloaded(gradient).to_dense(), gradient.to_dense())
