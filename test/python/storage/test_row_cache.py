"""What the row cache promises, in front of a store and of MANAGED_CACHING tables alike."""

import copy
import os
import pickle
import re
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.batches import batch_of, random_batch
from support.harness import DEVICE, OP_ERRORS, assert_same_bits, run_step
from support.lockstep import GLOBAL_DECAY, fixed_gradient, train
from support.stored import ROWS, assert_same_contents, contents, make_cached, make_stored, make_twin
from torch_tbe import BoundsCheckMode, CacheAlgorithm, CacheStats, OptimType, SparseType

either = pytest.mark.parametrize("make", [make_stored, make_cached])


def look_up(module, batch):
    return module(**batch.arguments(DEVICE))


def finish(output, **options):
    output.backward(fixed_gradient(*output.shape).to(output), **options)


def single_ids(ids):
    return batch_of([[id] for id in ids])


@pytest.mark.kernels
@either
def test_rows_awaiting_a_backward_survive_other_batches(make):
    modules = make(cache_sets=1), make_twin()
    first = random_batch(ROWS)
    waiting = [look_up(module, first) for module in modules]
    for module, output in zip(modules, waiting, strict=True):
        train(module, range(20), ROWS)
        finish(output)
    assert_same_contents(*modules)


@pytest.mark.kernels
@either
def test_rows_are_pinned_until_the_backward_or_the_outputs_end(make):
    module, batch = make(tables=[(100, 4)]), single_ids([3, 5, 3])
    output = look_up(module, batch)
    assert module.cache_stats().pinned_rows == 2
    finish(output)
    assert module.cache_stats().pinned_rows == 0
    output = look_up(module, batch)
    del output
    assert module.cache_stats().pinned_rows == 0
    with torch.no_grad():
        outputs = [look_up(module, batch)]
    outputs.append(look_up(module.eval(), batch))
    assert module.cache_stats().pinned_rows == 0


def twice(module, batch):
    output = look_up(module, batch)
    finish(output, retain_graph=True)
    train(module, range(10), ROWS)
    finish(output)


def across_a_flush(module, batch):
    output = look_up(module, batch)
    module.flush()
    finish(output)
    train(module, range(10), ROWS)


def across_a_write(module, batch):
    output = look_up(module, batch)
    module.split_embedding_weights()[0][batch.indices[:1]] = 0.5
    train(module, range(10), ROWS)
    finish(output)


def recomputed(module, batch):
    finish(checkpoint(lambda: look_up(module, batch).sin(), use_reentrant=False))


def compiled(module, batch):
    finish(torch.compile(module, backend="aot_eager")(**batch.arguments(DEVICE)))


def partly_frozen(module, batch):
    train(module, range(10), ROWS)
    module.freeze([1])
    train(module, range(10), ROWS)
    module.unfreeze()
    module.apply_pending_weight_decay()
    finish(look_up(module, batch))


def after_inference(module, batch):
    with torch.inference_mode():
        look_up(module, batch)
    train(module.float(), range(10), ROWS)


@either
@pytest.mark.parametrize(
    "use",
    [
        twice,
        across_a_flush,
        across_a_write,
        recomputed,
        compiled,
        partly_frozen,
        after_inference,
    ],
)
def test_unusual_steps_match_the_in_memory_module(make, use):
    options = {"weights_precision": SparseType.BF16, **GLOBAL_DECAY}
    modules = make(cache_sets=1, **options), make_twin(**options)
    batch = random_batch(ROWS)
    for module in modules:
        use(module, batch)
    assert modules[0].get_optimizer_step() > 0
    assert_same_contents(*modules)


@either
def test_a_batch_larger_than_the_cache_is_right_and_the_cache_shrinks_back(make):
    modules = make(cache_sets=1), make_twin()
    batch = random_batch(ROWS, batch_size=200)
    assert_same_bits(*([run_step(module, batch, fixed_gradient)] for module in modules))
    assert modules[0].cache_stats().cached_rows > 300
    for module in modules:
        run_step(module, batch_of([[row] for row in (299, 199, 99)]), fixed_gradient)
        train(module, range(10), ROWS)
    assert modules[0].cache_stats().cached_rows <= 32
    assert_same_contents(*modules)


def test_past_the_overflow_the_error_names_a_size_that_is_enough():
    options = {"tables": [(10**9, 8192)], "optimizer": OptimType.EXACT_SGD}
    module = make_stored(**options)
    batch = batch_of([range(8200)])
    with pytest.raises(torch.OutOfMemoryError, match="need 8200 rows of dim 8192") as error:
        look_up(module, batch)
    assert module.cache_stats().cached_rows == 0
    run_step(module, single_ids([7]))

    enough = int(re.search(r"need cache_bytes=(\d+) or more", str(error.value))[1])
    with pytest.raises(torch.OutOfMemoryError):
        look_up(make_stored(cache_bytes=enough - 1, **options), batch)
    assert look_up(make_stored(cache_bytes=enough, **options), batch).shape == (1, 8192)


