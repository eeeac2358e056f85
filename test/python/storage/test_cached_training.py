"""Behind a cache of 1% of the rows, training gives the bits of the in-memory module."""

import pytest
import torch

from support.batches import random_batch, uniform
from support.harness import DEVICE, FUSED_OPTIMIZERS, PRECISIONS, assert_same_bits, run_step
from support.lockstep import GLOBAL_DECAY, fixed_gradient
from support.stored import ROWS, assert_same_contents, make_cached, make_stored, make_twin
from torch_tbe import CacheAlgorithm, OptimType, PoolingMode, SparseType, build_info

pytestmark = pytest.mark.kernels

WITHOUT_GLOBAL_DECAY = [
    OptimType.LAMB,
    OptimType.PARTIAL_ROWWISE_LAMB,
    OptimType.LARS_SGD,
    OptimType.FTRL,
]


def prefetch(module, batch):
    module.prefetch(
        batch.indices.to(DEVICE),
        batch.offsets.to(DEVICE),
        batch_size_per_feature_per_rank=batch.batch_size_per_feature_per_rank,
    )


def skewed_batch(feature_rows, **shape):
    """Low ids come often, so that there are hits as well as rows that come back."""
    return random_batch([1 + int(rows * torch.rand(()) ** 3) for rows in feature_rows], **shape)


@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_200_steps_with_a_cache_of_one_percent(optimizer, tmp_path):
    tables, features = [(1600, 8), (1000, 6), (600, 8)], [0, 1, 2, 0]
    precision = PRECISIONS[FUSED_OPTIMIZERS.index(optimizer) % 3]
    options = {"optimizer": optimizer, "weights_precision": precision}
    options |= {"feature_table_map": features}
    options |= {} if optimizer in WITHOUT_GLOBAL_DECAY else GLOBAL_DECAY
    twin = make_twin(tables, **options)
    # A machine with a GPU may lack RocksDB; the store in memory then serves.
    places = [tmp_path / "plain", tmp_path / "ahead"] if build_info()["rocksdb"] else [None, None]
    plain, ahead = (make_stored(place, tables, cache_sets=1, **options) for place in places)
    assert plain.cache_stats().capacity == sum(rows for rows, _ in tables) // 100

    rows = [tables[table][0] for table in features]
    sizes = [2, [[1, 2], [0, 3], [2, 0], [1, 1]]]
    batches = [skewed_batch(rows, batch_size=sizes[step % 2], padding=0.1) for step in range(201)]
    for step in range(200):
        prefetch(ahead, batches[step + 1])
        expected, *actual = (
            run_step(m, batches[step], fixed_gradient) for m in (twin, plain, ahead)
        )
        assert_same_bits(actual, [expected] * 2)
    for module in (plain, ahead):
        stats = module.cache_stats()
        assert min(stats.evictions, stats.rows_read, stats.lookups - stats.misses) > 200
        assert_same_contents(module, twin)


CASES = {
    "mean": {"pooling_mode": PoolingMode.MEAN, "gradient_clipping": True, "max_gradient": 0.5},
    "sequence": {"pooling_mode": PoolingMode.NONE, "output_dtype": SparseType.BF16},
    "narrow states": {
        "optimizer": OptimType.PARTIAL_ROWWISE_ADAM,
        "optimizer_state_dtypes": {"momentum1": SparseType.BF16, "momentum2": SparseType.BF16},
        **GLOBAL_DECAY,
    },
    "accumulator": {
        "optimizer": OptimType.EXACT_ADAGRAD,
        "initial_accumulator_value": 0.3,
        "max_norm": 1.0,
    },
    "half": {"weights_precision": SparseType.FP16},
}


@pytest.mark.parametrize("make", [make_stored, make_cached])
@pytest.mark.parametrize("case", CASES)
def test_options_hold_behind_the_cache(case, make):
    tables, options = [(60, 7), (40, 7)], CASES[case]
    twin = make_twin(tables, **options)
    module = make(tables=tables, cache_algorithm=CacheAlgorithm.LFU, cache_sets=1, **options)
    for _ in range(12):
        batch = random_batch([60, 40], batch_size=4, weighted=case != "sequence", padding=0.1)
        results = []
        for each in (module, twin):
            arguments = batch.arguments(DEVICE)
            output = each(**arguments)
            output.backward(fixed_gradient(*output.shape).to(output))
            weights = arguments["per_sample_weights"]
            results.append([output] if weights is None else [output, weights.grad])
        assert_same_bits(*results)
    assert module.cache_stats().evictions > 0
    assert_same_contents(module, twin)


def test_placements_mix():
    options = {"optimizer": OptimType.ADAM, "weights_precision": SparseType.BF16, **GLOBAL_DECAY}
    twin = make_twin(**options)
    mixed = make_twin(locations=["MANAGED", "MANAGED_CACHING", "DEVICE"], cache_sets=1, **options)
    for _ in range(20):
        batch, gradient = random_batch(ROWS), uniform(5, 22)
        prefetch(mixed, batch)
        assert_same_bits(*([run_step(m, batch, lambda *_, g=gradient: g)] for m in (mixed, twin)))
    assert mixed.cache_stats().evictions > 0
    assert_same_contents(mixed, twin)
