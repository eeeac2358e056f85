"""Stored tables: their first values, their lazy views, and the module's arguments."""

import copy
import hashlib

import pytest
import torch

from support.batches import batch_of
from support.harness import DEVICE, DTYPES, PRECISIONS, assert_same_bits, run_step
from support.lockstep import ADAM_WITH_DECAY, fixed_gradient, train
from support.stored import (
    ROWS,
    assert_same_contents,
    contents,
    existing_ids,
    make_stored,
    make_twin,
)
from torch_tbe import ComputeDevice, EmbeddingLocation, OptimType
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

MOST_ROWS = 2**63 - 1
RAW_IDS = [0, 2**32, 2**63 - 2, 0x5DEECE66D1234567]


@pytest.fixture(params=["disk", "memory"])
def place(request, tmp_path):
    return tmp_path / "store" if request.param == "disk" else None


def first_value(seed, table, id, column, lower, upper):
    """The formula of docs/formats.md."""

    def mix(key, value):
        bits = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    key = int.from_bytes(hashlib.sha256(f"{seed}/{table}".encode()).digest()[:8], "little")
    return lower + (upper - lower) * (mix(mix(key, id), column) >> 40) / 2**24


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("names", [None, ["user", "item"]])
def test_first_values_follow_the_formula(precision, names):
    module = make_stored(
        tables=[(5, 2), (MOST_ROWS, 3)],
        ssd_init_seed=7,
        weights_precision=precision,
        table_names=names,
    )
    table = 1 if names is None else "item"
    values = [[first_value(7, table, id, column, -1, 1) for column in range(3)] for id in RAW_IDS]
    expected = torch.tensor(values).to(DTYPES[precision])
    assert_same_bits([module.split_embedding_weights()[1][RAW_IDS]], [expected])
    output = module(**batch_of([[]] * 4 + [[id] for id in RAW_IDS]).arguments(DEVICE))
    assert torch.equal(output[:, 2:].cpu(), expected.float())


def test_first_values_are_uniform_and_unrelated():
    first, second = (v[:] for v in make_stored(tables=[(4000, 16)] * 2).split_embedding_weights())
    counts = first.histc(16, -1, 1)
    assert counts.sum() == 64000
    assert (counts - 4000).abs().max() < 5 * 4000**0.5
    columns = torch.cat([first[1:], first[:-1], second[1:]], dim=1)
    assert (columns.T.corrcoef() - torch.eye(48)).abs().max() < 5 / 4000**0.5


def test_raw_ids_train_as_small_ones_do(place):
    module, twin = make_stored(place, [(MOST_ROWS, 4)], cache_bytes=0), make_twin([(4, 4)])
    weights = module.split_embedding_weights()[0]
    twin.split_embedding_weights()[0].copy_(weights[RAW_IDS])
    for bags in ([[0, 1], [2]], [[3, 2, 2], []], [[1], [0]]):
        run_step(module, batch_of([[RAW_IDS[i] for i in bag] for bag in bags]), fixed_gradient)
        run_step(twin, batch_of(bags), fixed_gradient)
    assert_same_bits(
        [weights[RAW_IDS], module.split_optimizer_states()[0][0][RAW_IDS]], contents(twin)
    )
    assert existing_ids(module) == sorted(RAW_IDS)


def test_only_training_and_writing_create_rows(place):
    module = make_stored(place, [(100, 4)])

    def look_up(id):
        return module(**batch_of([[id]]).arguments(DEVICE))

    with torch.no_grad():
        assert torch.equal(look_up(1).cpu(), module.split_embedding_weights()[0][1:2])
    module.eval()
    look_up(2)
    module.train().freeze()
    look_up(3)
    module.unfreeze()
    module.prefetch(torch.tensor([4], device=DEVICE), torch.tensor([0, 1], device=DEVICE))
    assert existing_ids(module) == []
    look_up(5)
    module.split_optimizer_states()[0][0][6] = 1
    assert existing_ids(module) == [5, 6]


INDICES = [
    7,
    slice(None),
    slice(-20, None, 3),
    slice(5, 5),
    [],
    [9, 2, 11],
    torch.tensor([[1, 2], [3, 299]], dtype=torch.int32),
    ...,
]


@pytest.mark.parametrize("index", [*INDICES, (4, 2), (slice(2, 9), slice(1, 3))], ids=str)
def test_a_view_is_read_and_written_like_a_tensor(place, index):
    modules = make_stored(place, **ADAM_WITH_DECAY), make_twin(**ADAM_WITH_DECAY)
    for module in modules:
        train(module, range(8), ROWS)
    views = [[m.split_embedding_weights()[0], *m.split_optimizer_states()[0]] for m in modules]
    for lazy, tensor in zip(*views, strict=True):
        assert (lazy.shape, lazy.dtype) == (tensor.shape, tensor.dtype)
        if isinstance(index, tuple) and tensor.dim() == 1:
            continue
        assert_same_bits([lazy[index]], [tensor[index]])
        values = torch.randint(1, 8, tensor[index].shape).to(tensor)
        lazy[index] = tensor[index] = values
    for module in modules:
        train(module, range(8), ROWS)
    assert_same_contents(*modules)


