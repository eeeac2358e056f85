"""EmbeddingTables reads features in every form, and gives what plain torch does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.harness import DEVICE, OP_ERRORS
from support.twins import (
    ADAGRAD,
    STORAGES,
    ShopTwin,
    assert_same_run,
    first_rows,
    rows_of,
    shop_batch,
    shop_loss,
    shop_tables,
    train_with_scaler,
    with_first_rows,
)
from torch_tbe import BoundsCheckMode, EmbeddingLocation, EmbeddingTables, OptimType, Table
from torch_tbe.ssd import BackendType

BAGS = [[5, 3, 7], [], [3], [8, 8, 89, 0]]


def shop(storage="in memory", **options):
    return with_first_rows(EmbeddingTables(shop_tables(**STORAGES[storage]), **ADAGRAD | options))


def adagrad(twin):
    return torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=0.01)


@pytest.mark.kernels
@pytest.mark.parametrize("storage", STORAGES)
def test_a_scaler_accumulation_clipping_and_an_overflow(storage):
    tables, twin = shop(storage, device=DEVICE), ShopTwin().to(DEVICE)

    def run(model, optimizer):
        def loss_of(seed, overflows):
            batch = {key: ids.to(DEVICE) for key, ids in shop_batch(seed).items()}
            return shop_loss(model(batch)) * (torch.inf if overflows else 1)

        return train_with_scaler(model, optimizer, loss_of)

    assert_same_run(run(tables, tables.fused_optimizer), run(twin, adagrad(twin)))
    assert_close(rows_of(tables), [twin.user.detach(), twin.item.detach()])


@pytest.mark.kernels
@pytest.mark.parametrize("update_on", ["step", "backward"])
@pytest.mark.parametrize("storage", STORAGES)
def test_any_subsets_in_one_pass_make_one_update(storage, update_on):
    tables, twin = shop(storage, update_on=update_on), ShopTwin()
    for model, optimizer in (tables, tables.fused_optimizer), (twin, adagrad(twin)):
        for seed in range(3):
            batches = shop_batch(seed, 4, ["seen", "user"]), shop_batch(seed + 9, 7, ["tags"])
            sum(shop_loss(model(batch)) for batch in batches).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(rows_of(tables), [twin.user.detach(), twin.item.detach()])


def jagged_tensor(bags, dtype):
    from torchrec import JaggedTensor

    values = torch.tensor([each for bag in bags for each in bag], dtype=dtype)
    return JaggedTensor(values, lengths=torch.tensor(list(map(len, bags)), dtype=torch.int32))


def tensors(bags, dtype):
    return [torch.tensor(bag, dtype=dtype) for bag in bags]


RAGGED = {
    "lists": lambda bags, dtype: bags,
    "tensors": tensors,
    "arrays": lambda bags, dtype: [np.array(bag) for bag in bags],
    "jagged": lambda *given: torch.nested.nested_tensor(tensors(*given), layout=torch.jagged),
    "strided": lambda *given: torch.nested.nested_tensor(tensors(*given)),
    "TorchRec": jagged_tensor,
}


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("form", [form for form in RAGGED if form != "TorchRec"])
def test_ragged_bags_with_weights(form):
    check_ragged(form)


@pytest.mark.host
def test_torchrecs_jagged_tensors():
    from torchrec import KeyedJaggedTensor

    check_ragged("TorchRec")
    weights, lengths = torch.tensor([2.0, 3.0, 4.0]), torch.tensor([1, 0, 1, 1])
    keyed = KeyedJaggedTensor(["bought", "user"], torch.tensor([5, 6, 7]), weights, lengths)
    expected = [first_rows("user")[6:8] * weights[1:, None], first_rows("item")[5] * 2]
    assert_close([shop()(keyed)["user"], shop()(keyed)["bought"][0]], expected)


def check_ragged(form):
    factors = [[0.5 + n for n in range(len(bag))] for bag in BAGS]
    ids, weights = RAGGED[form](BAGS, torch.int32), RAGGED[form](factors, torch.float32)
    keys = "liked", "seen", "bought"
    outputs = shop()(dict.fromkeys(keys, ids), dict.fromkeys(keys, weights))
    item = first_rows("item", 3)
    rows = [item[bag] * torch.tensor(own)[:, None] for bag, own in zip(BAGS, factors, strict=True)]
    sums = torch.stack([each.sum(0) for each in rows])
    assert_close(outputs["bought"], sums)
    assert_close(outputs["liked"], sums / torch.tensor([2, 1, 1, 4])[:, None])
    assert_close(list(outputs["seen"].unbind()), rows)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(), (0,), (5,), (5, 0), (2, 3), (2, 3, 4), (70, 40)])
@pytest.mark.parametrize("form", [torch.Tensor.int, torch.Tensor.byte, torch.Tensor.numpy])
def test_dense_ids_of_any_shape(shape, form):
    ids, item = torch.randint(6, shape[::-1]), first_rows("item", 3)
    ids = ids.permute(list(range(len(shape)))[::-1])
    outputs = shop()({"seen": form(ids), "liked": form(ids)})
    assert torch.equal(outputs["seen"], item[ids])
    if ids.dim() < 2:
        assert torch.equal(outputs["liked"], item[ids])
    else:
        count = (ids != 3).sum(-1, keepdim=True).clamp(min=1)
        assert_close(outputs["liked"], item[ids].sum(-2) / count)


@pytest.mark.kernels
def test_weights_get_their_gradient():
    ids, item = shop_batch(0)["liked"], first_rows("item", 3)
    ours, theirs = (torch.full(ids.shape, 0.5, requires_grad=True) for _ in range(2))
    shop()({"liked": ids, "user": [1]}, {"liked": ours})["liked"].square().sum().backward()
    count = (ids != 3).sum(1, keepdim=True).clamp(min=1)
    ((item[ids] * theirs[..., None]).sum(1) / count).square().sum().backward()
    assert_close(ours.grad, theirs.grad)


def test_padding_reads_zeros_whatever_its_row_holds_and_never_changes():
    tables = EmbeddingTables([Table("t", 5, 4, padding_idx=-1)], OptimType.ADAM)
    with torch.no_grad():
        assert not tables.weight("t")[4].any()
        tables.weight("t")[4] = 7
    output = tables({"t": [4, 1]})["t"]
    output.sum().backward()
    tables.fused_optimizer.step()
    assert not output[0].any()
    assert tables.weight("t")[4].tolist() == [7] * 4


@pytest.mark.parametrize("keys", [["user", "liked"], ["user", "liked", "seen", "bought", "tags"]])
@pytest.mark.parametrize("storage", ["in memory", "stored"])
def test_concatenated_outputs_are_in_the_modules_order(keys, storage):
    batch = shop_batch(0, keys=keys[::-1])
    batch |= {"seen": batch["seen"][:, 0]} if "seen" in batch else {}
    expected = torch.cat(list(ShopTwin()(batch).values()), 1)
    assert_close(shop(storage)(batch, concatenate=True), expected)


def test_outputs_are_contiguous_and_may_be_changed_in_place():
    tables, twin = shop(), ShopTwin()
    for model, optimizer in (tables, tables.fused_optimizer), (twin, adagrad(twin)):
        outputs = model(shop_batch(0))
        assert all(each.is_contiguous() for each in outputs.values())
        outputs["seen"] *= 3
        outputs["user"] += 1
        shop_loss(outputs).backward()
        optimizer.step()
    assert_close(rows_of(tables), [twin.user.detach(), twin.item.detach()])


def nested(values, offsets):
    return torch.nested.nested_tensor_from_jagged(torch.tensor(values), torch.tensor(offsets))


@pytest.mark.parametrize("storage", ["in memory", "stored"])
@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ({"user": [1], "liked": [[1, 2], [90, 4]]}, {}, r"id 90 at position \[1, 0\] of .*'liked'"),
        ({"user": [1, -1]}, {}, r"id -1 at .* \[0, 40\) of table 'user'"),
        ({"seen": [-1]}, {}, "id -1 at"),
        ({"tags": [50]}, {}, "feature 'tags' .* table 'user'"),
        ({"usr": [1]}, {}, "no table has a feature 'usr'; the features are"),
        ({"user": [1.5]}, {}, "feature 'user' has ids of type"),
        ({"user": "12"}, {}, "feature 'user' is a str"),
        ({"user": [2**70]}, {}, "feature 'user' is a list"),
        ({"liked": [[[1]], []]}, {}, "nested too deeply"),
        ({"user": torch.ones(1, dtype=torch.long, device="meta")}, {}, "'user' is on meta"),
        ({"liked": nested([1, 2, 3], [0, 1, 2]), "bought": [1]}, {}, "offsets of feature 'liked'"),
        ({"user": [1], "liked": nested([1, 2, 3], [1, 3])}, {}, "offsets of feature 'liked'"),
        ({"liked": nested([1, 2, 3], [0, 2, 1, 3])}, {}, "offsets of feature 'liked'"),
        ({"user": [1]}, {"weights": {"liked": [1.0]}}, "weights has 'liked'"),
        ({"user": [1]}, {"weights": {"user": [1.0, 2.0]}}, r"have shape \[2\]"),
        ({"liked": [[1], []]}, {"weights": {"liked": [[], [1.0]]}}, "other bags"),
        ({"user": [1], "liked": [1, 2]}, {"concatenate": True}, "differ only in dim"),
    ],
)
def test_bad_input_is_named(storage, features, options, message):
    with pytest.raises(ValueError, match=message):
        shop(storage)(features, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("features", "message"),
    [({"user": [-1]}, " -1 "), ({"bought": nested([1, 2, 3], [0, 1, 2]), "tags": [1]}, "offset")],
)
def test_a_bad_batch_raises_on_every_back_end_and_trains_nothing(features, message):
    tables = shop()

    def train():
        shop_loss(tables(features)).backward()
        tables.fused_optimizer.step()
        tables.state_dict()

    with pytest.raises(OP_ERRORS, match=message):
        train()
    assert_close(rows_of(tables), [first_rows("user"), first_rows("item", 3)], rtol=0, atol=0)


def test_a_warning_mode_repairs_and_counts():
    tables = shop(bounds_check_mode=BoundsCheckMode.WARNING)
    with pytest.warns(UserWarning, match="index -1 "):
        assert torch.equal(tables({"user": [-1]})["user"], first_rows("user")[:1])
    assert tables.bounds_check_warning.item() == 1


def test_each_table_has_its_own_rule_rate_and_storage(tmp_path):
    own = [
        Table("user", 40, 8, optimizer=OptimType.EXACT_SGD, learning_rate=0.5),
        Table("item", 90, 12, {"seen": "none"}, padding_idx=3, storage=tmp_path / "a, b"),
    ]
    tables = EmbeddingTables(own, OptimType.EXACT_ADAGRAD, 0.1, cache_sets=4)
    twin, batch = ShopTwin(), shop_batch(0, keys=["user", "seen"])
    (shop_loss(with_first_rows(tables)(batch)) + shop_loss(twin(batch))).backward()
    tables.fused_optimizer.step()
    torch.optim.SGD([twin.user], lr=0.5).step()
    torch.optim.Adagrad([twin.item], lr=0.1, eps=1e-8).step()
    tables.close()
    reopened = EmbeddingTables(own, OptimType.EXACT_ADAGRAD, 0.1, cache_sets=4)
    assert_close(tables.weight("user").detach(), twin.user.detach())
    assert_close(rows_of(reopened)[1], twin.item.detach())


def test_rows_start_random_by_torchs_seed_or_from_an_initializer():
    def rows(seed, **fields):
        torch.manual_seed(seed)
        return EmbeddingTables([Table("t", 400, 100, **fields)]).weight("t").detach()

    assert torch.equal(rows(1), rows(1))
    assert not torch.equal(rows(1), rows(2))
    assert 0.049 < rows(1).abs().max() <= 0.05
    xavier = {"initializer": nn.init.xavier_normal_}
    assert rows(1, **xavier).std() == pytest.approx((2 / 500) ** 0.5, rel=0.02)
    assert not torch.equal(rows(1, **xavier), rows(2, **xavier))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"features": {"a": "max"}}, {}, "pooling of 'a' of table 't' is 'max'"),
        ({"features": {"a": "sum"}, "pooling": "mean"}, {}, "would have no effect"),
        ({"features": ["a", "a"]}, {}, "2 features are named 'a' in table 't'"),
        ({"padding_idx": 5}, {}, "padding_idx of table 't' is 5"),
        ({"initializer": lambda rows: rows + 1}, {}, "in place"),
        ({"initializer": nn.init.ones_, "weight_init_max": 1}, {}, "beside weight_init"),
        ({"initializer": nn.init.ones_, "storage": BackendType.DRAM}, {}, "initializer is not"),
        ({"storage": 3}, {}, "storage of table 't' is 3"),
        ({"learning_rate": 1, "fused_params": {"learning_rate": 2}}, {}, "given twice"),
        ({"storage": EmbeddingLocation.MANAGED}, {"cache_sets": 2}, "cache_sets is for"),
        ({}, {"optimizer": OptimType.NONE, "update_on": "backward"}, "optimizer NONE"),
        ({}, {"lr": 0.1}, "unknown option 'lr'"),
        ({}, {"device": "meta"}, "device is meta"),
    ],
)
def test_bad_tables_and_options_are_refused(fields, options, message):
    with pytest.raises(ValueError, match=message):
        EmbeddingTables([Table("t", 5, 4, **fields)], **options)


def test_ragged_sequences_of_equal_lengths_are_concatenated():
    tables = EmbeddingTables([Table(name, 90, 2, pooling="none") for name in "ab"])
    output = tables({"a": BAGS, "b": BAGS}, concatenate=True)
    rows = torch.cat([tables.weight("a"), tables.weight("b")], 1)
    assert_close(list(output.unbind()), [rows[bag] for bag in BAGS])


@pytest.mark.parametrize("bags", [[[1, 2], [3]], [[1, 2], [3, 0]]], ids=["ragged", "even"])
@pytest.mark.parametrize("form", ["tensors", "scalars", "nested"])
def test_weights_keep_their_gradient_in_lists_and_nested_tensors(bags, form):
    tables = EmbeddingTables([Table("t", 4, 2)])
    tables.load_pretrained("t", torch.arange(8.0).view(4, 2))
    leaves = [torch.ones(len(bag), requires_grad=True) for bag in bags]
    ids, weights = bags, [list(each) for each in leaves] if form == "scalars" else leaves
    if form == "nested":
        ids = torch.nested.nested_tensor(list(map(torch.tensor, bags)))
        weights = torch.nested.as_nested_tensor(leaves)
    tables({"t": ids}, {"t": weights})["t"].sum().backward()
    assert [each.grad.tolist() for each in leaves] == [[4 * id + 1 for id in bag] for bag in bags]
