"""A served copy is called as its source is, and has the habits of a module."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrec import KeyedJaggedTensor

from support.kinds import KINDS, make_kind
from support.lockstep import GLOBAL_DECAY
from support.serving import DTYPES, MIXED, assert_same, batch_of, train, trainer, unpack
from torch_tbe import (
    EmbeddingTables,
    OptimType,
    SparseType,
    Table,
    TableBatchedEmbeddingBags,
    pack_bags,
    serving,
)


@pytest.mark.parametrize("decay", [{}, GLOBAL_DECAY], ids=["plain", "global decay"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_storage_gives_what_eval_mode_reads(kind, decay, tmp_path):
    module = make_kind(kind, [(90, 8), (70, 5)], tmp_path, **decay)
    for _ in range(4):
        module(*pack_bags([torch.randint(70, [9, 2])] * 2)).sum().backward()
    served, batch = module.for_inference("fp32"), pack_bags([torch.arange(70)] * 2)
    expected = module.eval()(*batch).detach()
    assert_close(served(*batch), expected)
    assert not list(served.parameters())
    module.train()(*batch).sum().backward()
    assert_close(served(*batch), expected)


def test_unfused_tables_are_served_too():
    module = TableBatchedEmbeddingBags([(9, 4)], optimizer=OptimType.NONE)
    module.init_embedding_weights_uniform(-1, 1)
    assert torch.equal(module.for_inference()(*pack_bags([[3]])), module(*pack_bags([[3]])))


def test_features_go_by_name_in_every_form():
    tables = train(trainer(), range(3)).eval()
    served, batch = tables.for_inference(), batch_of(2)
    ragged = {"liked": [[3, 0, 9], []], "url": [[-1], []], "user": [1, 2]}
    weights = {"liked": [[0.5, 2.0, 3.0], []]}
    for arguments in [batch], [ragged], [ragged, weights], [{"seen": [4]}], [{}]:
        assert_close(served(*arguments), tables(*arguments))
    for features in ragged, ragged | {"seen": [5, 0]}:
        assert_close(served(features, concatenate=True), tables(features, concatenate=True))
    nested = [module({"seen": [[1, 2], [3]]})["seen"].unbind() for module in (served, tables)]
    assert_close(*nested)
    assert_close(served.lookup("item", [[0, 7]]), tables.lookup("item", [[0, 7]]))
    assert served.feature_names == tables.feature_names
    assert not served({"url": [12345]})["url"].any()


def test_a_ported_model_keeps_its_order():
    first, second = nn.EmbeddingBag(9, 4), nn.EmbeddingBag(9, 2)
    tables = EmbeddingTables.from_modules({"a": first, "b": second, "c": first})
    batch = {"a": [1], "b": [2], "c": [3]}
    assert_close(tables.for_inference()(batch, concatenate=True), tables(batch, concatenate=True))


def test_a_keyed_jagged_tensor():
    batch = KeyedJaggedTensor(
        ["a", "b"], torch.tensor([1, 2, 3]), lengths=torch.tensor([2, 0, 0, 1])
    )
    flat = TableBatchedEmbeddingBags([(9, 4), (9, 2)])
    flat.init_embedding_weights_uniform(-1, 1)
    for module in flat, EmbeddingTables([Table("a", 9, 4), Table("b", 9, 2)]):
        assert_close(module.for_inference()(batch), module(batch))


def test_bad_input_is_explained_by_name():
    served = trainer().for_inference("int8")
    with pytest.raises(ValueError, match=r"id 300 at position \[1\] of feature 'user' is outside"):
        served({"user": [1, 300]})
    with pytest.raises(ValueError, match="no table has a feature 'usr'"):
        served({"usr": [1]})
    with pytest.raises(ValueError, match="no table is named 'usr'"):
        served.lookup("usr", [1])


def test_the_dtype_may_go_by_table():
    tables = trainer(weights_precision=torch.bfloat16)
    rows = tables.for_inference({"user": SparseType.INT4, "url": torch.float32}).packed_rows()
    assert {name: each.shape[1] for name, each in rows.items()} == {
        "user": 10,
        "item": 14,
        "url": 80,
    }
    for dtype, message in [
        ("fp8", "dtype is 'fp8'; allowed are 'fp32', .*'int2'"),
        (["int8"], "dtype is"),
        ({"item": 8}, "the dtype of table 'item' is 8"),
        ({"liked": "int8"}, "no table is named 'liked'"),
    ]:
        with pytest.raises(ValueError, match=message):
            tables.for_inference(dtype)
    with pytest.raises(ValueError, match="on meta"):
        TableBatchedEmbeddingBags([(9, 4)], device="meta").for_inference()


def test_weight_expands_a_table_for_a_tied_layer():
    served = trainer().for_inference("int4")
    assert torch.equal(
        served.weight("item"), unpack(served.packed_rows()["item"], "int4", 7).float()
    )
    with pytest.raises(ValueError, match="table 'url' is stored"):
        served.weight("url")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_into_the_weights_of_ids_raises(is_compiled):
    served, weights = trainer().for_inference(), torch.ones(2, requires_grad=True)
    call = torch.compile(served, fullgraph=True, backend="aot_eager") if is_compiled else served
    output = call({"user": torch.tensor([1, 2])}, {"user": weights})["user"]
    assert torch.equal(output, served({"user": [1, 2]})["user"])
    with pytest.raises(RuntimeError, match="no gradient"):
        output.sum().backward()


def test_a_cast_changes_only_the_output(tmp_path):
    served = train(trainer(), range(2)).for_inference(MIXED)
    expected = served(batch_of(1))["url"].half()
    nn.Sequential(served).half()
    served.save(tmp_path / "half")
    for each in served, serving.load(tmp_path / "half"):
        assert torch.equal(each(batch_of(1))["url"], expected)
    with pytest.raises(ValueError, match="device is meta"):
        served.to("meta")


def test_copies_and_state_dicts_hold_the_rows_with_their_changes(tmp_path):
    tables = train(trainer(), range(2))
    served, other = tables.for_inference(MIXED), nn.Sequential(trainer().for_inference("int2"))
    train(tables, range(2, 6)).save_changes(tmp_path / "changes", served.version, MIXED)
    served.apply_changes(tmp_path / "changes")
    torch.save(nn.Sequential(served).state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in copy.deepcopy(served), pickle.loads(pickle.dumps(served)), other[0]:
        assert_same(each, tables.for_inference(MIXED))
        assert each.version == served.version


def test_a_state_dict_that_does_not_fit_changes_nothing():
    tables = trainer()
    served, damaged = tables.for_inference(), tables.for_inference("int2").state_dict()
    damaged["file"][-200] ^= 1
    other = EmbeddingTables([Table("user", 9, 4)]).for_inference().state_dict()
    for state, message in (damaged, "damaged"), (other, "another module"), ({}, "Missing"):
        with pytest.raises(RuntimeError, match=message):
            served.load_state_dict(state)
    assert_same(served, tables.for_inference())


def test_a_copy_that_was_made_in_inference_mode_serves_outside_it():
    tables = trainer()
    with torch.inference_mode():
        served = tables.for_inference()
    served.bounds_check_warning += 1
    assert_same(served, tables.for_inference())


def test_a_compiled_graph_follows_changes_without_being_compiled_again(tmp_path):
    tables, graphs = train(trainer(), range(2)), []
    served = tables.for_inference(MIXED)
    compiled = torch.compile(served, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for step in range(2, 5):
        train(tables, [step]).save_changes(tmp_path / "changes", served.version, MIXED)
        served.apply_changes(tmp_path / "changes")
        assert_close(compiled(batch_of(step)), tables.for_inference(MIXED)(batch_of(step)))
    assert len(graphs) == 1


def loaded_with_changes(folder):
    tables = train(trainer(), range(2))
    served = tables.for_inference(MIXED, path=folder / "tables")
    train(tables, range(2, 5)).save_changes(folder / "changes", served.version, MIXED)
    served.apply_changes(folder / "changes")
    return served


def export(served, **options):
    shapes = {
        "features": {
            key: [torch.export.Dim.DYNAMIC, *[None] * (ids.dim() - 1)]
            for key, ids in batch_of(0).items()
        }
    }
    return torch.export.export(served, (batch_of(0),), dynamic_shapes=shapes, **options)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_serves_any_batch_size(strict, tmp_path):
    served = loaded_with_changes(tmp_path)
    torch.export.save(export(served, strict=strict), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    assert_close(program(batch_of(4, bags=11)), served(batch_of(4, bags=11)), rtol=0, atol=0)


def test_aot_inductor(tmp_path):
    served = loaded_with_changes(tmp_path)
    path = torch._inductor.aoti_compile_and_package(
        export(served), package_path=f"{tmp_path}/model.pt2"
    )
    program = torch._inductor.aoti_load_package(path)
    assert_close(program(batch_of(4, bags=11)), served(batch_of(4, bags=11)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_topk_is_that_of_the_whole_product(dtype):
    served = EmbeddingTables([Table("item", 9000, 128, padding_idx=5)]).for_inference(dtype)
    rows = unpack(served.packed_rows()["item"], dtype, 128)
    queries = torch.cat([rows[5:6].float(), torch.randn(299, 128)]).view(3, 100, 128)
    scores = (queries.double() @ rows.T).index_fill(2, torch.tensor(5), -torch.inf)
    found = served.topk("item", queries, 10)
    assert_close(found.scores, scores.topk(10).values.float())
    assert_close(found.scores, scores.gather(2, found.ids).float())


def test_topk_sees_changes_and_no_deleted_row(tmp_path):
    served, query = loaded_with_changes(tmp_path), torch.randn(20)
    scores = unpack(served.packed_rows()["url"], "int8", 20) @ query.double()
    found = served.topk("url", query, 10**9)
    assert torch.equal(found.ids, served.row_ids()["url"][scores.argsort(descending=True)])
    assert -1 in found.ids
    assert sorted(served.topk("user", query[:12], 400).ids.tolist()) == list(range(300))
    assert served.topk("url", query, 0).ids.shape == (0,)
    assert served.topk("url", torch.empty(0, 20), 3).ids.shape == (0, 3)
    assert trainer().for_inference().topk("url", query, 3).ids.shape == (0,)
    with pytest.raises(ValueError, match=r"table 'item' needs floats of shape \[..., 7\]"):
        served.topk("item", query, 1)
