"""reshard() changes where rows lie, and nothing else."""

import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support.harness import assert_close, assert_same_bits
from support.lockstep import ADAM_WITH_DECAY, GLOBAL_DECAY
from support.ranks import counting_bytes, on_ranks
from support.sharded_jobs import METADATA_BYTES, STATEFUL, random_plan
from support.sharded_runs import KINDS, Twins, local_tensors
from torch_tbe import OptimType, SparseType
from torch_tbe.distributed import (
    ColumnWise,
    Replicated,
    RowWise,
    ShardedEmbeddingBags,
    Table,
    TableWise,
)
from torch_tbe.distributed._shards import memory_move
from torch_tbe.distributed._shards.shard_storage import ShardStorage


def resharding_at_random(world, options, kinds=(TableWise, RowWise), piece_bytes=64 << 20):
    """The outputs' gradients are given, so the two runs' tables must agree to the bit."""
    first, generator = KINDS["row-wise"](world.size), random.Random(world.size)
    moving, staying = (Twins(world, first, **options).fill() for _ in range(2))
    for seed in range(12):
        for twins in moving, staying:
            twins.step(seed)
        moving.bags.reshard(random_plan(generator, world.size, kinds), piece_bytes=piece_bytes)
    moving.check()
    moving.bags.reshard(first)
    if Replicated not in kinds:  # replicas add up a row's gradient in another order
        assert_same_bits(local_tensors(moving.bags), local_tensors(staying.bags))


@pytest.mark.parametrize("optimizer", STATEFUL)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_resharding_between_all_batches_changes_nothing(size, optimizer):
    on_ranks(size, resharding_at_random, STATEFUL[optimizer])


def without_state_transfer(world, options):
    finish = memory_move.TableMove.finish

    def forget_states(move):
        finish(move)
        for state in [] if move.stays else move.tensors[1:]:
            state.zero_()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_move.TableMove, "finish", forget_states)
        # Outputs go unchecked, so that no rank leaves the others in a collective.
        patch.setattr("support.sharded_runs.assert_close", lambda *_, **__: None)
        patch.setattr(Twins, "check", lambda _: None)
        with pytest.raises(AssertionError, match="tensor 0 differs"):
            resharding_at_random(world, options)


@pytest.mark.parametrize("optimizer", STATEFUL)
def test_that_comparison_fails_without_state_transfer(optimizer):
    on_ranks(3, without_state_transfer, STATEFUL[optimizer])


def test_every_kind_changes_into_every_other_in_small_pieces():
    kinds = (TableWise, RowWise, ColumnWise, Replicated)
    on_ranks(4, resharding_at_random, {"optimizer": OptimType.ADAM, **GLOBAL_DECAY}, kinds, 300)


def odd_sized_rows(world):
    dtypes = {"weights_precision": SparseType.FP16, "optimizer_state_dtypes": {"momentum1": "bf16"}}
    twins = Twins(world, KINDS["row-wise"](world.size), **dtypes, **ADAM_WITH_DECAY).fill()
    twins.bags(**twins.arguments(twins.draw(1))).pooled.sum().backward()
    before = local_tensors(twins.bags)
    for kind in "table-wise", "replicated", "row-wise":
        twins.bags.reshard(KINDS[kind](world.size), piece_bytes=1)
    assert_same_bits(local_tensors(twins.bags), before)


def test_rows_of_mixed_types_move_bit_for_bit():
    on_ranks(3, odd_sized_rows)


def rowwise_state_by_columns(world):
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, **GLOBAL_DECAY}
    twins = Twins(world, KINDS["column-wise"](world.size), **options).fill()
    batch = twins.draw(1)
    output = twins.bags(**twins.arguments(batch)).pooled
    features = [bags[world.rank].gradient for table, bags in batch if table.name != "word"]
    output.backward(torch.cat(features, 1))
    twins.step_singles(batch)
    squares, steps = twins.singles["user"].split_optimizer_states()[0]
    assert not torch.allclose(twins.bags.local_shard("user").states["momentum1"], squares)
    for placement in TableWise(1), ColumnWise([2, 1]):
        twins.bags.reshard({"user": placement})
        if shard := twins.bags.local_shard("user"):
            assert_close(shard.states["momentum1"], squares)
            assert torch.equal(shard.states["prev_iter"], steps)


def test_a_rowwise_state_is_averaged_when_columns_join_and_copied_when_they_part():
    on_ranks(3, rowwise_state_by_columns)


