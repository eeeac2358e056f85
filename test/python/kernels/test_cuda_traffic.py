"""What the CUDA kernels do that can be counted without a GPU. `-s` prints the counts."""

import math

import pytest
import torch

from support.batches import Batch, batch_of
from support.emulator import counting, emulator
from support.harness import make_module
from torch_tbe import BoundsCheckMode, OptimType, SparseType

pytestmark = pytest.mark.emulator

SECTOR = 32
ROWS, BAGS, LENGTH = 20_000, 256, 8


def count_step(dim, precision=SparseType.FP32):
    """The accesses to the table in forward and in backward, and the batch's ids."""
    module = make_module(
        [(ROWS, dim)], optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, weights_precision=precision
    )
    ids = torch.randint(ROWS, [BAGS * LENGTH])
    with counting(module.weights_dev) as forward:
        output = module(ids, torch.arange(BAGS + 1) * LENGTH)
    with counting(module.weights_dev) as backward:
        output.backward(torch.ones_like(output))
    return forward, backward, ids


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("dim", [16, 24, 32, 36, 64, 96, 100, 128, 192, 256])
def test_row_traffic_is_near_the_least_possible(dim, precision):
    forward, backward, ids = count_step(dim, precision)

    def sectors_of(rows):
        size = dim * precision.as_dtype().itemsize
        return int(((rows * size + size - 1) // SECTOR - rows * size // SECTOR + 1).sum())

    ratios = [
        forward.sectors_loaded / sectors_of(ids),
        backward.sectors_loaded / sectors_of(ids.unique()),
        backward.sectors_stored / sectors_of(ids.unique()),
    ]
    print(f"dim {dim} {precision}: sectors / minimum", *(f"{ratio:.2f}" for ratio in ratios))
    assert forward.sectors_stored == 0
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios)


@pytest.mark.parametrize("dim", range(4, 33, 4))
def test_narrow_rows_share_a_warp(dim):
    """Forward fills it. Backward gives each row the next power of two of lanes."""
    forward, backward = (
        each.active_lanes / (32 * each.warp_accesses) for each in count_step(dim)[:2]
    )
    print(f"dim {dim}: active lanes {forward:.0%} {backward:.0%}")
    vectors = dim // 4
    assert forward == 1
    assert backward >= 0.9 * vectors / 2 ** math.ceil(math.log2(vectors))


def count_launches(tables, **options):
    module = make_module(tables * [(10, 4)], **options)
    batch = batch_of(tables * [[1, 2] * 100])
    with counting() as counters:
        module(**batch.arguments()).sum().backward()
    return counters


def test_a_step_never_waits_and_its_launches_do_not_follow_the_tables():
    one, many = count_launches(1), count_launches(200)
    print(f"{one.launches} launches and {one.cub_calls} CUB calls in a step")
    assert (many.launches, many.cub_calls) == (one.launches, one.cub_calls) == (6, 1)
    assert many.stream_synchronizations == 0


def test_a_sort_is_joined_when_its_output_is_dropped():
    """Otherwise it would go on to write memory that the allocator has handed out again."""
    module, arguments = make_module([(10, 4)]), batch_of([[1, 2]]).arguments()
    pending = []
    for _ in range(20):
        output = module(**arguments)
        pending.append(emulator().tbe_emulator_pending_work())
        del output
        with torch.no_grad():
            module(**arguments)
        assert emulator().tbe_emulator_pending_work() == 0
    assert any(pending)


@pytest.mark.parametrize(
    "options",
    [
        {"bounds_check_mode": BoundsCheckMode.FATAL},
        {"optimizer": OptimType.NONE, "bounds_check_mode": BoundsCheckMode.WARNING},
    ],
)
def test_what_must_wait_for_the_device_waits_once(options):
    assert count_launches(1, **options).stream_synchronizations == 1


def test_by_default_unfused_tables_also_wait_for_their_check_but_only_in_training():
    assert count_launches(1, optimizer=OptimType.NONE).stream_synchronizations == 2
    module = make_module([(ROWS, 16)], optimizer=OptimType.NONE)
    with counting() as counters, torch.no_grad():
        module(torch.tensor([1]), torch.tensor([0, 1]))
    assert counters.stream_synchronizations == 0


@pytest.mark.parametrize("hits", [2_000, 100_000])
def test_the_longest_chain_grows_as_the_root_of_a_hot_row(hits):
    module = make_module([(ROWS, 16)], optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    ids = torch.cat([torch.zeros(hits, dtype=torch.int64), torch.randint(ROWS, [hits])])
    output = module(**Batch(ids, torch.arange(0, 2 * hits + 1, 10)).arguments())
    with counting() as counters:
        output.backward(torch.ones_like(output))
    print(f"{hits} hits: at most {counters.max_accesses_per_thread} accesses by one thread")
    assert counters.max_accesses_per_thread <= 2 * math.sqrt(hits) + 32
