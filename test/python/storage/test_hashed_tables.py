"""Hashed tables: their ids, their bits beside a static table, their rules and their memory."""

import hashlib
import shutil

import numpy as np
import pytest
import torch

from support.harness import (
    FUSED_OPTIMIZERS,
    PRECISIONS,
    assert_same_bits,
    need_rocksdb,
    with_hyper_parameters,
)
from support.hashed import STORES, store_arguments
from torch_tbe import (
    EmbeddingLocation,
    EmbeddingTables,
    OptimType,
    Table,
    TableBatchedEmbeddingBags,
    WeightDecayMode,
    pack_bags,
)
from torch_tbe.distributed import (
    ShardedEmbeddingBags,
    load_checkpoint,
    load_unsharded,
    make_plan,
    save_checkpoint,
)
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

ONES = {"weight_init_min": 1, "weight_init_max": 1}


def flat(specs=((None, 2),), **options):
    """Rows start at 1, and lose their gradient in each step."""
    defaults = {"optimizer": OptimType.EXACT_SGD, "learning_rate": 1}
    defaults |= {"ssd_uniform_init_lower": 1, "ssd_uniform_init_upper": 1}
    if "ssd_storage_directory" not in options:
        defaults["backend_type"] = BackendType.DRAM
    return SSDTableBatchedEmbeddingBags(specs, **defaults | options)


def named(kind=EmbeddingTables, **fields):
    options = {"optimizer": OptimType.EXACT_SGD, "learning_rate": 1, "update_on": "step"}
    return kind([Table("t", None, 2, **ONES, **fields)], **options)


def train(module, *features):
    """Returns the first column of the output."""
    is_flat = isinstance(module, SSDTableBatchedEmbeddingBags)
    output = module(*pack_bags(features)) if is_flat else module({"t": features[0]})["t"]
    output.sum().backward()
    module.fused_optimizer.step()
    return output[..., 0].tolist()


def rows(module, table=0):
    items = module.split_embedding_weights()[table].items()
    return {
        i: row[0] for ids, own in items for i, row in zip(ids.tolist(), own.tolist(), strict=True)
    }


@pytest.fixture(params=["in memory", "one set", "on SSD"])
def store(request, tmp_path):
    return store_arguments(request.param, tmp_path)


# Ids.


def test_a_uint64_is_the_int64_with_its_bits_and_minus_one_is_padding_in_the_flat_call(store):
    module = flat(**store)
    ids = torch.tensor([2**64 - 2, 2**63, 2**64 - 1], dtype=torch.uint64)
    module(ids, torch.arange(4)).sum().backward()
    assert train(module, [[2**64 - 2, -1], [-(2**63)], -1]) == [0, 0, 0]
    assert rows(module) == {-2: -1, -(2**63): -1}
    assert module.counts(np.array([[2**63], [5]], dtype=np.uint64)).tolist() == [[2], [0]]
    assert module.counts([np.uint64(2**63)]).tolist() == [2]
    assert module.split_embedding_weights()[0][2**64 - 2].tolist() == [-1, -1]


@pytest.mark.parametrize("kind", [EmbeddingTables, ShardedEmbeddingBags])
def test_a_table_pads_only_by_its_padding_idx(kind):
    plain = named(kind)
    assert train(plain, [-1, 2**64 - 1, 0]) == [1, 1, 1]
    assert plain.hottest(5).tolist() == [-1, 0]
    assert plain.lookup("t", torch.tensor([2**64 - 1], dtype=torch.uint64)).tolist() == [[-1, -1]]
    for padding, other in (0, -1), (-1, 0), (-7, -1), (2**64 - 7, -1):
        padded = named(kind, padding_idx=padding, pooling="mean")
        assert train(padded, [[padding, other], [padding, padding]]) == [1, 0]
        assert (padded.hottest(5).tolist(), padded.num_rows()) == ([other], 1)


def test_the_flat_call_of_sharded_tables_takes_uint64_and_pads_by_minus_one():
    bags = named(ShardedEmbeddingBags)
    ids = torch.tensor([2**63 + 1, 2**64 - 1], dtype=torch.uint64)
    output = bags(ids, torch.arange(3))
    output.sum().backward()
    bags.fused_optimizer.step()
    assert (output.tolist(), bags.hottest(5).tolist()) == ([[1, 1], [0, 0]], [1 - 2**63])


def test_a_static_table_beside_a_hashed_one_still_refuses_bad_ids():
    tables = EmbeddingTables([Table("a", None, 2), Table("b", 10, 2, storage=BackendType.DRAM)])
    with pytest.raises(ValueError, match=r"id -1 at position \[0\] of feature 'b'"):
        tables({"a": [-1], "b": [-1]})


