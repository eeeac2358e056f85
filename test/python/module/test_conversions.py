"""From and to nn.EmbeddingBag, and from a data loader's lists to indices and offsets."""

import re

import pytest
import torch
from torch import nn

from support.harness import DEVICE, assert_close, assert_same_bits, make_module, snapshot
from support.lockstep import GLOBAL_DECAY, TABLES, fixed_gradient, train
from torch_tbe import PoolingMode, SparseType, TableBatchedEmbeddingBags, pack_bags

FEATURES = [[[1, 5, 1], [], [6]], [[0], [3, 2], [6, 6]], [[4], [1], [2, 0]]]


def output_of(bags):
    outputs = []
    for bag, feature in zip(bags, FEATURES, strict=True):
        indices, offsets = pack_bags([feature], DEVICE)
        outputs.append(bag(indices, offsets[:-1]))
    return torch.cat(outputs, dim=1)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_converted_bags_give_the_same_output_and_sgd_step(mode):
    first, second = (nn.EmbeddingBag(*table, mode=mode, device=DEVICE) for table in TABLES)
    bags = nn.ModuleList([first, second, first])
    module = TableBatchedEmbeddingBags.from_embedding_bags(bags, learning_rate=0.5)
    assert module.feature_table_map == [0, 1, 0]

    ours, theirs = module(*pack_bags(FEATURES, DEVICE)), output_of(bags)
    assert_close(ours, theirs)
    for output in (ours, theirs):
        output.backward(fixed_gradient(*output.shape).to(output))
    torch.optim.SGD(bags.parameters(), lr=0.5).step()
    for actual, bag in zip(snapshot(module), (first, second), strict=True):
        assert_close(actual, bag.weight)


def test_precision_and_frozen_bags_carry_over():
    weights = [torch.randn(table).bfloat16() for table in TABLES]
    bags = [nn.EmbeddingBag.from_pretrained(w, freeze=i == 1) for i, w in enumerate(weights)]
    module = TableBatchedEmbeddingBags.from_embedding_bags(bags)
    assert (module.frozen_tables, module.output_dtype) == ([1], SparseType.BF16)
    assert_same_bits(snapshot(module), weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding_idx": 0}, "padding_idx=0"),
        ({"max_norm": 1.0}, "max_norm=1.0"),
        ({"scale_grad_by_freq": True}, "scale_grad_by_freq=True"),
        ({"mode": "max"}, 'mode="max"'),
        ({"mode": "sum"}, "mode sum, but bags[0] has mean"),
        ({"dtype": torch.float16}, "dtype torch.float16"),
    ],
)
def test_a_bag_that_cannot_be_matched_is_refused_by_name(options, message):
    bags = [nn.EmbeddingBag(3, 2), nn.EmbeddingBag(3, 2, **options)]
    with pytest.raises(ValueError, match=re.escape(f"bags[1] has {message}")):
        TableBatchedEmbeddingBags.from_embedding_bags(bags)


@pytest.mark.parametrize("pooling_mode", [PoolingMode.SUM, PoolingMode.MEAN])
def test_bags_for_serving_hold_the_decay_that_is_owed(pooling_mode):
    options = {"feature_table_map": [0, 1, 0], "pooling_mode": pooling_mode, **GLOBAL_DECAY}
    module = train(make_module(TABLES, **options), range(6), rows=[12, 7, 12])
    before = snapshot(module)
    bags = module.to_embedding_bags()
    assert bags[0] is bags[2]
    assert_close(output_of(bags), module(*pack_bags(FEATURES, DEVICE)))
    bags[0].weight.zero_()
    assert_same_bits(snapshot(module), before)


def test_a_sequence_has_no_bags():
    with pytest.raises(ValueError, match="pooling_mode NONE"):
        make_module([(3, 2)], pooling_mode=PoolingMode.NONE).to_embedding_bags()


@pytest.mark.parametrize(
    ("feature", "indices", "offsets"),
    [
        ([[4, 2], [], [7]], [4, 2, 7], [0, 2, 2, 3]),
        ([4, [2, 7], torch.tensor([1])], [4, 2, 7, 1], [0, 1, 3, 4]),
        (torch.tensor([4, 2], dtype=torch.int32), [4, 2], [0, 1, 2]),
        (torch.tensor([[4, -1], [-1, -1], [2, 7]]), [4, 2, 7], [0, 1, 1, 3]),
        ([[], []], [], [0, 0, 0]),
        ([], [], [0]),
    ],
    ids=["lists", "mixed", "single ids", "filled matrix", "empty bags", "no bags"],
)
def test_pack_bags_takes_a_feature_in_any_form(feature, indices, offsets):
    expected = [torch.tensor(values, dtype=torch.int64) for values in (indices, offsets)]
    assert_same_bits(pack_bags([feature]), expected)


def test_pack_bags_drops_padding_from_a_bag_but_keeps_a_single_id():
    padded = [[1, -1, 2], [-1, -1, -1], [3, -1, -1]]
    for feature in padded, torch.tensor(padded), list(torch.tensor(padded)):
        assert [each.tolist() for each in pack_bags([feature])] == [[1, 2, 3], [0, 2, 2, 3]]
    for feature in [4, -1], torch.tensor([4, -1]):
        assert [each.tolist() for each in pack_bags([feature])] == [[4, -1], [0, 1, 2]]


def test_pack_bags_needs_to_be_told_of_a_variable_batch_size():
    features = [[[1, 2]], [3, 4, 5]]
    with pytest.raises(ValueError, match=r"\[1, 3\] bags"):
        pack_bags(features)
    indices, offsets = pack_bags(features, variable_batch_size=True)
    assert (indices.tolist(), offsets.tolist()) == ([1, 2, 3, 4, 5], [0, 2, 3, 4, 5])


@pytest.mark.parametrize(
    "feature",
    [[[1.5]], [[[1]]], [["7"]], [None], [[1, [2]]], torch.ones(1), torch.tensor(1)],
    ids=str,
)
def test_pack_bags_names_a_feature_that_it_cannot_read(feature):
    with pytest.raises(ValueError, match=r"^feature 1 "):
        pack_bags([[0], feature])
