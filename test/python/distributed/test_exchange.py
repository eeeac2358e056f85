"""What a sharded step sends, in how many collectives, and how often it waits for a GPU."""

import contextlib

import pytest
import torch

from support.emulator import counting
from support.harness import assert_same_bits
from support.host_waits import counting_host_waits
from support.ranks import counting_bytes, on_ranks
from support.sharded_runs import KINDS, TABLES, Twins
from torch_tbe import OptimType, PoolingMode, TableBatchedEmbeddingBags, build_info, pack_bags
from torch_tbe.distributed import (
    ColumnWise,
    Replicated,
    RowWise,
    ShardedEmbeddingBags,
    Table,
    TableWise,
)
from torch_tbe.ssd import BackendType

PLACEMENTS = [TableWise(0), TableWise(1), RowWise(), ColumnWise(), Replicated()]
POOLINGS = [PoolingMode.SUM, PoolingMode.MEAN, PoolingMode.NONE]


def twenty_tables(world, groups, placements=PLACEMENTS, **fused_params):
    tables = [
        Table(
            f"t{t}", 50, 4, pooling=POOLINGS[t % 3], fused_params={"optimizer_key": str(t % groups)}
        )
        for t in range(20)
    ]
    plan = {table.name: placements[t // 4 % len(placements)] for t, table in enumerate(tables)}
    bags = ShardedEmbeddingBags(tables, fused_params, plan, process_group=world.group)
    assert len(bags.fused_optimizer.optimizers) == groups
    return bags, pack_bags(list(torch.randint(50, [20, 6, 3])))


def train(bags, *batch):
    pooled, sequences = bags(*batch)
    sum(each.sum() for each in [pooled, *sequences.values()]).backward()


def collectives(world, groups):
    bags, batch = twenty_tables(world, groups)
    stored = {"backend_type": BackendType.DRAM, "cache_bytes": 1 << 16}
    on_ssd, _ = twenty_tables(world, groups, PLACEMENTS[:3], **stored)
    weights = torch.rand(len(batch[0]))
    calls = {
        "step": lambda: train(bags, *batch),
        "weighted": lambda: train(bags, *batch, weights),
        "with the weights' gradient": lambda: train(bags, *batch, weights.requires_grad_()),
        "lookup": torch.no_grad()(lambda: bags(*batch)),
        "prefetch": lambda: bags.prefetch(*batch),
        "prefetched step": lambda: train(bags, *batch),
        "stored": lambda: train(on_ssd, *batch),
    }
    counts = {}
    for name, call in calls.items():
        with counting_bytes(world) as sent:
            call()
        counts[name] = len(sent)
    return counts


@pytest.mark.parametrize("groups", [1, 10])
def test_a_step_is_a_header_and_one_message_each_of_ids_sums_and_gradients(groups):
    expected = {
        "step": 4,
        "weighted": 4,
        "with the weights' gradient": 5,
        "lookup": 3,
        "prefetch": 2,
        "prefetched step": 3,
        "stored": 6,
    }
    assert on_ranks(3, collectives, groups) == [expected] * 3


def host_waits(world, groups):
    bags, batch = twenty_tables(world, groups, gradient_clipping=True, max_gradient=0.5)
    weights, wanted = torch.rand(len(batch[0]), requires_grad=True), torch.arange(20) % 2 == 0
    is_emulated = build_info()["backend"] == "cuda-emulated"
    with (
        counting() if is_emulated else contextlib.nullcontext() as of_ops,
        counting_host_waits(*batch, weights, wanted) as waits,
    ):
        train(bags, *batch, weights, wanted)
    assert waits == ["cpu"]
    return of_ops and (of_ops.launches > 0, of_ops.stream_synchronizations)


@pytest.mark.parametrize("groups", [1, 10])
def test_python_waits_for_the_device_once_a_step(groups):
    on_ranks(3, host_waits, groups)


@pytest.mark.emulator
@pytest.mark.parametrize("groups", [1, 10])
def test_and_the_ops_never_do(groups):
    assert on_ranks(3, host_waits, groups) == [(True, 0)] * 3


def bytes_of_messages(world, placement, ids, **options):
    table, plan = Table("t", 10_000, 16), {"t": placement}
    bags = ShardedEmbeddingBags([table], plan=plan, process_group=world.group, **options)
    with counting_bytes(world) as sent:
        bags(*pack_bags([ids])).sum().backward()
    return sent[1:]


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 4), (torch.bfloat16, 2)])
def test_what_a_rank_asks_of_itself_and_empty_bags_are_not_sent(dtype, size):
    ids = [[1, 2, 3], [], [4]]
    holder, other = on_ranks(2, with_dtype, dtype, TableWise(0), ids)
    assert holder == [0, 2 * 16 * size, 0]
    assert other == [(2 + 4) * 4, 0, 2 * 16 * size]


def with_dtype(world, dtype, *arguments):
    return bytes_of_messages(world, *arguments, comm_dtype=dtype)


def test_replicas_send_only_the_rows_that_were_touched():
    ids = [[7, 9000, 7], [9000, -1], [12]] * 50
    assert on_ranks(3, bytes_of_messages, Replicated(), ids) == [[0, 0, 2 * 3 * (8 + 16 * 4)]] * 3