@pytest.mark.kernels
@either
def test_the_counters(make):
    module = make(tables=[(100, 4)], cache_sets=1)
    run_step(module, batch_of([[*range(32), 0, -1]]))
    assert module.cache_stats() == CacheStats(
        lookups=33,
        misses=32,
        rows_read=0 if make is make_stored else 32,
        bytes_read=0 if make is make_stored else 32 * 20,
        cached_rows=32,
        capacity=32,
    )
    run_step(module, batch_of([range(30, 37)]))
    module.flush()
    stats = module.cache_stats()
    assert (stats.misses, stats.evictions, stats.hit_rate) == (37, 5, 1 - 37 / 40)
    assert (stats.rows_written, stats.bytes_written) == (37, 37 * 20)


def test_lfu_keeps_frequent_rows_through_a_scan_and_lru_does_not():
    def misses_after_a_scan(algorithm):
        module = make_stored(tables=[(1000, 4)], cache_sets=1, cache_algorithm=algorithm)
        for ids in [range(8)] * 10 + [range(first, first + 8) for first in range(100, 164, 8)]:
            run_step(module, batch_of([ids]))
        before = module.cache_stats().misses
        run_step(module, batch_of([range(8)]))
        return module.cache_stats().misses - before

    assert misses_after_a_scan(CacheAlgorithm.LFU) == 0
    assert misses_after_a_scan(CacheAlgorithm.LRU) == 8


def test_small_tables_leave_their_share_of_the_cache_to_others():
    module = make_stored(tables=[(3, 64), (10**6, 4)], cache_sets=10)
    run_step(module, batch_of([range(3), range(317)]))
    run_step(module, batch_of([[], [400]]))
    assert (module.cache_stats().capacity, module.cache_stats().evictions) == (320, 1)


@either
def test_a_prefetch_is_only_a_hint(make):
    module, twin = make(cache_sets=1), make_twin()
    for step in range(30):
        unrelated = random_batch(ROWS)
        module.prefetch(unrelated.indices.to(DEVICE) - 2, unrelated.offsets.to(DEVICE))
        for each in (module, twin):
            train(each, [step], ROWS)
    assert module.cache_stats().pinned_rows <= 8 * 60
    assert int(module.bounds_check_warning) == 0
    assert_same_contents(module, twin)


@either
def test_a_prefetched_batch_misses_nothing_more_and_is_released(make):
    module, batch = make(tables=[(100, 4)], cache_sets=2), single_ids(range(50))
    module.prefetch(batch.indices.to(DEVICE), batch.offsets.to(DEVICE))
    assert (module.cache_stats().misses, module.cache_stats().pinned_rows) == (50, 50)
    run_step(module, batch)
    assert (module.cache_stats().misses, module.cache_stats().pinned_rows) == (50, 0)


@pytest.mark.kernels
@either
@pytest.mark.parametrize("offsets", [[0, 2, 4, 6], [1, 5, 3, 9]], ids=["good", "bad offsets"])
def test_bad_input_is_repaired_and_reported_as_in_memory(make, offsets):
    batch = batch_of([[5, 300], [-7, -1], [2**62, 99]])
    batch.offsets = torch.tensor(offsets, dtype=torch.int32)

    def repair_and_report(module):
        run_step(module, batch, fixed_gradient)
        module(**random_batch(ROWS).arguments(DEVICE))  # on CUDA, the warning comes only now

    warns = {"bounds_check_mode": BoundsCheckMode.WARNING}
    modules, texts = (make(**warns), make_twin(**warns)), []
    for module in modules:
        with pytest.warns(UserWarning, match="outside the valid range") as caught:
            repair_and_report(module)
        texts.append(str(caught[0].message).partition(" (Triggered")[0])
    assert texts[0] == texts[1]
    assert int(modules[0].bounds_check_warning) == int(modules[1].bounds_check_warning)
    assert_same_contents(*modules)


@either
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.tensor([1, 200, 3])}, r"index 200 at .*table 1 \('b'\).*\[0, 200\)"),
        ({"indices": torch.tensor([1.0, 2, 3])}, "indices must be int32 or int64"),
        ({"indices": torch.tensor([[1, 2, 3]])}, "indices must be 1-D"),
        ({"offsets": torch.tensor([0, 1, 3])}, "offsets has 3 entries"),
        ({"offsets": torch.tensor([], dtype=torch.int64)}, "offsets must have one entry"),
        ({"per_sample_weights": torch.ones(2)}, "per_sample_weights has 2 entries"),
        ({"batch_size_per_feature_per_rank": [[1], [1], [2]]}, "adds up to 4 bags"),
    ],
)
def test_a_refused_batch_changes_nothing(make, change, message):
    module = make(bounds_check_mode=BoundsCheckMode.FATAL, table_names=["a", "b", "c"])
    before, batch = contents(module), single_ids([1, 2, 3])
    vars(batch).update(change)
    with pytest.raises(OP_ERRORS, match=message):
        look_up(module, batch)
    module.flush()
    # A GPU's cache has taken the rows for an update before the lookup sees the weights.
    is_marked = make is make_cached and DEVICE.type == "cuda" and "per_sample_weights" in change
    assert module.cache_stats().rows_written == (3 if is_marked else 0)
    assert_same_bits(contents(module), before)


