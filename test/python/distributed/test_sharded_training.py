"""Sharded training equals the single-process module on the joined batch."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.batches import uniform
from support.harness import FUSED_OPTIMIZERS, assert_close, assert_same_bits, with_hyper_parameters
from support.lockstep import ADAM_WITH_DECAY, GLOBAL_DECAY, run_python
from support.paths import BLOCK, ROOT
from support.ranks import PROCESSES, World, counting_bytes, on_ranks
from support.reference import STATES, Reference
from support.sharded_runs import KINDS, NAMES, TABLES, Twins, local_tensors
from torch_tbe import OptimType, PoolingMode, SparseType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import (
    ColumnWise,
    Replicated,
    RowWise,
    ShardedEmbeddingBags,
    ShardedSparseOptimizer,
    Table,
    TableWise,
)
from torch_tbe.optim import SparseOptimizer

# Those whose update of a column does not depend on the others.
BY_ELEMENT = [
    optimizer
    for optimizer in FUSED_OPTIMIZERS
    if "row" not in STATES[optimizer.name].values() and optimizer.name[:4] not in ("LAMB", "LARS")
]
POOLED = [table for table in TABLES if table.name != "word"]


def every_optimizer(world, kind):
    """The three world sizes share the optimizers out."""
    for optimizer in (BY_ELEMENT if kind == "column-wise" else FUSED_OPTIMIZERS)[
        world.size - 2 :: 3
    ]:
        twins = Twins(world, KINDS[kind](world.size), optimizer=optimizer).fill()
        twins.step(0)
        twins.step(1, weighted=True)
        twins.step(2, variable=True)
        twins.train([3], weighted=True, variable=True)
    return sum(twins.bags.local_shard(name) is not None for name in NAMES)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_training_equals_the_single_module(size, kind):
    """Batches are uneven; in steps 0 and 3, rank 1 has only empty bags."""
    shard_counts = on_ranks(size, every_optimizer, kind)
    assert kind != "table-wise" or shard_counts[-1] == 0


def leaving_a_rank_out(world, kind):
    plan = dict.fromkeys(NAMES, kind(range(world.size - 1)))
    Twins(world, plan, optimizer=OptimType.ADAM).fill().train(range(3), weighted=True)


@pytest.mark.parametrize("kind", [RowWise, ColumnWise])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_so_it_does_with_a_rank_that_holds_no_shard(size, kind):
    on_ranks(size, leaving_a_rank_out, kind)


def bags_of_length(world, length):
    """Checks how many rows of gradient this rank sends for its 2 x 30 bags."""
    tables = [Table("t", 50, 4, ["a", "b"], pooling=PoolingMode.MEAN)]
    options = with_hyper_parameters({"optimizer": OptimType.EXACT_ADAGRAD})
    bags = ShardedEmbeddingBags(tables, options, {"t": RowWise()}, process_group=world.group)
    torch.manual_seed(0)
    bags.load_pretrained("t", first := uniform(50, 4))
    reference = Reference(
        [first], feature_table_map=[0, 0], pooling_mode=PoolingMode.MEAN, **options
    )
    ids, gradients = torch.randint(50, [2, world.size, 30, length]), uniform(world.size, 30, 8)
    expected = reference.forward(*pack_bags(list(ids.flatten(1, 2))))
    reference.backward(expected, gradients.flatten(0, 1) / world.size)

    output = bags(*pack_bags(list(ids[:, world.rank])))
    assert_close(output, expected.output.view_as(gradients)[world.rank])
    with counting_bytes(world) as sent:
        output.backward(gradients[world.rank])
    shard = bags.local_shard("t")
    assert_close(shard.weights, reference.weights[0][shard.rows, :])
    owners = (ids[:, world.rank] // 13).flatten(0, 1).tolist()
    assert sum(sent) // (4 * 4) == sum(len(set(bag) - {world.rank}) for bag in owners)


@pytest.mark.parametrize("length", [1, 9])
def test_row_wise_shards_exchange_a_row_for_each_bag_that_they_have_a_part_of(length):
    on_ranks(4, bags_of_length, length)


def running_the_manual(world, directory):
    page = (ROOT / "docs" / "distributed.md").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        exec("\n".join(BLOCK.findall(page)), namespace := {})
    return namespace["bags"].plan["item"]


def test_the_manual_runs_on_several_ranks(tmp_path):
    assert on_ranks(PROCESSES, running_the_manual, tmp_path) == [RowWise((0, 1, 2, 3))] * 4


def with_options(world, kind, options):
    twins = Twins(world, KINDS[kind](world.size), **options).fill()
    twins.train(range(5), weighted=True)
    for module in twins.bags, *twins.singles.values():
        module.eval()
    with torch.inference_mode():
        twins.step(5)
    for module in twins.bags, *twins.singles.values():
        module.apply_pending_weight_decay()
    twins.check()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": OptimType.ADAM, **GLOBAL_DECAY},
        {"gradient_clipping": True, "max_gradient": 0.1},
        {"optimizer": OptimType.EXACT_ADAGRAD, "initial_accumulator_value": 0.5, "divide": False},
    ],
    ids=["global decay", "clipping", "no division"],
)
def test_options_hold_under_every_plan(kind, options):
    on_ranks(3, with_options, kind, options)


def test_a_process_without_ranks_is_a_world_of_one():
    Twins(World(0, 1, None), None, **ADAM_WITH_DECAY).fill().train(range(3), weighted=True)


def two_tables(world):
    bags = ShardedEmbeddingBags(
        tables=[
            Table(
                "user",
                rows=100_000,
                dim=64,
                features=["user"],
                fused_params={"optimizer_key": "users"},
            ),
            Table("item", rows=20_000, dim=32, features=["item", "history"]),
        ],
        fused_params={"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1},
        plan={"user": RowWise(), "item": TableWise(rank=1)},
        process_group=world.group,
    )
    batch = pack_bags([[7, 99_999], [1, 2], [[3, 4], []]])
    before = bags(*batch)
    assert before.shape == (2, 64 + 32 + 32)
    before.backward(torch.ones(2, 128))
    bags.reshard({"user": TableWise(rank=0), "item": RowWise()})
    # Adagrad's first step is the learning rate.
    assert_close(bags(*batch)[:, :96], before[:, :96] - 0.1)
    return bags.fused_optimizer.optimizer_keys


def test_the_first_example():
    assert on_ranks(2, two_tables) == [["users", None]] * 2


def with_own_parameters(world):
    adam = with_hyper_parameters({"optimizer": OptimType.ADAM, "optimizer_key": "adam"})
    own = [adam, {"learning_rate": 0.1, "max_norm": 0}, adam, {"learning_rate": 0.3}]
    tables = [replace(t, fused_params=params) for t, params in zip(TABLES, own, strict=True)]
    twins = Twins(world, KINDS["mixed"](world.size), tables).fill().train(range(3), variable=True)
    return [(key, list(each.params)) for key, each in twins.bags.fused_optimizer.optimizers]


def test_tables_with_equal_parameters_share_an_optimizer():
    groups = [
        ("adam", ["user.weight", "word.weight"]),
        (None, ["item.weight"]),
        (None, ["tiny.weight"]),
    ]
    assert on_ranks(3, with_own_parameters) == [groups] * 3


def frozen(world, kind):
    twins = Twins(world, KINDS[kind](world.size), optimizer=OptimType.ADAM, **GLOBAL_DECAY)
    twins.fill().train(range(2))
    twins.bags.freeze(["item", "user"])
    for name in "item", "user":
        twins.singles[name].freeze()
    assert twins.bags.frozen_tables == ["user", "item"]
    twins.train([2, 3], weighted=True)

    twins.bags.freeze()
    for single in twins.singles.values():
        single.freeze()
    twins.train([4], weighted=True)
    twins.bags.unfreeze("word")
    twins.singles["word"].unfreeze()
    twins.train([5])

    before = local_tensors(twins.bags.requires_grad_(False))
    twins.singles["word"].freeze()
    twins.step(6, weighted=True)
    assert_same_bits(local_tensors(twins.bags), before)


@pytest.mark.parametrize("kind", ["column-wise", "mixed"])
def test_freezing(kind):
    on_ranks(3, frozen, kind)


def accumulating(world, kind):
    twins = Twins(world, KINDS[kind](world.size), optimizer=OptimType.NONE).fill()
    rule = {"optimizer": OptimType.ADAM, "lr": 0.1, "eps": 0.1}
    sharded = ShardedSparseOptimizer(twins.bags, **rule)
    singles = {name: SparseOptimizer(single, **rule) for name, single in twins.singles.items()}
    for step in range(3):
        twins.step(2 * step)
        twins.step(2 * step + 1, weighted=True)
        if shard := twins.bags.local_shard("user"):
            whole = twins.singles["user"].split_embedding_gradients()[0].to_dense()
            assert_close(shard.weights.grad.to_dense(), whole[shard.rows, :][:, shard.columns])
        with pytest.raises(ValueError, match="reshard after the optimizer's step"):
            twins.bags.reshard({})
        for optimizer in sharded, *singles.values():
            if step != 1:  # that gradient is dropped
                optimizer.step()
            optimizer.zero_grad()
        twins.check(states=singles)
        twins.bags.reshard(list(KINDS.values())[step](world.size))


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_with_an_unfused_optimizer(kind):
    on_ranks(3, accumulating, kind)


class Model(torch.nn.Module):
    """Its per-sample weights are learned, so dense gradients flow through the tables too."""

    def __init__(self, bags):
        super().__init__()
        self.bags = bags
        self.scale = torch.nn.Parameter(torch.tensor(0.7))
        self.top = torch.nn.Parameter(torch.linspace(-1, 1, 4 * 3))

    def forward(self, indices, offsets):
        return (self.bags(indices, offsets, self.scale.expand(len(indices))) @ self.top).tanh()


def under_ddp(world):
    plan = {"a": RowWise(), "b": TableWise(1), "c": ColumnWise(), "d": Replicated()}
    options = with_hyper_parameters({"optimizer": OptimType.EXACT_ADAGRAD})
    bags = ShardedEmbeddingBags(
        [Table(n, 9, 3) for n in plan], options, plan, process_group=world.group
    )
    single = TableBatchedEmbeddingBags([(9, 3)] * 4, **options)
    torch.manual_seed(0)
    for name, weights in zip(plan, single.split_embedding_weights(), strict=True):
        bags.load_pretrained(name, weights.uniform_(-1, 1))
    models = [
        torch.nn.parallel.DistributedDataParallel(Model(bags), process_group=world.group),
        Model(single),
    ]
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in models]
    for _ in range(3):
        ids = torch.randint(9, [4, world.size, 2, 3])
        batches = ids[:, world.rank], ids.flatten(1, 2)
        for model, optimizer, batch in zip(models, optimizers, batches, strict=True):
            model(*pack_bags(list(batch))).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(models[0].module.top, models[1].top)
    assert_close(models[0].module.scale, models[1].scale)
    bags.freeze()  # DDP must not go on waiting for the module's parameter
    for _ in range(2):
        models[0](*pack_bags([[1]] * 4)).sum().backward()
    for name, whole in zip(plan, single.split_embedding_weights(), strict=True):
        if shard := bags.local_shard(name):
            assert_close(shard.weights, whole[shard.rows, :][:, shard.columns], name)


def test_a_model_under_ddp_equals_one_process():
    on_ranks(3, under_ddp)


def initial_values(world, placement):
    torch.manual_seed(5 + world.rank)
    tables = [Table(name, 5000, 130, weight_init_min=1, weight_init_max=2) for name in "ab"]
    bags = ShardedEmbeddingBags(
        tables, plan=dict.fromkeys("ab", placement), process_group=world.group
    )
    with torch.no_grad():
        return bags(*pack_bags([torch.arange(0, 5000, 7)] * 2)).numpy()


def test_initial_values_do_not_depend_on_the_plan():
    (alone,) = on_ranks(1, initial_values, TableWise(0))
    for size, placement in (2, TableWise(1)), (3, RowWise()), (4, ColumnWise()), (2, Replicated()):
        assert all((each == alone).all() for each in on_ranks(size, initial_values, placement))
    values = torch.from_numpy(alone).view(-1, 130)
    assert len(values.unique(dim=0)) == len(values)
    assert 1 <= values.min() < 1.001
    assert 1.999 < values.max() <= 2


class Vectors:
    """Pretrained vectors that exist only as they are read."""

    shape = (1000, 4)

    def __init__(self):
        self.reads = []

    def __getitem__(self, rows):
        self.reads.append(rows.stop - rows.start)
        return torch.arange(rows.start, rows.stop)[:, None].expand(-1, 4).double().numpy()


def pretrained(world, placement):
    bags = ShardedEmbeddingBags(
        [Table("t", 1000, 4)], plan={"t": placement}, process_group=world.group
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_tbe.distributed._values.PIECE_BYTES", 100 * 4 * 8)
        bags.load_pretrained("t", vectors := Vectors())
    assert bags(*pack_bags([[0, 333, 999]]))[:, 3].tolist() == [0, 333, 999]
    return max(vectors.reads), sum(vectors.reads)


def test_pretrained_vectors_are_read_in_pieces():
    assert on_ranks(4, pretrained, RowWise()) == [(100, 250)] * 4
    assert on_ranks(2, pretrained, ColumnWise()) == [(100, 1000)] * 2


def low_precision(world):
    options = {"weights_precision": SparseType.BF16, "output_dtype": SparseType.FP16}
    twins = Twins(world, dict.fromkeys(NAMES, Replicated()), **options, **ADAM_WITH_DECAY).fill()
    first = local_tensors(twins.bags)
    for seed in range(5):
        pooled, sequences = twins.bags(**twins.arguments(twins.draw(seed)))
        assert pooled.dtype == sequences["title"].dtype == torch.float16
        (pooled.sum() + sequences["title"].sum()).backward()
    twins.bags.apply_pending_weight_decay()
    last = local_tensors(twins.bags)
    assert not torch.equal(first[0], last[0])
    return [tensor.view(torch.uint8).tolist() for tensor in last]


def test_replicas_stay_equal_to_the_bit_under_stochastic_rounding():
    first, *others = on_ranks(4, low_precision)
    assert others == [first] * 3


def with_the_rest_of_torch(world):
    plan = {"user": RowWise(), "item": Replicated(), "tiny": TableWise(1)}
    twins = Twins(world, plan, POOLED, optimizer=OptimType.ADAM).fill()
    bags = twins.bags
    wrappers = [
        lambda **batch: checkpoint(lambda: bags(**batch).exp(), use_reentrant=False).log(),
        torch.compile(bags, backend="eager"),
    ]
    for seed, wrapper in enumerate(wrappers):
        twins.bags = wrapper
        twins.step(seed)
    twins.bags = bags
    twins.check()

    # An update has the rate of its forward call, and each backward is one.
    before = local_tensors(bags)
    group = bags.fused_optimizer.param_groups[0]
    group["lr"] = 0
    output = bags(**twins.arguments(twins.draw(2))).sum()
    group["lr"] = 1
    output.backward(retain_graph=True)
    output.backward()
    assert torch.equal(local_tensors(bags)[0], before[0])
    assert bags.fused_optimizer.by_key(None).state_dict()["step"] == 4
    with pytest.raises(RuntimeError, match="needs retain_graph=True"):
        output.backward()
    assert bags.bfloat16()(**twins.arguments(twins.draw(2))).dtype == torch.bfloat16


def test_checkpointing_compiling_and_two_backwards():
    on_ranks(2, with_the_rest_of_torch)


def weights_on_one_rank(world):
    bags = ShardedEmbeddingBags(
        [Table("t", 4, 2, ["a", "b"])], plan={"t": RowWise()}, process_group=world.group
    )
    bags.load_pretrained("t", torch.arange(4.0)[:, None].expand(4, 2))
    bags.freeze()
    weights = torch.tensor([2.0, 3.0], requires_grad=True) if world.rank == 0 else None
    output = bags(*pack_bags([[1], [3]]), weights, torch.tensor([False, True]))
    output.sum().backward()
    return output.tolist(), weights is not None and weights.grad.tolist()


def test_only_some_ranks_need_have_per_sample_weights():
    assert on_ranks(2, weights_on_one_rank) == [([[2, 2, 9, 9]], [0, 6]), ([[1, 1, 3, 3]], False)]


def test_importing_the_package_leaves_sharding_out():
    code = "import sys, torch_tbe; print(*sys.modules)"
    modules = run_python("-c", code).stdout.split()
    assert "torch_tbe.optim" in modules
    assert not {"torch_tbe.distributed", "torch.distributed.checkpoint"} & set(modules)
