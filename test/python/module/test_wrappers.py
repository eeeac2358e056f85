"""Tables inside DistributedDataParallel, FSDP and AveragedModel."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.testing import assert_close

from support.kinds import KINDS
from support.lockstep import GLOBAL_DECAY
from support.ranks import on_ranks
from support.recipes import (
    Model,
    batch,
    first_weights,
    make,
    make_unfused,
    rows_of,
    torch_adagrad,
    torch_twin,
    train,
)
from torch_tbe import OptimType
from torch_tbe.distributed import RowWise, ShardedSparseOptimizer
from torch_tbe.optim import SparseOptimizer, dense_parameters


def fused_replicas(world, kind, folder):
    model = Model(make(kind, folder / str(world.rank)))
    parallel = DistributedDataParallel(model, process_group=world.group)
    with pytest.raises(RuntimeError, match=r"DistributedDataParallel .*ShardedEmbeddingBags"):
        train(parallel, [world.rank])
    assert torch.equal(rows_of(model.bags), first_weights())

    del parallel
    model.bags.freeze()
    model.bags.requires_grad_(False)
    train(DistributedDataParallel(model, process_group=world.group), range(2))


@pytest.mark.parametrize("kind", [*KINDS, "compiled"])
def test_ddp_is_refused_round_fused_tables_that_train(kind, tmp_path):
    on_ranks(2, fused_replicas, kind, tmp_path)


def ignored_by_ddp(world):
    model, twin = Model(make("in memory")), Model(torch_twin())
    names = [name for name, _ in model.named_buffers()]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    train(DistributedDataParallel(model, process_group=world.group), [world.rank])
    train(twin, [world.rank], torch_adagrad(twin.bags))
    assert_close(rows_of(model.bags), twin.bags.weight)


def test_tables_that_ddp_is_told_to_ignore_are_each_ranks_own():
    on_ranks(2, ignored_by_ddp)


def under_fsdp(world):
    model = Model(make("in memory"))
    fully_shard(model, mesh=DeviceMesh.from_group(world.group, "cpu"))
    with pytest.raises(RuntimeError, match=r"FSDP .*ShardedEmbeddingBags"):
        train(model, [world.rank])
    assert torch.equal(model.bags.split_embedding_weights()[0], first_weights())


def test_fsdp_is_refused_round_fused_tables():
    on_ranks(2, under_fsdp)


def unfused_replicas(world, kind, wrap):
    if kind == "sharded":
        bags = make_unfused(kind, group=world.group).requires_grad_(True)
        optimizer = ShardedSparseOptimizer(bags, OptimType.EXACT_ADAGRAD, 0.1, eps=0.1)
    else:
        bags = make_unfused(kind)
        bags.split_embedding_weights()[0].add_(world.rank)  # DDP starts all from rank 0's
        optimizer = SparseOptimizer(bags, OptimType.EXACT_ADAGRAD, 0.1, eps=0.1)
    twin = torch_twin()
    for tables, its in (bags, optimizer), (twin, torch_adagrad(twin)):
        parallel = DistributedDataParallel(wrap(tables), process_group=world.group)
        for step in range(4):
            with parallel.no_sync() if step % 2 == 0 else contextlib.nullcontext():
                train(parallel, [2 * step + world.rank])
            if step % 2:
                its.step()
                parallel.zero_grad()
    assert_close(rows_of(bags), twin.weight)


def copies_of_ddp(world):
    """On the default group, since no other can be copied."""
    with pytest.raises(RuntimeError, match="ShardedEmbeddingBags"):
        train(copy.deepcopy(DistributedDataParallel(Model(make("in memory")))), [1])
    gradients = []
    for bags in make_unfused("in memory"), torch_twin():
        parallel = train(copy.deepcopy(DistributedDataParallel(Model(bags))), [world.rank])
        gradients.append(next(parallel.parameters()).grad.to_dense())
    assert_close(*gradients)


def test_a_copy_of_ddp_behaves_as_the_original():
    on_ranks(4, copies_of_ddp)


def sharded_under_fsdp(world):
    model, twin = (
        Model(make_unfused("sharded", plan=RowWise(), group=world.group)),
        Model(torch_twin()),
    )
    fully_shard(model, mesh=DeviceMesh.from_group(world.group, "cpu"))
    train(model, [5]).zero_grad()
    sparse = ShardedSparseOptimizer(model.bags, OptimType.EXACT_SGD, 0.1)
    train(model, range(2), sparse, torch.optim.SGD(dense_parameters(model), 0.1))
    train(twin, range(2), torch.optim.SGD(twin.parameters(), 0.1))
    assert_close(
        model.bags.local_shard("item").weights,
        twin.bags.weight[list(model.bags.local_shard("item").rows)],
    )


def test_unfused_sharded_tables_train_inside_fsdp():
    on_ranks(2, sharded_under_fsdp)


def freed_after_ddp(world):
    model = Model(make_unfused("in memory"))
    train(DistributedDataParallel(model, process_group=world.group), [1])
    weights = weakref.ref(model.bags.weights_dev)
    del model
    gc.collect()
    assert weights() is None


def test_unfused_tables_are_freed_after_ddp():
    on_ranks(2, freed_after_ddp)


def alone(tables):
    return tables


@pytest.mark.parametrize("wrap", [Model, alone])
@pytest.mark.parametrize("kind", ["in memory", "sharded"])
def test_unfused_tables_train_under_ddp_as_torchs_do(kind, wrap):
    on_ranks(2, unfused_replicas, kind, wrap)


@pytest.mark.parametrize("kind", ["in memory", "cached"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_buffers": True},
        {"avg_fn": get_ema_avg_fn(0.7)},
        {"multi_avg_fn": get_ema_multi_avg_fn(0.7)},
    ],
    ids=lambda options: "".join(options),
)
def test_an_averaged_model_averages_the_tables(kind, options):
    def averaged(model, *optimizers):
        average = copy.deepcopy(AveragedModel(model, **options)).float()
        for step in range(4):
            average.update_parameters(train(model, [step], *optimizers))
        return average.module.bags

    twin, bags = Model(torch_twin()), averaged(Model(make(kind)))
    expected = averaged(twin, torch_adagrad(twin.bags)).weight
    assert_close(rows_of(bags), expected)
    assert_close(rows_of(copy.deepcopy(bags)), expected)
    torch.compiler.reset()
    assert_close(rows_of(torch.compile(bags, backend="aot_eager")), expected)
    bags.load_state_dict(make(kind).state_dict())
    assert torch.equal(rows_of(bags), first_weights())


def test_an_averaged_model_can_be_exported():
    average = AveragedModel(Model(make("in memory"))).eval()
    assert_close(torch.export.export(average, batch(1)).module()(*batch(2)), average(*batch(2)))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("in memory", GLOBAL_DECAY, "AveragedModel .* DECOUPLE_GLOBAL"),
        ("sharded", {}, "AveragedModel .* sharded"),
        ("in a hash store", {}, "cannot be pickled or copied"),
    ],
)
def test_an_average_that_would_be_wrong_is_refused(kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AveragedModel(Model(make(kind, **options)))
