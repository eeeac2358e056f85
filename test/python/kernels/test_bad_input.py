"""Indices outside their table and offsets out of order, in every bounds mode."""

import copy
import re
import warnings
from contextlib import contextmanager

import pytest
import torch

from support.batches import Batch, batch_of, small_integers, uniform
from support.harness import (
    DEVICE,
    OP_ERRORS,
    POOLING_MODES,
    CheckedModule,
    assert_same_bits,
    make_module,
    run_step,
    snapshot,
)
from torch_tbe import BoundsCheckMode, OptimType, PoolingMode, WeightDecayMode

pytestmark = pytest.mark.kernels

TABLES = [(10, 6), (4, 6)]
WARNS = {"bounds_check_mode": BoundsCheckMode.WARNING}
GOOD_INDICES = [1, 9, 5, 3, 2, 0, 3]
GOOD_OFFSETS = [0, 2, 3, 5, 7]


def raw_batch(indices=GOOD_INDICES, offsets=GOOD_OFFSETS, **arguments):
    return Batch(torch.tensor(indices, dtype=torch.int64), torch.tensor(offsets), **arguments)


# Each batch, with the number of faults in it.
BAD_BATCHES = {
    "index one past the end": (raw_batch([1, 10, 5, 3, 2, 0, 3]), 1),
    "index valid for another table": (raw_batch([1, 9, 5, 3, 4, 0, 9]), 2),
    "negative indices": (raw_batch([-2, 9, -1, 3, -(2**63), 0, 3]), 2),
    "indices valid in their low 32 bits": (raw_batch([2**32 + 1, 9, 5, 2**32 - 1, 2, 0, 3]), 2),
    "offset that decreases": (raw_batch(offsets=[0, 3, 1, 5, 7]), 1),
    "offsets that stay below an earlier one": (raw_batch([1] * 7, [0, 6, 2, 4, 7]), 2),
    "negative offset": (raw_batch(offsets=[0, -5, 3, 5, 7]), 1),
    "offset past the end": (raw_batch(offsets=[0, 2, 3, 99, 7]), 1),
    "offset valid in its low 32 bits": (raw_batch(offsets=[0, 2, 2**32 + 3, 5, 7]), 2),
    "first offset above 0": (raw_batch(offsets=[1, 2, 3, 5, 7]), 1),
    "first offset below 0": (raw_batch(offsets=[-3, 2, 3, 5, 7]), 1),
    "last offset too small": (raw_batch(offsets=[0, 2, 3, 5, 6]), 1),
    "last offset too large": (raw_batch(offsets=[0, 2, 3, 5, 8]), 1),
    "bad indices outside every bag": (raw_batch([77, 9, 5, 3, 2, 0, 77], [1, 2, 3, 5, 6]), 2),
    "ids but no bags": (raw_batch(offsets=[0]), 1),
    "bags but no ids": (raw_batch([], [0, 1, 2, 3, 4]), 4),
}


@contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def collect_late_warning(module):
    """On CUDA the warning waits for a forward call that comes after the kernels finish."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    module(**raw_batch().arguments(DEVICE))


@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_warning_mode_repairs_counts_and_warns_once(fault, pooling_mode):
    batch, fault_count = BAD_BATCHES[fault]
    checked = CheckedModule(
        TABLES, pooling_mode=pooling_mode, optimizer=OptimType.EXACT_ADAGRAD, **WARNS
    )
    with recorded_warnings() as caught:
        for step in (1, 2):
            checked.step(batch)
            assert checked.module.bounds_check_warning.tolist() == [step * fault_count]
        collect_late_warning(checked.module)
    assert [warning.category for warning in caught] == [UserWarning]


@pytest.mark.parametrize("optimizer", [OptimType.EXACT_ADAGRAD, OptimType.NONE])
@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_ignore_mode_repairs_in_silence(fault, optimizer):
    bad, _ = BAD_BATCHES[fault]
    batch = Batch(bad.indices, bad.offsets, per_sample_weights=uniform(len(bad.indices)))
    checked = CheckedModule(
        TABLES,
        optimizer=optimizer,
        pooling_mode=PoolingMode.MEAN,
        bounds_check_mode=BoundsCheckMode.IGNORE,
    )
    with recorded_warnings() as caught:
        checked.step(batch)
        collect_late_warning(checked.module)
    assert not caught
    assert checked.module.bounds_check_warning.item() == 0


@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_fatal_mode_raises_and_training_can_go_on(fault):
    batch, _ = BAD_BATCHES[fault]
    checked = CheckedModule(
        TABLES, optimizer=OptimType.ADAM, bounds_check_mode=BoundsCheckMode.FATAL
    )
    with pytest.raises(OP_ERRORS, match=r"outside the valid range|without bags"):
        checked.module(**batch.arguments(DEVICE))
    checked.train(steps=2, padding=0.2)


def train_and_read(module, batches):
    """On CUDA, the error of a bad batch comes only with the read."""
    sum(module(**batch.arguments(DEVICE)).sum() for batch in batches).backward()
    module.get_optimizer_step()


@pytest.mark.parametrize("beside_a_good_lookup", [False, True])
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_by_default_a_bad_batch_raises_and_changes_nothing(
    fault, pooling_mode, beside_a_good_lookup
):
    batches = [raw_batch()] * beside_a_good_lookup + [BAD_BATCHES[fault][0]]
    checked = CheckedModule(TABLES, optimizer=OptimType.ADAM, pooling_mode=pooling_mode)
    with pytest.raises(OP_ERRORS, match=r"outside the valid range|without bags"):
        train_and_read(checked.module, batches)
    checked.check_tables(changed_rows=[slice(0)] * 2)
    assert checked.module.get_optimizer_step() == 0
    checked.train(steps=2, padding=0.2)


@pytest.mark.parametrize(
    "call",
    [
        collect_late_warning,
        lambda module: module.state_dict(),
        lambda module: module.split_embedding_weights(),
        lambda module: module.to("cpu"),
        lambda module: module.to_embedding_bags(),
        copy.deepcopy,
    ],
    ids=["lookup", "state_dict", "views", "move", "conversion", "copy"],
)
def test_the_error_comes_by_the_next_call_and_to_its_own_module(call):
    module, other = (make_module(TABLES, table_names=["user", "item"]) for _ in range(2))

    def look_up_and_call():
        with torch.no_grad():
            module(**raw_batch([1, 9, 5, 3, 2, 0, 4]).arguments(DEVICE))
        try:
            collect_late_warning(other)
        except OP_ERRORS as error:
            pytest.fail(f"the other module raised {error}")
        call(module)

    with pytest.raises(OP_ERRORS, match=r"index 4 at position 6 \(feature 1, table 1 \('item'"):
        look_up_and_call()
    assert module.get_optimizer_step() == 0


@pytest.mark.parametrize("optimizer", [OptimType.EXACT_ADAGRAD, OptimType.NONE])
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_unchecked_mode_survives_bad_input(fault, pooling_mode, optimizer):
    """The values are unspecified. A stray access shows under a sanitizer, or as a crash."""
    bad, _ = BAD_BATCHES[fault]
    weights = uniform(len(bad.indices)) if pooling_mode == PoolingMode.SUM else None
    batch = Batch(bad.indices, bad.offsets, weights)
    checked = CheckedModule(
        TABLES,
        optimizer=optimizer,
        pooling_mode=pooling_mode,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    output = run_step(checked.module, batch)
    assert output.shape == checked.reference.forward(**batch.arguments()).output.shape
    assert checked.module.bounds_check_warning.item() == 0


@pytest.mark.parametrize("mode", BoundsCheckMode)
def test_good_input_and_padding_pass_in_every_mode(mode):
    checked = CheckedModule(TABLES, pooling_mode=PoolingMode.MEAN, bounds_check_mode=mode)
    with recorded_warnings() as caught:
        checked.train(steps=2, padding=0.3)
        collect_late_warning(checked.module)
    assert not caught
    assert checked.module.bounds_check_warning.item() == 0


FIRST_FAULTS = {
    "index 12 at position 3 (feature 1, table 0) is outside the valid range [0, 10)": raw_batch(
        [1, 3, 0, 12, 2, 11, -7]
    ),
    "offset 9 at position 2 (feature 0, table 1) is outside the valid range [3, 7]": raw_batch(
        [1] * 7, [0, 3, 9, 7, 7, 7, 7]
    ),
}


@pytest.mark.parametrize("mode", [BoundsCheckMode.FATAL, BoundsCheckMode.V2_FATAL])
@pytest.mark.parametrize("message", FIRST_FAULTS, ids=["index", "offset"])
def test_the_error_names_the_first_fault(message, mode):
    module = make_module(TABLES, feature_table_map=[1, 0], bounds_check_mode=mode)
    with pytest.raises(OP_ERRORS, match=re.escape(message)):
        module(**FIRST_FAULTS[message].arguments(DEVICE))


@pytest.mark.parametrize("mode", [BoundsCheckMode.WARNING, BoundsCheckMode.V2_WARNING])
@pytest.mark.parametrize("message", FIRST_FAULTS, ids=["index", "offset"])
def test_the_warning_names_the_first_fault(message, mode):
    module = make_module([(10, 6), (10, 6)], feature_table_map=[1, 0], bounds_check_mode=mode)
    with recorded_warnings() as caught:
        module(**FIRST_FAULTS[message].arguments(DEVICE))
        collect_late_warning(module)
    (warning,) = caught
    assert message in str(warning.message)


@pytest.mark.filterwarnings("ignore:.*outside the valid range")
def test_a_warning_that_a_dropped_module_has_left_reaches_no_other():
    dropped, module = (make_module(TABLES, **WARNS) for _ in range(2))
    dropped(**raw_batch([99] * 7).arguments(DEVICE))
    module.bounds_check_warning = dropped.bounds_check_warning.zero_()  # as if its memory is reused
    with recorded_warnings() as caught:
        collect_late_warning(module.to(DEVICE))
    assert not caught


def test_the_first_of_many_faults_is_named():
    module = make_module([(10, 2)], bounds_check_mode=BoundsCheckMode.FATAL)
    indices = torch.cat([torch.zeros(4321, dtype=torch.int64), torch.arange(10, 6010)])
    batch = Batch(indices, torch.arange(len(indices) + 1))
    with pytest.raises(OP_ERRORS, match="index 10 at position 4321 "):
        module(**batch.arguments(DEVICE))


@pytest.mark.parametrize("mode", [BoundsCheckMode.IGNORE, BoundsCheckMode.V2_IGNORE])
def test_a_bad_index_reads_and_trains_row_zero(mode):
    module = make_module([(2, 1)], torch.ones, learning_rate=1.0, bounds_check_mode=mode)
    assert run_step(module, batch_of([[0, 2, -2, -1]]), torch.ones).tolist() == [[3]]
    assert snapshot(module)[0].tolist() == [[-2], [1]]


@pytest.mark.filterwarnings("ignore:.*outside the valid range")
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
def test_an_index_into_a_table_without_rows_acts_as_padding(pooling_mode):
    checked = CheckedModule(
        [(0, 4), (3, 4), (0, 4)],
        pooling_mode=pooling_mode,
        weight_decay=0.5,
        weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
        **WARNS,
    )
    checked.step(batch_of([[0, -1], [1], [5]]))
    assert checked.module.bounds_check_warning.item() == 2


@pytest.mark.filterwarnings("ignore:.*outside the valid range")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "batch_size", [1500, [[700, 0, 900], [5, 1200, 300]]], ids=["fixed", "vbe"]
)
def test_faults_scattered_over_a_large_batch(batch_size, dtype):
    """The running maximum has to carry across whatever blocks the offsets are split into."""
    checked = CheckedModule([(900, 3), (700, 4)], pooling_mode=PoolingMode.MEAN, **WARNS)
    batch = checked.random_batch(batch_size=batch_size, weighted=True, padding=0.1)
    batch.indices[::97] += 1000
    batch.offsets[5::41] -= 30
    batch.offsets[[250, 1020, 2040]] += 700
    batch.indices, batch.offsets = batch.indices.to(dtype), batch.offsets.to(dtype)
    checked.step(batch)
    expected = checked.reference.forward(**batch.arguments()).bad_inputs
    assert checked.module.bounds_check_warning.item() == expected


@pytest.mark.filterwarnings("ignore:.*outside the valid range")
@pytest.mark.parametrize("mode", [BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE])
def test_the_callers_tensors_are_never_repaired_in_place(mode):
    batch = raw_batch([1, 99, -5, 3, 2, 0, 3], [1, 5, 3, 99, 6])
    arguments = batch.arguments(DEVICE)
    make_module(TABLES, bounds_check_mode=mode)(**arguments).sum().backward()
    assert_same_bits([arguments["indices"], arguments["offsets"]], [batch.indices, batch.offsets])


@pytest.mark.filterwarnings("ignore:.*outside the valid range")
def test_a_bad_offset_is_repaired_across_a_long_batch():
    """Offset 10 is too great, so the 1,489 after it are too small."""
    checked = CheckedModule([(9, 4)], small_integers, learning_rate=1.0, **WARNS)
    offsets = torch.arange(2001)
    offsets[10] = 1500
    checked.step(Batch(torch.randint(9, [2000]), offsets), small_integers)
    assert checked.module.bounds_check_warning.item() == 1489
