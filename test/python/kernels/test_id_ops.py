"""The ops that repair a batch and sort it by shard, against the same in plain Python."""

import itertools
import random

import pytest
import torch

from support.harness import DEVICE, OP_ERRORS
from torch_tbe import _ops

pytestmark = pytest.mark.kernels

ID_RANGE = 2**63 - 1


def on_device(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def random_bags(generator, rows, bag_counts):
    """For each bag, its feature and its ids. Some ids are padding."""
    return [
        (feature, [generator.randrange(-1, rows[feature]) for _ in range(generator.randrange(9))])
        for feature, count in enumerate(bag_counts)
        for _ in range(count)
    ]


def packed(bags):
    offsets = [0, *itertools.accumulate(len(ids) for _, ids in bags)]
    return [id for _, ids in bags for id in ids], offsets


def splitmix_shard(bits, count):
    """The formula of docs/formats.md."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return (bits >> 32) * count >> 32


def shard_and_local_id(id, rows, shards, hashed):
    if id == -1:
        return 0, -1
    return (splitmix_shard(id, shards), id) if hashed else divmod(id, -(-rows // shards))


@pytest.mark.parametrize("hashed", [False, True], ids=["blocks", "hashed"])
@pytest.mark.parametrize("shards", [1, 2, 3, 8, 9, 300])
def test_ids_go_to_their_shards_in_the_order_of_the_batch(shards, hashed):
    rows, bag_counts = [ID_RANGE if hashed else 1000, 7, 1], [40, 0, 25]
    bags = random_bags(random.Random(shards), rows, bag_counts)
    indices, offsets = packed(bags)
    routes = [
        (bag, *shard_and_local_id(id, rows[feature], shards, hashed))
        for bag, (feature, ids) in enumerate(bags)
        for id in ids
    ]
    order = sorted(range(len(routes)), key=lambda position: routes[position][1])
    lengths = [[0] * len(bags) for _ in range(shards)]
    for bag, shard, _ in routes:
        lengths[shard][bag] += 1

    buckets = _ops.bucketize(
        on_device(indices),
        on_device(offsets),
        feature_rows=rows,
        batch_sizes=bag_counts,
        shards=shards,
        hashed=hashed,
    )
    assert buckets.ids.tolist() == [routes[position][2] for position in order]
    assert buckets.lengths.tolist() == lengths
    assert buckets.places[order].tolist() == list(range(len(order)))


def bucketize_one_bag(ids, offsets=None, **options):
    options = {"feature_rows": [ID_RANGE], "batch_sizes": [], "shards": 4, "hashed": True} | options
    return _ops.bucketize(ids, on_device(offsets or [0, len(ids)]), **options)


@pytest.mark.parametrize("stride", [1, 4, 2**32])
def test_the_hash_spreads_regular_ids(stride):
    lengths = bucketize_one_bag(torch.arange(40_000, device=DEVICE) * stride).lengths
    assert lengths.min() > 9700


def test_ids_in_no_bag_come_last_as_padding():
    buckets = bucketize_one_bag(on_device([5, 7, 2, 6]), [1, 3], feature_rows=[8], hashed=False)
    assert buckets.ids.tolist() == [0, 1, -1, -1]
    assert buckets.lengths.tolist() == [[0], [1], [0], [1]]
    assert buckets.places.tolist() == [2, 1, 0, 3]


def test_a_batch_without_ids_has_empty_buckets():
    assert bucketize_one_bag(on_device([])).lengths.tolist() == [[0]] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 0}, "shards is 0; allowed are 1 to"),
        ({"feature_rows": []}, "needs at least one entry"),
        ({"feature_rows": [-1]}, "cannot be negative"),
        ({"batch_sizes": [2]}, "adds up to 2 bags"),
    ],
)
def test_a_bad_description_is_refused(options, message):
    with pytest.raises(OP_ERRORS, match=message):
        bucketize_one_bag(on_device([1]), **options)


def repair(indices, offsets, dtype=torch.int64, report_faults=True):
    """Two features, whose tables have 5 and 3 rows."""
    ids, bounds, *faults = _ops.repair_batch(
        on_device(indices, dtype),
        on_device(offsets, dtype),
        feature_rows=[5, 3],
        batch_sizes=[],
        report_faults=report_faults,
    )
    return ids.tolist(), bounds.tolist(), *faults


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_good_batch_is_copied(dtype):
    assert repair([4, -1, 2], [0, 2, 3], dtype) == ([4, -1, 2], [0, 2, 3], 0, "")


def test_bad_indices_become_row_0_and_the_first_is_named():
    text = "index -2 at position 1 (feature 0, table 0) is outside the valid range [0, 5)"
    assert repair([4, -2, 4, 2], [0, 2, 4]) == ([4, 0, 0, 2], [0, 2, 4], 2, text)


def test_bad_offsets_are_clamped_and_ids_outside_all_bags_become_padding():
    indices, offsets, count, text = repair([9, 1, 2, 9], [1, 3, 2])
    assert (indices, offsets, count) == ([-1, 1, 2, -1], [1, 3, 3], 2)
    assert text.startswith("offset 1 at position 0")


def test_faults_are_repaired_but_not_counted_unless_that_is_asked_for():
    assert repair([7, 1], [0, 1, 9], report_faults=False) == ([0, 1], [0, 1, 2], 0, "")
