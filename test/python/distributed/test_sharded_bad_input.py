"""Bad arguments and batches: an error on every rank, or the repair that one process would make."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch

from support.harness import assert_close, assert_same_bits
from support.ranks import on_ranks
from support.reference import Reference
from support.sharded_runs import KINDS, Twins, local_tensors
from torch_tbe import BoundsCheckMode, OptimType, PoolingMode, pack_bags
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

BAD_BATCHES = [
    (
        lambda a: {"indices": a["indices"].index_fill(0, torch.tensor(1), 23)},
        r"index 23 at position 1 \(feature 'user', table 'user'\) .* range \[0, 23\)",
    ),
    (lambda a: {"indices": a["indices"] - 9}, r"index -\d at position"),
    (lambda a: {"indices": a["indices"].float()}, "indices is torch.float32"),
    (lambda a: {"indices": a["indices"].tolist()}, "indices is a list, not a tensor"),
    (lambda a: {"offsets": a["offsets"] + 1}, "offset 1 at position 0"),
    (lambda a: {"offsets": a["offsets"][:-1]}, r"must have 6 \* batch size \+ 1"),
    (lambda a: {"offsets": None}, "offsets is a NoneType"),
    (lambda a: {"per_sample_weights": torch.ones(1)}, "per_sample_weights has 1 entries"),
    (lambda a: {"feature_requires_grad": torch.ones(2)}, "has 2 entries, but needs 6"),
    (lambda a: {"feature_requires_grad": [True] * 6}, "is a list, not a tensor"),
    (lambda a: {"per_sample_weights": a["indices"].float().to_sparse()}, "must be dense"),
    (lambda a: {"batch_size_per_feature": [1] * 6}, "needs 6 sizes that add up to 30"),
    (lambda a: {"batch_size_per_feature": [-1] * 6}, r"batch_size_per_feature\[0\] is -1"),
]


def bad_batches(world):
    mode = {"bounds_check_mode": BoundsCheckMode.FATAL, "optimizer": OptimType.ADAM}
    twins = Twins(world, KINDS["mixed"](world.size), **mode).fill().train([0])
    before = local_tensors(twins.bags)
    for spoil, message in BAD_BATCHES:
        arguments = twins.arguments(twins.draw(1))
        arguments |= spoil(arguments) if world.rank == 0 else {}
        where = "" if world.rank == 0 else "on rank 0: .*"
        with pytest.raises((ValueError, TypeError), match=where + message):
            twins.bags(**arguments)
    assert_same_bits(local_tensors(twins.bags), before)
    twins.train([1])


def test_a_bad_batch_on_one_rank_raises_on_all():
    on_ranks(3, bad_batches)


def repaired(world, placement, mode):
    tables = [Table(name, 5, 4, pooling=PoolingMode.MEAN) for name in "ab"]
    options = {"bounds_check_mode": mode, "learning_rate": 0.5}
    plan = dict.fromkeys("ab", placement)
    bags = ShardedEmbeddingBags(tables, options, plan, process_group=world.group)
    weights = torch.arange(40.0).view(2, 5, 4).sin()
    for name, values in zip("ab", weights, strict=True):
        bags.load_pretrained(name, values)
    reference = Reference(weights, pooling_mode=PoolingMode.MEAN, learning_rate=0.5)

    # Both ranks send it, and the gradient is divided by two.
    batch = torch.tensor([9, 4, 2**40, -1, 3, -7, 5, 1, 8]), torch.tensor([1, 4, 2, 6, 8])
    expected, copies = reference.forward(*batch), [each.clone() for each in batch]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bags(*batch)
        output = bags(*batch)
    output.backward(torch.ones_like(output))
    reference.backward(expected, torch.ones_like(output))
    assert_close(output, expected.output)
    assert_same_bits(batch, copies)
    for name, whole in zip("ab", reference.weights, strict=True):
        if shard := bags.local_shard(name):
            assert_close(shard.weights, whole[shard.rows, :][:, shard.columns])
    counts = mode == BoundsCheckMode.WARNING
    assert (bags.bounds_check_warning, len(caught)) == (counts * 2 * expected.bad_inputs, counts)


@pytest.mark.parametrize("mode", [BoundsCheckMode.WARNING, BoundsCheckMode.V2_IGNORE])
@pytest.mark.parametrize(
    "placement", [TableWise(1), RowWise(), ColumnWise(), Replicated()], ids=repr
)
def test_repairs_are_the_references(placement, mode):
    on_ranks(2, repaired, placement, mode)


def out_of_step(world):
    for change in [
        lambda bags: bags.eval(),
        lambda bags: bags.freeze("item"),
        lambda bags: bags.requires_grad_(False),
        lambda bags: bags.fused_optimizer.param_groups[0].update(lr=1),
    ]:
        twins = Twins(world, None)
        if world.rank == 1:
            change(twins.bags)
        with pytest.raises(ValueError, match="change these on all ranks alike"):
            twins.step(0)

    def make(rows=5, rate=0.1, rank=0):
        tables, plan = [Table("t", rows, 2)], {"t": TableWise(rank)}
        return ShardedEmbeddingBags(
            tables, {"learning_rate": rate}, plan, process_group=world.group
        )

    for arguments, message in [
        ({"rows": 6}, "differ in their tables"),
        ({"rate": 0.2}, "differ in fused_params"),
        ({"rank": 1}, "differ in the plan"),
        ({"rows": -1}, "rows of table 't' is -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(**arguments if world.rank == 1 else {})
    with pytest.raises(
        ValueError, match=r"vectors has shape \[4, 2\], but table 't' needs \[5, 2\]"
    ):
        make().load_pretrained("t", torch.ones(5 - world.rank, 2))


def test_ranks_that_differ_all_raise():
    on_ranks(2, out_of_step)


def one(**fields):
    return [Table(**{"name": "t", "rows": 5, "dim": 2} | fields)]


DRAM = {"backend_type": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": []}, "at least one Table"),
        ({"tables": [(5, 2)]}, r"tables\[0\] is \(5, 2\), not a Table"),
        ({"tables": one() * 2}, "2 tables are named 't'"),
        ({"tables": one(features=["f", "f"])}, "2 features are named 'f'"),
        ({"tables": one(features="f")}, "allowed is a list of names"),
        ({"tables": one(name="a.b")}, "without '.'"),
        ({"tables": one(dim=0)}, "dim of table 't' is 0"),
        ({"tables": one(rows=2**40)}, "table 't': rows, in memory, is"),
        ({"tables": one(pooling="max")}, "pooling of table 't' is 'max'"),
        ({"tables": one(weight_init_min=1)}, "no finite range"),
        ({"tables": one(fused_params={"output_dtype": "fp16"})}, "holds for all tables"),
        ({"fused_params": {"pooling_mode": 1}}, "use Table's pooling"),
        ({"fused_params": ["adam"]}, "must be a dict"),
        ({"fused_params": {"lr": 1}}, "table 't': unknown option 'lr'; known .* learning_rate"),
        ({"fused_params": {"start_iter": 1}}, "unknown option 'start_iter'; .* global_weight"),
        ({"fused_params": {"cache_bytes": 1}}, "cache_bytes is for SSD tables"),
        ({"fused_params": DRAM, "plan": {"t": Replicated()}}, "is Replicated; allowed for SSD"),
        ({"fused_params": DRAM, "plan": {"t": ColumnWise()}}, "is ColumnWise; allowed for SSD"),
        ({"fused_params": DRAM | {"optimizer": OptimType.NONE}}, "NONE is not supported"),
        ({"device": "meta"}, "allowed are cpu and cuda"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ShardedEmbeddingBags(**{"tables": one()} | arguments)


def test_bad_calls():
    fused, unfused = (ShardedEmbeddingBags(one(), {"optimizer": name}) for name in ("adam", "none"))
    ShardedSparseOptimizer(unfused, OptimType.ADAM)
    for call, message in [
        (lambda: fused.freeze(["u"]), "no table is named 'u'; the tables are ['t']"),
        (lambda: fused.to("meta"), "cannot move from cpu to meta"),
        (lambda: fused.load_pretrained("t", torch.ones(1, 2), torch.tensor([5])), "ids[0] is 5"),
        (lambda: fused.load_pretrained("t", torch.ones(2, 2), torch.tensor([1, 1])), "row twice"),
        (lambda: fused.reshard({}, piece_bytes=0), "piece_bytes is 0"),
        (lambda: unfused.fused_optimizer, "use a ShardedSparseOptimizer"),
        (lambda: SparseOptimizer(unfused, OptimType.ADAM), "need torch_tbe.distributed.Sharded"),
        (lambda: ShardedSparseOptimizer(fused, OptimType.ADAM), "no table has the optimizer NONE"),
        (lambda: ShardedSparseOptimizer(unfused, OptimType.ADAM), "already"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


def test_forgetting_the_process_group_under_torchrun_is_loud(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"init_process_group\(\) was not called"):
        ShardedEmbeddingBags(one())


def test_a_keyed_jagged_tensor_must_have_the_features_as_keys():
    bags = ShardedEmbeddingBags(one(features=["a", "b"]))
    indices, offsets = pack_bags([[1], [2, 3]], variable_batch_size=True)
    jagged = SimpleNamespace(
        keys=lambda: keys,
        values=lambda: indices,
        offsets=lambda: offsets,
        weights_or_none=lambda: None,
        inverse_indices_or_none=lambda: None,
        variable_stride_per_key=lambda: True,
        stride_per_key_per_rank=lambda: [[1], [2]],
    )
    keys = ["a", "b"]
    assert torch.equal(bags(jagged), bags.local_shard("t").weights[1:4].flatten())
    keys = ["b", "a"]
    with pytest.raises(ValueError, match=r"but the features are \['a', 'b'\]"):
        bags(jagged)


@pytest.mark.parametrize("name", ["indices", "offsets"])
def test_a_batch_past_the_limit_is_refused_before_it_is_read(name):
    batch = {"indices": torch.tensor([0]), "offsets": torch.tensor([0, 1])}
    batch[name] = torch.tensor([0]).expand(2**40)
    with pytest.raises(ValueError, match=f"{name} has {2**40} entries; .* most {2**31 - 1}"):
        ShardedEmbeddingBags([Table("a", 9, 4)])(**batch)
