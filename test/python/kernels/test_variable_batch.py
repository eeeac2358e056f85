"""Batches in which each feature has its own number of bags from each rank (VBE)."""

import pytest
import torch

from support.batches import batch_of, random_batch, uniform
from support.harness import (
    DEVICE,
    OP_ERRORS,
    POOLED_MODES,
    PRECISIONS,
    CheckedModule,
    assert_close,
    make_module,
    run_step,
    snapshot,
)
from support.reference import Reference
from torch_tbe import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)

pytestmark = pytest.mark.kernels

TABLES = [(9, 3), (5, 16), (20, 37)]
BATCH_SIZES = {
    "one rank": [[2], [5], [1]],
    "all different": [[1, 2, 8], [6, 10, 3], [4, 7, 5]],
    "scattered zeros": [[0, 2, 0], [3, 0, 1], [0, 0, 4]],
    "an empty first feature": [[0, 0], [3, 1], [2, 2]],
    "an empty middle feature": [[3, 1], [0, 0], [2, 2]],
    "an empty last feature": [[3, 1], [2, 2], [0, 0]],
    "an empty rank": [[2, 0, 1], [1, 0, 3], [4, 0, 1]],
    "no bags": [[0, 0], [0, 0], [0, 0]],
    "many ranks": [[(rank + feature) % 3 for rank in range(40)] for feature in range(3)],
}


def test_the_output_is_rank_major():
    module = make_module(
        [(4, 1), (4, 2)], lambda *shape: torch.arange(4.0)[:, None] + 10 * shape[1]
    )
    batch = batch_of([[0], [1], [2], [0], [3]], batch_size_per_feature_per_rank=[[2, 1], [1, 1]])
    assert module(**batch.arguments(DEVICE)).tolist() == [10, 11, 20, 20, 12, 23, 23]


@pytest.mark.parametrize("optimizer", [OptimType.EXACT_ROWWISE_ADAGRAD, OptimType.NONE])
@pytest.mark.parametrize("pooling_mode", POOLED_MODES)
@pytest.mark.parametrize("sizes", BATCH_SIZES)
def test_batch_sizes(sizes, pooling_mode, optimizer):
    checked = CheckedModule(TABLES, pooling_mode=pooling_mode, optimizer=optimizer)
    checked.train(steps=1, batch_size=BATCH_SIZES[sizes])
    checked.train(steps=1, batch_size=BATCH_SIZES[sizes], weighted=True, padding=0.2)


@pytest.mark.parametrize("output_dtype", PRECISIONS)
def test_sizes_may_change_from_step_to_step(output_dtype):
    checked = CheckedModule(TABLES, feature_table_map=[2, 0, 2], output_dtype=output_dtype)
    for batch_size in [4, *BATCH_SIZES.values(), 3]:
        checked.train(steps=1, batch_size=batch_size)


def test_each_backward_uses_the_sizes_of_its_own_forward():
    checked = CheckedModule(TABLES)
    _, first = checked.forward(checked.random_batch(batch_size=BATCH_SIZES["all different"]))
    _, second = checked.forward(checked.random_batch(batch_size=BATCH_SIZES["scattered zeros"]))
    first()
    second()


def test_the_output_gradient_may_be_a_view():
    checked = CheckedModule(TABLES)
    batch = checked.random_batch(batch_size=BATCH_SIZES["all different"], weighted=True)
    checked.step(batch, lambda size: uniform(size, 2)[:, 1])
    checked.step(batch, lambda size: uniform(size + 1)[1:])
    checked.step(batch, lambda size: uniform(1).expand(size))


@pytest.mark.parametrize(
    "sizes",
    [[[1], [2]], [[1], [1], [2]], [[1], [1], [0]], [[1, 0], [1], [1]], [[2, -1], [1, 0], [1, 0]]],
    ids=["too few features", "too many bags", "too few bags", "ragged", "negative"],
)
def test_sizes_that_do_not_fit_raise(sizes):
    batch = batch_of([[0], [1], [2]], batch_size_per_feature_per_rank=sizes)
    with pytest.raises(OP_ERRORS):
        make_module(TABLES)(**batch.arguments(DEVICE))


@pytest.mark.parametrize("pooling_mode", POOLED_MODES)
def test_ten_steps_of_global_decay_written_as_for_fbgemm(pooling_mode):
    """Here the reference runs on its own, so that errors would add up over the steps."""
    rows, dims = [60, 150], [8, 20]
    compute_device = ComputeDevice[DEVICE.type.upper()]
    options = {
        "optimizer": OptimType.EXACT_ROWWISE_ADAGRAD,
        "learning_rate": 0.1,
        "eps": 0.1,
        "pooling_mode": pooling_mode,
        "weight_decay": 0.01,
        "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL,
    }
    module = SplitTableBatchedEmbeddingBagsCodegen(
        embedding_specs=[
            (count, dim, EmbeddingLocation.DEVICE, compute_device)
            for count, dim in zip(rows, dims, strict=True)
        ],
        output_dtype=SparseType.FP32,
        **options,
    )
    module.init_embedding_weights_uniform(-1, 1)
    reference = Reference(module.split_embedding_weights(), **options)

    for _ in range(10):
        batch = random_batch(rows, batch_size=[[1, 2, 8, 3], [6, 10, 3, 5]])
        lookup = reference.forward(**batch.arguments())
        gradient = uniform(*lookup.output.shape)
        reference.backward(lookup, gradient)
        assert_close(run_step(module, batch, lambda _, g=gradient: g), lookup.output)

    states = [state for table in reference.states for state in table.values()]
    for actual, expected in zip(snapshot(module), reference.weights + states, strict=True):
        assert_close(actual.float(), expected)
    last_updates = torch.cat([table["prev_iter"] for table in reference.states])
    assert len(last_updates.unique()) > 5, "rows must sit out for this test to mean anything"