@pytest.mark.parametrize("dim", [1, 5, 16, 37])
@pytest.mark.kernels
def test_first_weights_follow_the_formula_of_the_format(dim):
    def mix(key, value):
        bits = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    key, ids = int.from_bytes(hashlib.sha256(b"7/0").digest()[:8], "little"), [0, -5, 2**62]
    units = [[(mix(mix(key, id), c) >> 40) / 2**24 for c in range(dim)] for id in ids]
    expected = (-0.25 + 3 * torch.tensor(units, dtype=torch.float64)).float()
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        bounds = {"ssd_uniform_init_lower": -0.25, "ssd_uniform_init_upper": 2.75}
        module = flat([(None, dim)], weights_precision=dtype, ssd_init_seed=7, **bounds)
        assert torch.equal(module(*pack_bags([ids])), expected.to(dtype).float())


# The same bits.


@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS, ids=lambda each: each.name)
def test_every_optimizer_trains_as_in_a_static_table_whose_rows_start_anew_on_expiry(optimizer):
    options = with_hyper_parameters({"optimizer": optimizer})
    ids = torch.randint(-(2**63), 2**63 - 1, [30], generator=torch.Generator().manual_seed(0))
    hashed = SSDTableBatchedEmbeddingBags(
        [(None, 6)], backend_type=BackendType.DRAM, expire_after=2, **options
    )
    static = TableBatchedEmbeddingBags([(len(ids), 6)], **options)

    def views(module):
        return [*module.split_embedding_weights(), *module.split_optimizer_states()[0]]

    first = [view[ids] for view in views(hashed)]
    last_seen = torch.full_like(ids, -2)
    for step in range(12):
        for view, values in zip(views(static), first, strict=True):
            view[step - last_seen >= 2] = values[step - last_seen >= 2]
        assert_same_bits([view[ids] for view in views(hashed)], views(static))
        positions, gradient = torch.randint(len(ids), [8, 3]), torch.randn(8, 6)
        hashed(*pack_bags([ids[positions]])).backward(gradient)
        static(*pack_bags([positions])).backward(gradient)
        last_seen[positions] = step + 1


