"""The cache whose index lies on the device. These run the CUDA source, on the emulator or a GPU."""

import copy
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch

from support.batches import batch_of, random_batch
from support.emulator import counting, emulator
from support.harness import (
    DEVICE,
    FUSED_OPTIMIZERS,
    OP_ERRORS,
    PRECISIONS,
    assert_same_bits,
    run_step,
)
from support.host_waits import counting_host_waits
from support.lockstep import ADAM_WITH_DECAY, fixed_gradient
from support.stored import ROWS, assert_same_contents, contents, make_cached, make_stored, make_twin
from torch_tbe import BoundsCheckMode, CacheAlgorithm, OptimType, pack_bags

on_emulator = pytest.mark.emulator
on_every_back_end = pytest.mark.kernels


def prefetch(module, arguments):
    sizes = arguments.get("batch_size_per_feature_per_rank")
    module.prefetch(
        arguments["indices"], arguments["offsets"], batch_size_per_feature_per_rank=sizes
    )


def run_pipelined(module, batches, ahead, is_step_mode=False):
    """Each prefetch comes between a forward and its backward, so that they run side by side."""
    results, batches = [], [batch.arguments(DEVICE) for batch in batches]
    for step, arguments in enumerate(batches):
        output = module(**arguments)
        for later in batches[step + ahead : step + ahead + 1] if ahead else []:
            prefetch(module, later)
        if step % 5 == 4:
            output = torch.cat([output.flatten(), module(**batches[step - 1]).flatten()])
        output.backward(fixed_gradient(*output.shape).to(output))
        if is_step_mode and step % 3 != 0:
            module.fused_optimizer.step()
        results.append(output.detach())
    return results


def varied_batches(count):
    sizes = [3, [[1, 2], [0, 3], [2, 0]], 25]
    return [random_batch(ROWS, batch_size=sizes[step % 3], padding=0.1) for step in range(count)]


@on_emulator
@pytest.mark.parametrize("ahead", [0, 1, 3])
@pytest.mark.parametrize("sets", [1, 3, 8, 19])
def test_any_size_and_schedule_gives_the_bits_of_an_uncached_table(sets, ahead):
    emulator().tbe_emulator_set_seed(sets + ahead)
    options = {"weights_precision": PRECISIONS[(sets + ahead) % 3], **ADAM_WITH_DECAY}
    algorithm = list(CacheAlgorithm)[ahead % 2]
    modules = (
        make_cached(cache_sets=sets, cache_algorithm=algorithm, **options),
        make_twin(**options),
    )
    batches = varied_batches(12)
    assert_same_bits(*(run_pipelined(module, batches, ahead) for module in modules))
    assert (modules[0].cache_stats().evictions == 0) == (32 * sets >= sum(ROWS))
    assert_same_contents(*modules)


@on_every_back_end
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_every_optimizer_with_prefetches(optimizer):
    position = FUSED_OPTIMIZERS.index(optimizer)
    update_on = ["backward", "step"][position % 2]
    options = {"optimizer": optimizer, "weights_precision": PRECISIONS[position % 3]}
    modules = [make(update_on=update_on, **options) for make in (make_cached, make_twin)]
    batches = varied_batches(6)
    assert_same_bits(*(run_pipelined(each, batches, 1, update_on == "step") for each in modules))
    assert_same_contents(*modules)


@on_every_back_end
@pytest.mark.parametrize("count", [32, 40], ids=["in ways", "in the overflow too"])
@pytest.mark.parametrize("later", [range(60, 100), range(20, 60)], ids=["others", "the same"])
def test_a_prefetch_neither_evicts_nor_copies_rows_that_await_their_update(count, later):
    options = {"tables": [(100, 4)], "optimizer": OptimType.EXACT_SGD}
    modules = make_cached(cache_sets=1, **options), make_twin(**options)
    batches = [batch_of([range(40)]), batch_of([range(count)]), batch_of([later])]
    assert_same_bits(*(run_pipelined(module, batches, 1) for module in modules))
    assert_same_contents(*modules)


@on_emulator
def test_a_prefetch_into_a_set_with_room_leaves_a_row_in_the_overflow_alone():
    """Its set was full of prefetched rows, whose pins have lapsed since."""
    options = {"tables": [(200, 4)], "optimizer": OptimType.EXACT_SGD}
    modules = make_cached(cache_sets=1, **options), make_twin(**options)
    for module in modules:
        run_step(module, batch_of([range(150, 190)]), fixed_gradient)
        for ids in [199], range(32):
            module.prefetch(*pack_bags([[list(ids)]]))
        output = module(*pack_bags([[[50, 51]]]))
        for _ in range(12):
            module.prefetch(*pack_bags([[[50, 51]]]))
        output.sum().backward()
        module(*pack_bags([[[50, 51]]])).square().sum().backward()
    assert_same_contents(*modules)


