"""Our own module on TorchRec's KeyedJaggedTensor."""

import pytest
import torch

from support.batches import uniform
from support.harness import CheckedModule, assert_close
from support.kinds import KINDS, make_kind
from torch_tbe import pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, Table

TABLES = [(9, 4), (20, 6)]


def keyed_jagged(batch, keys):
    from torchrec import KeyedJaggedTensor  # slow, so not while tests are collected

    return KeyedJaggedTensor(
        keys,
        batch.indices,
        batch.per_sample_weights,
        batch.offsets.diff(),
        stride_per_key_per_rank=batch.batch_size_per_feature_per_rank,
    )


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("batch_size", [5, [[2, 0], [1, 3], [4, 1]]], ids=["fixed", "variable"])
def test_a_keyed_jagged_tensor_trains_as_the_reference(batch_size, weighted):
    checked = CheckedModule(TABLES, feature_table_map=[1, 0, 1])
    batch = checked.random_batch(batch_size=batch_size, weighted=weighted)
    output = checked.module(keyed_jagged(batch, ["item", "user", "history"]))
    expected = checked.reference.forward(**batch.arguments())
    assert_close(output, expected.output)

    gradient = uniform(*output.shape)
    output.backward(gradient)
    checked.reference.backward(expected, gradient)
    checked.check_tables()


def test_keys_in_another_order_than_the_tables_are_refused():
    checked = CheckedModule(TABLES, table_names=["user", "item"])
    with pytest.raises(ValueError, match=r"features are in the order \['user', 'item'\]"):
        checked.module(keyed_jagged(checked.random_batch(), ["item", "user"]))


def test_a_key_that_names_a_table_reads_no_other():
    checked = CheckedModule(TABLES, table_names=["user", "item"])
    with pytest.raises(ValueError, match="key 'item' at position 0 would read table 'user'"):
        checked.module(keyed_jagged(checked.random_batch(), ["item", "user_id"]))


@pytest.mark.parametrize("kind", [*KINDS, "sharded"])
def test_a_deduplicated_batch_trains_as_the_whole_one(kind, tmp_path):
    from torchrec import KeyedJaggedTensor

    def make(name):
        torch.manual_seed(0)
        if kind == "sharded":
            return ShardedEmbeddingBags([Table("user", *TABLES[0]), Table("item", *TABLES[1])])
        return make_kind(kind, TABLES, tmp_path / name)

    deduplicated = KeyedJaggedTensor(
        ["user", "item"],
        torch.tensor([5, 6, 7, 1, 2, 3]),
        lengths=torch.tensor([1, 2, 1, 1, 1]),
        stride_per_key_per_rank=[[2], [3]],
        inverse_indices=(["item", "user"], torch.tensor([[2, 1, 0], [0, 1, 0]])),
    )
    whole = pack_bags([[[5], [6, 7], [5]], [3, 2, 1]])
    first, second = make("first"), make("second")
    for _ in range(2):
        outputs = first(deduplicated), second(*whole)
        assert_close(*outputs)
        torch.autograd.backward(outputs, [uniform(3, 10)] * 2)