@pytest.mark.parametrize("precision", PRECISIONS, ids=lambda each: each.name)
def test_all_stores_give_the_same_bits_under_all_rules_and_global_decay(precision, tmp_path):
    decay = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
    options = with_hyper_parameters({"optimizer": OptimType.ADAM} | decay)
    rules = {"admit_after": 2, "expire_after": 5, "max_rows": [30, None], "max_counters": 50}
    results = []
    for name in STORES:
        torch.manual_seed(0)
        module = SSDTableBatchedEmbeddingBags(
            [(None, 8), (None, 5)],
            [0, 1, 0],
            weights_precision=precision,
            **options | rules | store_arguments(name, tmp_path),
        )
        results.append([])
        for step in range(20):
            batch = pack_bags(list(torch.randint(60, [3, 8, 4]) * -(2**50) + step // 8))
            factors = torch.rand(96, requires_grad=True)
            (output := module(*batch, factors)).square().sum().backward()
            results[-1] += [output.detach(), factors.grad]
            if step == 10:
                module.apply_pending_weight_decay()
        assert 27 <= module.num_rows(0) <= 30
    for other in results[1:]:
        assert_same_bits(other, results[0])


# The rules.


def test_only_a_step_creates_counts_or_refreshes(store):
    module = flat(admit_after=2, expire_after=3, **store)
    for _ in range(2):
        train(module, [1, 1, 2])
    batch = pack_bags([[1, 2, 3]])
    with torch.no_grad():
        module(*batch)
    module(*batch)
    module.prefetch(*batch)
    assert module.eval()(*batch)[:, 0].tolist() == [-1, 1, 0]
    assert module.split_embedding_weights()[0][[1, 2, 3], 0].tolist() == [-1, 1, 0]
    assert (module.counts([1, 2, 3]).tolist(), rows(module)) == ([4, 2, 0], {1: -1})
    module.train()
    for _ in range(3):
        assert module.last_seen([1, 2, 3]).tolist() == [2, 2, -1]
        train(module, [9])
    assert module.last_seen([1, 2, 3]).tolist() == [-1, -1, -1]


def test_ids_that_await_admission_have_no_gradient_and_count_in_a_mean():
    tables = named(admit_after=1, pooling="mean")
    train(tables, [5])
    output = tables({"t": [[5, 6, 6, 7]]})["t"]
    output.sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(tables.parameters(), 10)
    tables.fused_optimizer.step()
    assert output.tolist() == [[0.25, 0.25]]
    assert norm.item() == pytest.approx(0.25 * 2**0.5)
    assert (tables.counts([5, 6, 7]).tolist(), tables.num_rows()) == ([2, 2, 1], 1)


def test_a_gradient_that_is_dropped_counts_nothing():
    tables = named()
    tables({"t": [1]})["t"].sum().backward()
    tables.fused_optimizer.zero_grad()
    train(tables, [2])
    assert tables.counts([1, 2]).tolist() == [0, 1]


def test_a_backward_after_a_later_step_goes_by_the_table_as_it_is_then(store):
    module = flat(expire_after=1, **store)
    train(module, [1, 2])
    early = module(*pack_bags([[1, 2]]))
    train(module, [2, *range(100, 140)])
    early.sum().backward()
    assert rows(module) == {1: 0, 2: -2}


def test_a_frozen_table_counts_and_forgets_nothing(store):
    module = flat([(None, 2)] * 2, expire_after=2, **store)
    train(module, [1], [1])
    module.freeze([0])
    for id in range(2, 6):
        train(module, [id], [id])
    assert (rows(module, 0), sorted(rows(module, 1))) == ({1: 0}, [4, 5])


def test_a_written_row_is_admitted_and_keeps_its_count(store):
    module = flat(admit_after=5, expire_after=2, **store)
    train(module, [1, 1])
    module.split_embedding_weights()[0][[1, 2, 2]] = 7
    assert (module.num_rows(), module.counts([1, 2]).tolist()) == (2, [2, 0])
    assert train(module, [1]) == [7]
    train(module, [3])
    assert (rows(module), module.counts([1]).item()) == ({1: 6}, 3)
    del module.split_embedding_weights()[0][:]
    assert (module.num_rows(), module.counts([1, 3]).tolist()) == (0, [0, 0])


@pytest.mark.parametrize("count", [1100, 2000, 50_000])
def test_pretrained_rows_above_the_cap_leave_it_nearly_full(count):
    tables = named(max_rows=1000)
    with pytest.raises(ValueError, match="hashed, so the vectors need their ids"):
        tables.load_pretrained("t", torch.ones(3, 2))
    tables.load_pretrained("t", torch.full([count, 2], 3.0), torch.arange(count) - 1)
    assert train(tables, [-1]) == [3]
    assert 900 <= tables.num_rows() <= 1000


def test_setting_the_step_ages_rows_and_cannot_go_back():
    module = flat(expire_after=10)
    train(module, [1])
    module.set_optimizer_step(10)
    train(module, [2])
    assert rows(module) == {2: 0}
    module.set_optimizer_step(21)
    assert module.num_rows() == 0
    with pytest.raises(ValueError, match="the step of hashed tables is 3"):
        module.set_optimizer_step(3)
    assert module.get_optimizer_step() == 21


# Saving.


def test_a_store_takes_new_rules_when_it_is_opened(tmp_path):
    need_rocksdb()

    def run(ids, **rules):
        module = flat(ssd_storage_directory=tmp_path, **rules)
        for id in ids:
            train(module, [id])
        result = sorted(rows(module)), module.num_rows(), module.counts([50]).item()
        module.close()
        return result

    assert run(range(5)) == ([0, 1, 2, 3, 4], 5, 0)
    assert run([5], max_rows=4) == ([2, 3, 4, 5], 4, 0)
    assert run([50], admit_after=3) == ([2, 3, 4, 5], 4, 1)
    assert run([6], expire_after=4) == ([4, 5, 6], 3, 0)
    assert run([], admit_after=3) == ([4, 5, 6], 3, 0)


def test_a_reader_without_admission_leaves_the_counters(tmp_path):
    need_rocksdb()
    train(tables := named(storage=tmp_path, admit_after=5), [1, 1])
    tables.close()
    named(storage=tmp_path).close()
    assert named(storage=tmp_path, admit_after=5).counts(1) == 2


def test_a_snapshot_has_counters_and_ages_in_any_store(store, tmp_path):
    need_rocksdb()
    rules = {"admit_after": 1, "expire_after": 3}
    module = flat(**rules, **store)
    for ids in [1], [1, 2], [2], [2, 3], [2]:
        train(module, ids)
    module.snapshot(tmp_path / "snapshot")
    for other in flat(**rules), flat(**rules, ssd_storage_directory=tmp_path / "other"):
        other.load_snapshot(tmp_path / "snapshot")
        assert (rows(other), other.last_seen([1, 2, 3]).tolist()) == ({2: -2}, [-1, 5, 4])
        assert train(other, [3, 1]) == [1, 0]
        train(other, [3])
        train(other, [3])
        assert (rows(other), other.num_rows()) == ({3: -2}, 1)


def test_a_crash_goes_back_to_rows_that_have_expired_since_the_flush(tmp_path):
    need_rocksdb()
    module = flat(ssd_storage_directory=tmp_path / "live", expire_after=1, cache_sets=1)
    train(module, [1])
    module.flush()
    for step in range(5):
        train(module, list(range(100 * step + 2, 100 * step + 100)))
    shutil.copytree(tmp_path / "live", tmp_path / "left", ignore=shutil.ignore_patterns("tbe-work"))
    assert rows(flat(ssd_storage_directory=tmp_path / "left", expire_after=1)) == {1: 0}


def test_a_checkpoint_loads_into_tables_without_an_optimizer_and_into_the_flat_module(tmp_path):
    table = Table("t", None, 2, admit_after=1, **ONES)
    tables = EmbeddingTables([table], OptimType.EXACT_ADAGRAD, 0.5, eps=0)
    for ids in [-1], [-1, 4]:
        train(tables, ids)
    save_checkpoint({"tables": tables}, tmp_path)
    load_checkpoint({"tables": (serving := EmbeddingTables([table]).eval())}, tmp_path)
    assert serving.lookup("t", [-1, 4, 5])[:, 0].tolist() == [0.5, 1, 0]
    module = flat(table_names=["t"], optimizer=OptimType.EXACT_ADAGRAD, admit_after=1)
    load_unsharded(module, tmp_path)
    assert (rows(module), module.counts([-1, 4], "t").tolist()) == ({-1: 0.5}, [2, 1])


# Memory.


def test_growth_leaves_a_pending_backward_its_rows():
    module = flat([(None, 64)])
    train(module, [1])
    pending = module(*pack_bags([[1, 2]]))
    large = module(*pack_bags([torch.arange(3, 50_000)]))
    (pending.sum() + large.sum()).backward()
    assert module.split_embedding_weights()[0][[1, 2, 49_999], 0].tolist() == [-1, 0, 0]


@pytest.mark.parametrize(
    ("rules", "most"),
    [
        ({"max_rows": 1000}, 1400),
        ({"expire_after": 10}, 1400),
        ({"admit_after": 2, "max_counters": 1000}, 1400),
    ],
)
def test_a_stream_of_new_ids_reuses_its_slots(rules, most):
    module = flat(**rules)
    for ids in torch.arange(20_000).split(100):
        train(module, ids)
        assert module.cache_stats().cached_rows <= most


@pytest.mark.parametrize("rows", [None, 2**63 - 1])
def test_lookups_that_train_nothing_keep_no_slots(rows):
    module = flat([(rows, 2)])
    kept = module(*pack_bags([[5]]))
    module.eval()
    for ids in torch.arange(5000).split(100):
        module(*pack_bags([ids]))
    assert module.cache_stats().cached_rows <= 101
    kept.sum().backward()
    assert module.split_embedding_weights()[0][[5, 6], 0].tolist() == [0, 1]


def test_the_planner_counts_a_capped_table_with_its_cap():
    plan = make_plan([Table("t", None, 64, max_rows=10**6)], 2)
    assert 128e6 < plan.loads()[0].host < 2 * 128e6
    assert "hashed" in str(plan)


# Refusals.


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: flat([(10, 2)], max_rows=5), "max_rows of table 0 is for hashed tables"),
        (lambda: flat(max_rows=[5, 5]), "max_rows has 2 entries, but there are 1 tables"),
        (lambda: flat(expire_after=0), "expire_after of table 0 is 0"),
        (lambda: flat(admit_after=1.5), "admit_after of table 0 is 1.5"),
        (lambda: named(max_counters=5), "max_counters of table 't' would have no effect"),
        (lambda: named(storage=EmbeddingLocation.DEVICE), "which a hashed table does not take"),
        (lambda: named(padding_idx=2**64), "padding_idx of table 't'"),
        (lambda: EmbeddingTables([Table("t", 9, 2, admit_after=1)]), "give None for its rows"),
        (lambda: EmbeddingTables([Table("t", None, 2)], max_rows=1), "use Table's max_rows"),
        (lambda: TableBatchedEmbeddingBags([(None, 2)]), "a hashed table needs EmbeddingTables"),
        (lambda: flat([(10, 2)]).num_rows(), "none of the tables is hashed"),
        (lambda: flat([(None, 2)] * 2).counts([1]), r"the hashed tables are \[0, 1\]"),
        (lambda: named().delete([1], "u"), r"table is 'u'; the hashed tables are \['t'\]"),
        (lambda: named().counts([1.5]), "they must be integers"),
        (lambda: named().counts([2**64]), "no tensor of 64-bit integers"),
        (lambda: named().hottest(-1), "k is -1"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_hashed_view_takes_no_slice():
    with pytest.raises(IndexError, match="its ids form no range"):
        flat().split_embedding_weights()[0][:5]