@on_emulator
def test_a_prefetch_runs_on_a_stream_that_only_the_next_lookup_waits_for():
    module, pending = make_cached(tables=[(500, 4)], cache_sets=8), []
    for first in range(0, 500, 50):
        output = module(*pack_bags([[list(range(first, first + 50))]]))
        misses = module.cache_stats().misses
        assert misses == first + 50
        module.prefetch(*pack_bags([[list(range(first + 50, min(first + 100, 500)))]]))
        output.sum().backward()
        pending.append(emulator().tbe_emulator_pending_work())
    assert max(pending) > 0


@on_emulator
@pytest.mark.parametrize("how", ["alone", "after another lookup", "merged", "in step mode"])
@pytest.mark.parametrize("bad", [([1, 300], [0, 1, 2]), ([1, 2], [0, 2, 1])], ids=["id", "offset"])
def test_a_bad_batch_trains_nothing_and_raises_later(bad, how):
    module = make_cached(
        tables=[(300, 4)], update_on="step" if how == "in step mode" else "backward"
    )
    before, good = contents(module), pack_bags([[5, 6]])
    other = module(*good) if how == "merged" else 0
    output = module(*map(torch.tensor, bad))
    if how == "after another lookup":
        module.flush()
    (output + other).sum().backward()
    module.fused_optimizer.step()
    with pytest.raises(OP_ERRORS, match=r"(index 300|offset 1) at .*in an earlier batch"):
        module(*good)
    assert module.get_optimizer_step() == 0
    assert_same_bits(contents(module), before)


@on_emulator
def test_fatal_raises_at_once_and_brings_in_no_row():
    module = make_cached(tables=[(300, 4)], bounds_check_mode=BoundsCheckMode.FATAL)
    with pytest.raises(OP_ERRORS, match="index 300 at position 1"):
        module(*pack_bags([[1, 300]]))
    assert module.cache_stats().misses == 0


def cached_step(module, batch, following):
    output = module(*batch)
    module.prefetch(*following)
    output.backward(output.detach())
    module.fused_optimizer.step()