def test_views_cross_their_chunks(place):
    module = make_stored(place, [(1500, 8192)])
    view, values = module.split_embedding_weights()[0], torch.rand(1200, 8192)
    view[100:1300] = values
    assert torch.equal(view.narrow(0, 100, 1200), values)
    chunks = list(view.items())
    assert len(chunks) == 3
    ids, rows = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    assert torch.equal(rows[ids.argsort()], values)


@pytest.mark.parametrize(
    ("index", "left"),
    [([5, 9, 8], [3, 2**62]), (slice(4, None, 4), [3, 5, 9]), (slice(None), []), (..., [])],
)
def test_deleted_rows_start_anew(place, index, left):
    tables, ids = [(MOST_ROWS, 4), (20, 4)], [3, 5, 8, 9, 2**62]
    module, fresh = make_stored(place, tables, cache_sets=1), make_stored(tables=tables)
    run_step(module, batch_of([ids[:3], [5]]))
    module.flush()
    run_step(module, batch_of([ids[2:], []]))
    del module.split_embedding_weights()[0][index]
    assert (existing_ids(module), existing_ids(module, 1)) == (left, [5])
    gone = [id for id in ids if id not in left]
    outputs = [each.eval()(**batch_of([gone, []]).arguments(DEVICE)) for each in (module, fresh)]
    assert torch.equal(*outputs)
    assert not module.split_optimizer_states()[0][0][gone].any()


@pytest.mark.parametrize(
    ("index", "values", "error", "message"),
    [
        (300, 0, IndexError, r"id 300 is outside the range \[0, 300\) of table 0"),
        ([1, -1], 0, IndexError, "id -1 at position 1"),
        ([1.0], 0, IndexError, "must be int32 or int64"),
        (torch.tensor([True]), 0, IndexError, "must be int32 or int64"),
        (([1, 2], [0, 1]), 0, IndexError, "allowed are an integer and a slice"),
        ((1, 2, 3), 0, IndexError, "too many indices"),
        (slice(None, None, -1), 0, IndexError, "must be positive"),
        ([1, 2], torch.ones(3, 8), ValueError, r"shape \[3, 8\], but .* \[2, 8\]"),
    ],
)
def test_a_bad_write_changes_nothing(index, values, error, message):
    module = make_stored()
    with pytest.raises(error, match=message):
        module.split_embedding_weights()[0][index] = values
    assert existing_ids(module) == []


def test_a_huge_table_is_never_loaded_by_accident():
    view = make_stored(tables=[(MOST_ROWS, 4)]).split_embedding_weights()[0]
    assert (len(view), view[-2:].shape) == (MOST_ROWS, (2, 4))
    with pytest.raises(torch.OutOfMemoryError, match="TiB"):
        view.full_tensor()
    with pytest.raises(TypeError, match="ids"):
        list(view)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embedding_specs": [(2**63, 4)]}, "number of rows of table 0"),
        ({"embedding_specs": [(3, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)]}, "(rows, dim)"),
        ({"optimizer": OptimType.NONE}, "optimizer NONE is not supported"),
        ({"cache_bytes": 5, "cache_sets": 5}, "both cache_bytes and cache_sets"),
        ({"cache_bytes": -1}, "cache_bytes is -1"),
        ({"backend_type": BackendType.PS}, "backend_type PS is not supported"),
        ({"ssd_storage_directory": None}, "ssd_storage_directory is None"),
        ({"ssd_storage_directory": "a,b"}, "list of directories"),
        ({"ssd_uniform_init_lower": 1}, "ssd_uniform_init_lower is 1"),
        ({"ssd_uniform_init_upper": float("nan")}, "ssd_uniform_init_upper is nan"),
        ({"ssd_rate_limit_mbps": 10}, "ssd_rate_limit_mbps is not supported"),
        ({"table_names": ["a", "a"]}, "distinct"),
        ({"device": "meta"}, "cannot be on meta"),
        ({"lower_bound": 0.5}, "unknown option 'lower_bound'"),
        ({"learning_rte": 0.1}, "learning_rte"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_stored(arguments, message, tmp_path):
    good = {"embedding_specs": [(3, 4)] * 2, "ssd_storage_directory": tmp_path / "store"}
    with pytest.raises(ValueError, match=message):
        SSDTableBatchedEmbeddingBags(**good | arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.host
def test_fbgemms_positional_arguments_and_hints(tmp_path):
    module = SSDTableBatchedEmbeddingBags(
        [(1000, 4)], [0, 0], 2, str(tmp_path), ssd_rocksdb_shards=4, ssd_rate_limit_mbps=0
    )
    assert (module.total_D, module.cache_stats().capacity) == (8, 64)
    assert module.optimizer == OptimType.EXACT_ROWWISE_ADAGRAD
    assert f"stored in {tmp_path}" in repr(module)


def test_a_directory_for_a_store_in_memory_is_refused(tmp_path):
    with pytest.raises(ValueError, match="ssd_storage_directory is given, but backend_type DRAM"):
        SSDTableBatchedEmbeddingBags([(3, 4)], None, 1, tmp_path, backend_type=BackendType.DRAM)


def test_stored_tables_cannot_be_copied():
    with pytest.raises(TypeError, match="use snapshot"):
        copy.deepcopy(make_stored())
