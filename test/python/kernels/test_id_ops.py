"""The ops that repair a batch and sort it by shard, against the same in plain Python."""

import itertools
import random

import pytest
import torch

from support.harness import DEVICE, OP_ERRORS
from torch_tbe import PoolingMode, _ops
from torch_tbe._ops.exchange import FeatureSharding, bucketize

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


def feature(rows, shards=1, hashed=False, pooling=PoolingMode.SUM, replica=-1):
    return FeatureSharding(rows, 4, pooling.value, shards, True, hashed, replica)


def sort_into_buckets(features, ids, offsets, **options):
    return bucketize(torch.tensor(features), on_device(ids), on_device(offsets), **options)


@pytest.mark.parametrize("hashed", [False, True], ids=["blocks", "hashed"])
@pytest.mark.parametrize("shards", [1, 2, 3, 8, 9, 300])
def test_ids_go_to_their_shards_in_the_order_of_the_batch(shards, hashed):
    features = [
        feature(ID_RANGE if hashed else 1000, shards, hashed),
        feature(7, shards),
        feature(50, shards, hashed, PoolingMode.NONE),
        feature(1),
    ]
    bag_counts = [40, 0, 30, 25]
    bags = random_bags(random.Random(shards), [each.rows for each in features], bag_counts)
    indices, offsets = packed(bags)
    members = {(f, s): [] for f, each in enumerate(features) for s in range(each.shards)}
    rows_so_far, positions = [0] * len(features), itertools.count()
    for f, ids in bags:
        for group in [[id] for id in ids] if f == 2 else [ids]:
            for id in group:
                rows, _, _, count, _, is_hashed, _ = features[f]
                shard, local = shard_and_local_id(id, rows, count, is_hashed)
                members[f, shard].append((next(positions), local, rows_so_far[f]))
            rows_so_far[f] += 1

    weights = torch.rand(len(indices), device=DEVICE)
    buckets = sort_into_buckets(
        features,
        indices,
        offsets,
        weights=weights,
        bag_counts=bag_counts,
        id_type=torch.int64 if hashed else torch.int32,
        gives_places=True,
    )
    order, local_ids, _ = map(list, zip(*itertools.chain(*members.values()), strict=True))
    assert buckets.ids.tolist() == local_ids
    assert torch.equal(buckets.weights, weights[order])
    assert buckets.places[order].tolist() == list(range(len(order)))
    starts, part_rows, parts_of_ids, _ = buckets.parts.tolist()
    first, counts = 0, [0]
    for bucket in members.values():
        heads = [i for i, each in enumerate(bucket) if i == 0 or each[2] != bucket[i - 1][2]]
        for part, head in enumerate(heads, first):
            position, _, row = bucket[head]
            assert (starts[part], part_rows[part]) == (first + head, row)
            assert parts_of_ids[position] == part
        counts += [len(heads), len(bucket)]
        first += len(bucket)
    assert buckets.counts.tolist() == counts


@pytest.mark.parametrize("stride", [1, 4, 2**32])
def test_the_hash_spreads_regular_ids(stride):
    ids = range(0, 40_000 * stride, stride)
    counts = sort_into_buckets([feature(ID_RANGE, 4, True)], ids, [0, len(ids)]).counts
    assert counts[2::2].min() > 9700


@pytest.mark.parametrize("shards", [1, 4])
def test_bad_ids_are_counted_and_repaired_and_those_in_no_bag_left_out(shards):
    buckets = sort_into_buckets([feature(8, shards)], [5, 1, 9, 6], [1, 3], gives_places=True)
    assert buckets.ids[:2].tolist() == [1, 0]
    assert buckets.counts.tolist() == [3, 1, 2] + [0, 0] * (shards - 1)
    assert buckets.places.tolist() == [4, 0, 1, 4]


def test_a_batch_without_ids_has_empty_buckets():
    assert sort_into_buckets([feature(8, 2)], [], [0, 0]).counts.tolist() == [0] * 5


def test_the_distinct_rows_of_replicated_tables_are_counted():
    rows, replicas = [300, 5000, 300, 9], [1, 0, 1, -1]  # two features read one table
    bags = random_bags(random.Random(0), rows, [60] * 4)
    features = [feature(n, replica=replica) for n, replica in zip(rows, replicas, strict=True)]
    counts = sort_into_buckets(features, *packed(bags)).counts
    touched = [{id for f, ids in bags if replicas[f] == r for id in ids} - {-1} for r in (0, 1)]
    assert counts[1:3].tolist() == list(map(len, touched))


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ([feature(8, 0)], {}, "0 shards; allowed are 1 to"),
        ([feature(-1)], {}, "out of range"),
        ([feature(8)], {"bag_counts": [2]}, "adds up to 2 bags"),
        ([feature(2**31)], {"id_type": torch.int32}, "cannot number 2147483648 rows"),
    ],
)
def test_a_bad_description_is_refused(features, options, message):
    with pytest.raises(OP_ERRORS, match=message):
        sort_into_buckets(features, [1], [0, 1], **options)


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