@on_emulator
@pytest.mark.parametrize("update_on", ["backward", "step"])
def test_a_step_never_waits_and_its_operations_do_not_grow_with_the_tables(update_on):
    operations = []
    for count in 3, 39:
        tables = [(200, 4 + table % 3) for table in range(count)]
        module = make_cached(tables=tables, update_on=update_on, **ADAM_WITH_DECAY)
        batches = [pack_bags(list(torch.randint(200, [count, 39 // count * 2]))) for _ in range(3)]
        cached_step(module, *batches[:2])
        with counting(torch.empty(1)) as counters, counting_host_waits(*sum(batches, ())) as waits:
            cached_step(module, *batches[1:])
        assert (counters.stream_synchronizations, waits) == (0, [])
        operations.append((counters.launches, counters.cub_calls))
    assert operations[0] == operations[1]


@on_emulator
def test_a_prefetched_step_of_stored_tables_does_not_wait():
    module = make_stored(cache_sets=2)
    first, batch = (random_batch(ROWS, batch_size=10).arguments(DEVICE) for _ in range(2))
    module(**first).sum().backward()
    with counting_host_waits(batch["indices"], batch["offsets"]) as waits:
        prefetch(module, batch)
        assert waits == ["cpu", "cpu"]
        module.flush()  # so that the write in the background is over
        prefetch(module, batch)
        waits.clear()
        module.cache_stats()
        with counting(torch.empty(1)) as counters:
            module(**batch).sum().backward()
    assert (counters.stream_synchronizations, waits) == (0, [])


@on_every_back_end
def test_ids_that_change_after_their_prefetch_are_read_again():
    modules = make_stored(tables=[(100, 4)]), make_twin([(100, 4)])
    outputs = []
    for module in modules:
        indices, offsets = pack_bags([[1, 2]], DEVICE)
        module.prefetch(indices, offsets)
        outputs.append([module(indices.add_(5), offsets)])
    assert_same_bits(*outputs)


def hit_rate_of_exact_lru(batches, capacity):
    """As in the cache, a row that a batch brings in counts as one miss."""
    rows, misses = OrderedDict(), 0
    for ids in batches:
        distinct = dict.fromkeys(ids.tolist())
        misses += sum(id not in rows for id in distinct)
        for id in distinct:
            rows[id] = rows.pop(id, None)
        while len(rows) > capacity:
            rows.popitem(last=False)
    return 1 - misses / batches.numel()


@on_emulator
@pytest.mark.parametrize(
    ("sets", "exponent", "stride"), [(8, 1.05, 1), (32, 0.8, 32), (32, 1.2, 7)]
)
def test_the_hit_rate_on_power_law_ids_is_that_of_an_exact_lru(sets, exponent, stride):
    ranks = torch.multinomial(torch.arange(1.0, 8001) ** -exponent, 40 * 200, replacement=True)
    batches = ranks.view(40, 200) * stride
    module = make_cached(
        tables=[(8000 * stride, 1)], cache_sets=sets, optimizer=OptimType.EXACT_SGD
    )
    with torch.no_grad():
        for ids in batches:
            module(ids, torch.tensor([0, len(ids)]))
    expected = hit_rate_of_exact_lru(batches, 32 * sets)
    print(f"hit rate {module.cache_stats().hit_rate:.4f}; exact LRU {expected:.4f}")
    assert module.cache_stats().evictions > 100
    assert module.cache_stats().hit_rate == pytest.approx(expected, abs=0.02)


@on_emulator
def test_lfu_keeps_frequent_rows_through_a_scan_and_lru_does_not():
    def misses_after_a_scan(algorithm):
        module = make_cached(tables=[(1000, 4)], cache_sets=1, cache_algorithm=algorithm)
        for ids in [range(8)] * 5 + [range(first, first + 8) for first in range(100, 164, 8)]:
            module(*pack_bags([[list(ids)]]))
        before = module.cache_stats().misses
        module(*pack_bags([[list(range(8))]]))
        return module.cache_stats().misses - before

    assert (misses_after_a_scan(CacheAlgorithm.LFU), misses_after_a_scan(CacheAlgorithm.LRU)) == (
        0,
        8,
    )


@on_emulator
def test_a_miss_moves_its_row_with_its_states_once_in_each_direction():
    module = make_cached(tables=[(1000, 64)], cache_sets=1, optimizer=OptimType.ADAM)
    state = module.split_optimizer_states()[0][1].as_subclass(torch.Tensor)
    run_step(module, batch_of([range(32)]))
    with counting(state) as counters:
        run_step(module, batch_of([[*range(22), *range(100, 110), 100]]))
    assert (counters.sectors_loaded, counters.sectors_stored) == (10 * 256 / 32,) * 2


@pytest.mark.gpu
@pytest.mark.parametrize("prefetches", [False, True])
def test_a_cached_step_can_be_captured(prefetches):
    module = make_cached(cache_sets=2, **ADAM_WITH_DECAY)
    twin = copy.deepcopy(module)
    indices, offsets = pack_bags(list(torch.randint(100, [3, 30])), DEVICE)

    def step(tables):
        output = tables(indices, offsets)
        if prefetches:
            tables.prefetch(99 - indices, offsets)
        output.backward(output.detach())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(module)
    with torch.cuda.graph(graph, stream=stream):
        step(module)
    step(twin)
    for _ in range(5):
        indices.random_(100)
        graph.replay()
        step(twin)
        assert_same_contents(module, twin)
    with pytest.raises(RuntimeError, match="before the capture, look up a batch"):
        module(*pack_bags(list(torch.randint(100, [3, 300])), DEVICE))


@on_emulator
def test_buffers_of_a_functional_call_are_used_in_place():
    module = make_cached(tables=[(100, 4)], optimizer=OptimType.EXACT_SGD, learning_rate=1)
    batch, other = pack_bags([[3]]), torch.full([400], 7.0)
    first = module(*batch)
    first.sum().backward()
    with pytest.raises(OP_ERRORS, match="do not fit"):
        torch.func.functional_call(module, {"weights_uvm": torch.zeros(3)}, batch)
    torch.func.functional_call(module, {"weights_uvm": other}, batch).sum().backward()
    assert other[12:17].tolist() == [6, 6, 6, 6, 7]
    assert torch.equal(module(*batch), first - 1)


@on_every_back_end
def test_a_view_is_current_while_only_an_output_keeps_the_module():
    module = make_cached(tables=[(100, 4)], optimizer=OptimType.EXACT_SGD, learning_rate=1)
    (weights,), batch = module.split_embedding_weights(), pack_bags([[3]], DEVICE)
    module(*batch).sum().backward()
    output = module(*batch)
    del module
    assert torch.equal(weights[3], output[0])


@pytest.mark.gpu
def test_a_kept_state_dict_waits_for_the_flush():
    module = make_cached(tables=[(100, 4)], optimizer=OptimType.EXACT_SGD, learning_rate=1)
    kept, output = module.state_dict(), module(*pack_bags([[3]], DEVICE))
    expected = output.cpu()[0] - 1
    torch.cuda._sleep(10**9)
    output.sum().backward()
    assert torch.equal(kept["weights_uvm"].clone()[12:16], expected)


@pytest.mark.gpu
def test_prefetches_from_another_stream():
    module, twin = make_cached(cache_sets=2), make_twin()
    batches = [random_batch(ROWS, batch_size=20).arguments(DEVICE) for _ in range(20)]
    main, other = torch.cuda.current_stream(), torch.cuda.Stream()
    for batch, following in pairwise(batches):
        outputs = [each(**batch) for each in (module, twin)]
        with torch.cuda.stream(other):
            module.prefetch(following["indices"], following["offsets"], forward_stream=main)
        for output in outputs:
            output.backward(output.detach())
    assert_same_contents(module, twin)