def gradient_with_one_group_frozen(world):
    tables = [Table(name, 9, 4, fused_params={"optimizer_key": name}) for name in "ab"]
    plan = dict.fromkeys("ab", TableWise(0))
    bags = ShardedEmbeddingBags(tables, plan=plan, process_group=world.group)
    bags.freeze("a")
    output = bags(*pack_bags([[1, 2], [3, 4]]))
    with counting_bytes(world) as sent:
        output.sum().backward()
    return sent


def test_the_gradient_of_a_frozen_group_is_not_sent():
    assert on_ranks(2, gradient_with_one_group_frozen) == [[0], [2 * 4 * 4]]


def in_groups(world, kind):
    rules = [OptimType.ADAM, OptimType.EXACT_ADAGRAD]
    options = [{"optimizer": rule, "learning_rate": 0.1, "eps": 0.1} for rule in rules] * 2
    tables = [
        Table(t.name, t.rows, t.dim, t.features, pooling=t.pooling, fused_params=own)
        for t, own in zip(TABLES, options, strict=True)
    ]
    twins = Twins(world, KINDS[kind](world.size), tables, gradient_clipping=True, max_gradient=0.2)
    twins.fill().train(range(2)).train(range(2, 4), weighted=True, variable=True)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.xdist_group("ranks")
def test_groups_that_share_the_messages_train_as_single_modules_do(kind):
    on_ranks(3, in_groups, kind)


def on_the_joined_batch(world, holder, dtype):
    """The holder's sums are the single module's, so the bits must be too."""
    torch.manual_seed(0)
    first, ids = torch.randn(40, 24), torch.randint(40, [world.size, 300, 5])
    gradients = torch.randn(world.size, 300, 24)
    options = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1}
    bags = ShardedEmbeddingBags(
        [Table("t", 40, 24)],
        options,
        {"t": TableWise(holder)},
        process_group=world.group,
        gradient_division=False,
        comm_dtype=dtype,
    )
    bags.load_pretrained("t", first)
    single = TableBatchedEmbeddingBags([(40, 24)], **options)
    single.split_embedding_weights()[0].copy_(first)
    output, expected = bags(*pack_bags([ids[world.rank]])), single(*pack_bags([ids.flatten(0, 1)]))
    assert_same_bits([output], [expected.view_as(gradients)[world.rank].to(dtype).float()])
    output.backward(gradients[world.rank])
    expected.backward(gradients.flatten(0, 1).to(dtype).float())
    if shard := bags.local_shard("t"):
        assert_same_bits([shard.weights], single.split_embedding_weights())


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("holder", [0, 1])
@pytest.mark.xdist_group("ranks")
def test_only_comm_dtype_rounds_and_no_bit_depends_on_who_holds_a_table(holder, dtype):
    on_ranks(3, on_the_joined_batch, holder, dtype)


def rounded(world, kind):
    exact = Twins(world, KINDS[kind](world.size)).fill()
    coarse = Twins(world, KINDS[kind](world.size))
    coarse.bags = ShardedEmbeddingBags(
        TABLES,
        {"learning_rate": exact.singles["user"].get_learning_rate()},
        exact.bags.plan,
        process_group=world.group,
        comm_dtype=torch.bfloat16,
    )
    coarse.fill()
    for twins in exact, coarse:
        train(twins.bags, *twins.arguments(twins.draw(2)).values())
    shards = [(each.bags.local_shard(t.name) for each in (exact, coarse)) for t in TABLES]
    pairs = [(a.weights, b.weights) for a, b in shards if a]
    for expected, actual in pairs:
        torch.testing.assert_close(actual, expected, rtol=0, atol=2**-8)
    return [actual.tolist() for _, actual in pairs]


@pytest.mark.parametrize("kind", KINDS)
def test_comm_dtype_works_under_every_plan_and_keeps_replicas_equal(kind):
    first, *others = on_ranks(3, rounded, kind)
    assert (others == [first] * 2) == (kind == "replicated")


def test_a_comm_dtype_that_is_no_float_is_refused():
    with pytest.raises(ValueError, match=r"comm_dtype is torch\.int8"):
        ShardedEmbeddingBags(TABLES, comm_dtype=torch.int8)


def test_the_profiler_names_lookup_update_cache_and_exchange():
    bags = ShardedEmbeddingBags([Table("t", 9, 4)], {"backend_type": BackendType.DRAM})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bags(*pack_bags([[1, 2]])).sum().backward()
    labels = {event.name for event in profile.events() if event.name.startswith("tbe::")}
    assert labels == {"tbe::lookup", "tbe::update", "tbe::cache", "tbe::exchange"}


def hot_replica(world):
    bags = ShardedEmbeddingBags(
        [Table("t", 2, 4, weight_init_min=0, weight_init_max=0)],
        {"learning_rate": 1},
        {"t": Replicated()},
        process_group=world.group,
        comm_dtype=torch.float16,
    )
    (bags(*pack_bags([[1] * 300])) * 1024).sum().backward()
    return bags.local_shard("t").weights[1].tolist()


def test_the_sum_for_a_hot_replicated_row_may_exceed_the_range_of_comm_dtype():
    assert on_ranks(2, hot_replica) == [[-300 * 1024] * 4] * 2