@pytest.mark.kernels
@either
def test_empty_batches_and_tables(make):
    tables = [(0, 4), (5, 3)]
    modules = make(tables=tables), make_twin(tables)
    for batch in (batch_of([]), batch_of([[], []]), batch_of([[-1], [4]])):
        assert_same_bits(*([run_step(module, batch, fixed_gradient)] for module in modules))
    assert_same_contents(*modules)


@either
def test_threads_share_a_module(make):
    options = {"tables": [(400, 4)], "optimizer": OptimType.EXACT_SGD}
    modules = make(cache_sets=1, **options), make_twin(**options)

    def work(module, thread):  # on rows of its own, so that the order does not matter
        for step in range(40):
            run_step(module, single_ids(range(thread + step % 5 * 80, 400, 20)), fixed_gradient)

    threads = [threading.Thread(target=work, args=(modules[0], each)) for each in range(4)]
    for each, thread in enumerate(threads):
        thread.start()
        work(modules[1], each)
    for thread in threads:
        thread.join()
    assert_same_contents(*modules)


@either
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused(make):
    module = train(make(), range(3), ROWS)
    batch = random_batch(ROWS).arguments(DEVICE)
    if (child := os.fork()) == 0:
        try:
            module(**batch)
        except RuntimeError as error:
            os._exit(0 if "forked process" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def through_state_dict(module):
    other = make_cached(weights_precision=SparseType.FP16)
    train(other, [99], ROWS).load_state_dict(module.state_dict())
    return other


def with_shared_buffers(module):
    module.weights_uvm.share_memory_()
    return module


@pytest.mark.parametrize(
    "carry",
    [
        through_state_dict,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: module.share_memory(),
        with_shared_buffers,
        lambda module: module.reset_cache_states() or module,
    ],
)
@pytest.mark.filterwarnings("ignore:MANAGED_CACHING acts as MANAGED")
def test_cached_updates_go_wherever_the_module_goes(carry):
    options = {"weights_precision": SparseType.FP16}
    module = carry(train(make_cached(cache_load_factor=1, **options), range(5), ROWS))
    twin = train(make_twin(**options), range(10), ROWS)
    assert_same_contents(train(module, range(5, 10), ROWS), twin)


def test_a_kept_view_is_current_after_a_flush_and_can_then_be_written():
    modules = make_cached(cache_load_factor=1), make_twin()
    for module in modules:
        view = module.split_embedding_weights()[0]
        train(module, range(5), ROWS).flush()
        view.mul_(2)
        train(module, range(5), ROWS)
    assert_same_contents(*modules)


def test_reset_parameters_forgets_cached_rows():
    module = train(make_cached(cache_load_factor=1), range(3), ROWS)
    module.reset_parameters()
    assert not look_up(module, random_batch(ROWS, batch_size=100)).any()


@pytest.mark.host
def test_a_replaced_buffer_that_does_not_fit_is_refused():
    module = train(make_cached(), range(3), ROWS)
    module.weights_uvm = torch.zeros(3)
    with pytest.raises(ValueError, match="weights_uvm must be 4400 contiguous"):
        look_up(module, random_batch(ROWS))


@pytest.mark.host
def test_tables_in_shared_memory_get_every_update_at_once():
    module = make_cached(cache_load_factor=1).share_memory()
    as_others_see_it = module.weights_uvm.detach()
    with pytest.warns(UserWarning, match="other processes cannot see a cache"):
        train(module, range(3), ROWS)
    assert torch.equal(as_others_see_it, train(make_twin(), range(3), ROWS).weights_dev.cpu())


@pytest.mark.host
def test_the_cache_follows_replaced_buffers():
    module, twin = (train(m, range(3), ROWS) for m in (make_cached(cache_sets=9), make_twin()))
    batch = single_ids([*range(100)] * 3).arguments(DEVICE)
    output = torch.func.functional_call(module, {"weights_uvm": torch.full([4400], 7.0)}, (), batch)
    assert (output == 7).all()
    with pytest.raises(RuntimeError, match="were replaced"):
        finish(output)
    assert_same_contents(train(module, range(9), ROWS), train(twin, range(9), ROWS))


def test_cached_tables_refuse_export():
    batch = random_batch(ROWS)
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(make_cached(), (batch.indices.to(DEVICE), batch.offsets.to(DEVICE)))


def test_a_module_without_cached_tables_has_empty_counters():
    assert train(make_twin(), range(2), ROWS).cache_stats() == CacheStats()
