"""Alone, a sharded module looks plain batches up directly. That must not show in any result."""

import weakref

import pytest
import torch

from support.harness import assert_same_bits
from torch_tbe import BoundsCheckMode, OptimType, TableBatchedEmbeddingBags, pack_bags
from torch_tbe.distributed import RowWise, ShardedEmbeddingBags, Table

pytestmark = pytest.mark.kernels

SHAPES = [(30, 16), (20, 5)]
OPTIONS = {"optimizer": OptimType.ADAM, "learning_rate": 0.1}


def twins(**options):
    tables = [Table(name, *shape) for name, shape in zip("ab", SHAPES, strict=True)]
    bags = ShardedEmbeddingBags(tables, OPTIONS | options)
    single = TableBatchedEmbeddingBags(SHAPES, **OPTIONS, **options)
    for name, weights in zip("ab", single.split_embedding_weights(), strict=True):
        weights.copy_(bags.local_shard(name).weights)
    return bags, single


def draw():
    return pack_bags(list(torch.randint(20, [2, 40, 3])))


def op_names(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


def test_a_plain_batch_needs_no_exchange():
    bags, _ = twins()
    assert "tbe::exchange" not in op_names(lambda: bags(*draw()).sum().backward())
    assert "tbe::exchange" in op_names(lambda: bags(*draw(), async_op=True).wait())


def test_lookups_of_both_kinds_in_one_pass_make_one_update():
    bags, single = twins()
    first, second = draw(), draw()
    (bags(*first) * bags(*second, async_op=True).wait()).sum().backward()
    (single(*first) * single(*second)).sum().backward()
    assert_same_bits([bags.local_shard(n).weights for n in "ab"], single.split_embedding_weights())


def test_bad_ids_are_refused_or_repaired_as_on_several_ranks():
    bad = pack_bags([[1], [20]])
    with pytest.raises(ValueError, match=r"index 20 at position 1 \(feature 'b', table 'b'\)"):
        twins()[0](*bad)
    bags, single = twins(bounds_check_mode=BoundsCheckMode.WARNING)
    with pytest.warns(UserWarning, match="feature 'b'"):
        assert_same_bits([bags(*bad)], [single(*pack_bags([[1], [0]]))])
    assert bags.bounds_check_warning == 1


def test_a_backward_after_a_reshard_raises():
    bags, _ = twins()
    output = bags(*draw())
    bags.reshard({"a": RowWise()})
    with pytest.raises(RuntimeError, match="resharded between"):
        output.sum().backward()


def test_the_batch_may_be_refilled_before_its_backward():
    bags, single = twins()
    batch = (*draw(), torch.rand(240))
    single(*batch).sum().backward()
    output = bags(*batch)
    for tensor in batch:
        tensor.zero_()
    output.sum().backward()
    assert_same_bits([bags.local_shard(n).weights for n in "ab"], single.split_embedding_weights())


def test_a_loss_that_is_kept_does_not_keep_the_tables():
    bags, _ = twins()
    weights, loss = weakref.ref(bags.local_shard("a").weights), bags(*draw()).sum()
    loss.backward()
    del bags
    assert weights() is None
