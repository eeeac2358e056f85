"""Ids may travel ahead of their step, and outputs beside other work, with the same results."""

import copy
import time

import pytest
import torch

from support.harness import assert_same_bits
from support.ranks import counting_bytes, on_ranks
from support.sharded_runs import KINDS, TABLES, Twins, local_tensors, on_ssd
from torch_tbe import BoundsCheckMode, OptimType, pack_bags
from torch_tbe.distributed import RowWise, ShardedEmbeddingBags, Table, TableWise
from torch_tbe.ssd import BackendType

ADAM = {"optimizer": OptimType.ADAM}


def backward(output):
    pooled, sequences = output
    sum(each.square().sum() for each in [pooled, *sequences.values()]).backward()
    return [pooled, *sequences.values()]


def pipelined(world, kind, ahead):
    tables = [on_ssd(TABLES[0], backend_type=BackendType.DRAM), *TABLES[1:]]
    tables = tables if kind in ("mixed", "row-wise") else TABLES
    plain, early = (Twins(world, KINDS[kind](world.size), tables, **ADAM).fill() for _ in range(2))
    batches = [plain.arguments(plain.draw(s, s == 3), s % 2 == 1, s == 3) for s in range(6)]
    for batch in batches[:ahead]:
        early.bags.prefetch(**batch)
    for step, batch in enumerate(batches):
        for twins in plain, early:
            twins.bags.fused_optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        expected = backward(plain.bags(**batch))
        if (weights := batch.get("per_sample_weights")) is not None:
            expected_gradient, weights.grad = weights.grad, None
        with counting_bytes(world) as sent:
            pending = early.bags(**batch, async_op=True)
        assert len(sent) == 2 + (tables is not TABLES)
        for later in batches[step + ahead :][:1]:
            early.bags.prefetch(**later)
        assert_same_bits(backward(pending.wait()), expected)
        assert pending.wait() is pending.wait()
        if weights is not None:
            assert_same_bits([weights.grad], [expected_gradient])
    assert_same_bits(local_tensors(early.bags), local_tensors(plain.bags))


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_gives_the_same_bits(kind, ahead):
    on_ranks(3, pipelined, kind, ahead)


def counting_rows(world, **options):
    bags = ShardedEmbeddingBags(
        [Table("t", 10, 1)], options, {"t": TableWise(0)}, process_group=world.group
    )
    bags.load_pretrained("t", torch.arange(10.0)[:, None])
    return bags


def unused_prefetches(world):
    bags, batch = counting_rows(world), pack_bags([[1, 2]])
    bags.prefetch(*batch)
    assert bags(*pack_bags([[5]])).tolist() == [[5]]
    assert copy.deepcopy(bags, {id(world.group): world.group})(*batch).tolist() == [[1], [2]]
    if world.rank == 1:
        batch[0].add_(2)
    assert bags(*batch).flatten().tolist() == batch[0].tolist() == [[1, 2], [3, 4]][world.rank]
    bags.prefetch(*batch)
    batch[0].data = torch.tensor([7, 8])
    assert bags(*batch).tolist() == [[7], [8]]
    bags.prefetch(*batch)
    bags.reshard({"t": RowWise()})
    assert bags(*batch).flatten().tolist() == batch[0].tolist()

    batches = [pack_bags([[row]]) for row in range(9)]
    for each in batches:
        bags.prefetch(*each)
    with counting_bytes(world) as sent:
        assert [bags(*each).item() for each in batches] == list(range(9))
    assert len(sent) == 3 + 8 * 2  # the first had to make room


def test_a_lookup_that_was_not_prefetched_as_it_is_now_sends_its_own_ids():
    on_ranks(2, unused_prefetches)


def mistakes(world):
    bags, batch = counting_rows(world), pack_bags([[1, 2]])
    with pytest.raises(ValueError, match="index 10 at position 0"):
        bags.prefetch(*pack_bags([[9 + world.rank]]))
    bags.prefetch(*batch)
    with pytest.raises(ValueError, match="on all ranks alike"):
        (bags if world.rank == 0 else bags.prefetch)(*batch)
    assert bags(*batch).tolist() == [[1], [2]]

    repairing = counting_rows(world, bounds_check_mode=BoundsCheckMode.WARNING)
    with pytest.warns(UserWarning, match="index 12"):
        repairing.prefetch(*(bad := pack_bags([[12]])))
    assert (repairing(*bad).item(), repairing.bounds_check_warning) == (0, 1)


def test_a_mistake_on_one_rank_raises_on_all():
    on_ranks(2, mistakes)


def beside_a_late_rank(world, folder):
    """Rank 1 begins its backward only once rank 0, which holds the table, is past the lookup's."""
    bags, signal = counting_rows(world), folder / "past the lookup"
    dense = torch.ones(1, requires_grad=True)
    earlier = dense * 2  # so its backward comes after the lookup's
    earlier.register_hook(lambda _: signal.touch())
    loss = (bags(*pack_bags([[1]])) * earlier).sum()
    deadline = time.monotonic() + 30
    while world.rank == 1 and not signal.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    was_ahead = signal.exists()
    loss.backward()
    return was_ahead


def test_the_rest_of_a_backward_does_not_wait_for_the_gradients_of_other_ranks(tmp_path):
    assert on_ranks(2, beside_a_late_rank, tmp_path) == [False, True]


def test_a_pending_output_has_the_grad_mode_of_its_lookup():
    bags, batch = ShardedEmbeddingBags([Table("t", 10, 1)]), pack_bags([[1]])
    training = bags(*batch, async_op=True)
    with torch.no_grad():
        reading = bags(*batch, async_op=True)
        assert training.wait().requires_grad
    assert not reading.wait().requires_grad
    training = bags(*batch, async_op=True)
    with torch.inference_mode():
        assert training.wait().requires_grad


def waiting_in_another_order(world):
    first, second = (counting_rows(world, learning_rate=1) for _ in range(2))
    pending = [m(*pack_bags([[i]]), async_op=True) for i, m in enumerate([first, first, second])]
    for each in pending[:: -1 if world.rank else 1]:
        each.wait()
    sum(10**i * each.wait().sum() for i, each in enumerate(pending)).backward()
    return [bags(*pack_bags([[0, 1, 2]])).flatten().tolist() for bags in (first, second)]


def test_the_ranks_may_wait_for_outputs_in_different_orders():
    assert on_ranks(2, waiting_in_another_order) == [[[-1, -9, 2], [0, 1, -98]]] * 2