def peak_bytes_of(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


ROWS, ROW_BYTES = 30_000, 32 * 4 + 32 * 4 + 4 + 8  # weights, momentum1, momentum2, prev_iter


def measured_reshard(world, piece_bytes):
    old = {
        "whole": TableWise(0),
        "split": RowWise([0, 1]),
        "stays": RowWise(),
        "half": RowWise([1, 2]),
    }
    new = {"whole": TableWise(1), "split": TableWise(2), "half": RowWise([1, 0])}
    tables = [Table(name, ROWS, 32) for name in old]
    bags = ShardedEmbeddingBags(tables, ADAM_WITH_DECAY, old, process_group=world.group)

    def staying():
        names = ["stays", "half"] if world.rank == 1 else ["stays"]
        shards = map(bags.local_shard, names)
        return [t.data_ptr() for shard in shards for t in (shard.weights, *shard.states.values())]

    addresses = staying()
    with counting_bytes(world) as sent:
        peak = peak_bytes_of(lambda: bags.reshard(new, piece_bytes=piece_bytes))
    assert staying() == addresses
    return sent, peak


@pytest.mark.parametrize("piece_bytes", [64 << 20, 1 << 20])
def test_only_moved_shards_travel_and_memory_is_bounded(piece_bytes):
    table = ROWS * ROW_BYTES
    expected = [(table * 3 // 2, table // 2), (table // 2, table), (table // 2, table)]
    results = on_ranks(3, measured_reshard, piece_bytes)
    for rank, ((calls, peak), (sends, receives)) in enumerate(zip(results, expected, strict=True)):
        print(f"rank {rank}: moves {sends} out, {receives} in; sent {sum(calls)}; peak {peak}")
        assert 0 <= sum(calls) - sends < METADATA_BYTES
        if piece_bytes > sends:
            assert max(calls) == sends  # in one all-to-all
            assert receives <= peak < receives + (sends + receives) + METADATA_BYTES
        else:
            assert max(calls) <= piece_bytes
            assert receives <= peak < receives + 2 * piece_bytes + METADATA_BYTES


def holding_on(world):
    twins = Twins(world, KINDS["mixed"](world.size), optimizer_key="all", **ADAM_WITH_DECAY).fill()
    bags, optimizer = twins.bags, twins.bags.fused_optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    names = list(bags.state_dict()), list(optimizer.state), list(bags.parameters())
    for step, kind in enumerate(["table-wise", "row-wise", "replicated"]):
        for single in twins.singles.values():
            single.set_learning_rate(0.1 * 0.5**step)
        twins.train([step])
        optimizer.step()
        scheduler.step()
        bags.reshard(KINDS[kind](world.size))
        assert (list(bags.state_dict()), list(optimizer.state), list(bags.parameters())) == names
    assert bags.fused_optimizer is optimizer
    assert (
        optimizer.state["user.weight"]["momentum1"] is bags.local_shard("user").states["momentum1"]
    )
    return optimizer.optimizer_keys, dict(bags.plan)


def test_names_keys_and_schedulers_survive():
    assert on_ranks(3, holding_on) == [(["all"], KINDS["replicated"](3))] * 3


def refused(world):
    plan = KINDS["mixed"](world.size)
    twins = Twins(world, plan, **ADAM_WITH_DECAY).fill().train([0])
    good, old = {"word": RowWise()}, dict(twins.bags.plan)
    for bad, message in [
        ({"word": TableWise(2)}, "the ranks differ in the plan: rank 0 has 'word': RowWise"),
        ({}, "the ranks differ in the plan"),
        ({"word": TableWise(3)}, "rank in the plan of table 'word' is 3; .* 0 to 2"),
        ({"word": RowWise([0, 0])}, r"ranks \[0, 0\]; allowed are 1 to 3 distinct"),
        ({"word": RowWise}, "allowed are TableWise"),
        ({"words": RowWise()}, "names 'words', but the tables are"),
        (None, "plan is None"),
    ]:
        with counting_bytes(world) as sent, pytest.raises(ValueError, match=message):
            twins.bags.reshard(bad if world.rank == 1 else good)
        assert sum(sent) < METADATA_BYTES
        assert dict(twins.bags.plan) == old
    twins.train([1])

    output = twins.bags(**twins.arguments(twins.draw(2))).pooled
    twins.bags.reshard(good)
    with pytest.raises(RuntimeError, match="resharded between a lookup and its backward"):
        output.sum().backward()
    twins.check()


def test_a_bad_plan_on_one_rank_is_refused_on_all():
    on_ranks(3, refused)


def failing_midway(world, owner, method):
    twins = Twins(world, KINDS["row-wise"](world.size), **ADAM_WITH_DECAY).fill().train([0, 1])
    before, calls, original = local_tensors(twins.bags), [], getattr(owner, method)

    def second_call_fails(*arguments):
        calls.append(None)
        if len(calls) == 2 and world.rank == 1:
            raise torch.OutOfMemoryError("no room")
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, second_call_fails)
        with pytest.raises(RuntimeError, match="no room"):
            twins.bags.reshard(KINDS["column-wise"](world.size), piece_bytes=200)
    assert_same_bits(local_tensors(twins.bags), before)
    twins.train([2])


@pytest.mark.parametrize("method", ["allocate", "sources", "targets", "finish"])
def test_a_failure_during_the_move_leaves_the_old_shards_whole(method):
    owner = ShardStorage if method == "allocate" else memory_move.TableMove
    on_ranks(3, failing_midway, owner, method)
