"""Pooling, precisions, and the forms that the input may take."""

from dataclasses import replace

import pytest
import torch

from support.batches import batch_of, uniform
from support.harness import (
    DEVICE,
    OP_ERRORS,
    POOLING_MODES,
    PRECISIONS,
    CheckedModule,
    assert_same_bits,
    make_module,
    snapshot,
)
from torch_tbe import OptimType, PoolingMode, SparseType, TableBatchedEmbeddingBags

pytestmark = pytest.mark.kernels

TABLES = [(11, 20), (3, 20), (40, 20)]
INTEGER_DTYPES = [torch.int32, torch.int64]


def counting(rows, dim):
    return torch.arange(1.0, rows * dim + 1).view(rows, dim)


@pytest.mark.parametrize(
    ("pooling_mode", "expected"),
    [
        (PoolingMode.SUM, [[6, 8, 3, 4], [0, 0, 2, 4]]),
        (PoolingMode.MEAN, [[3, 4, 1.5, 2], [0, 0, 1, 2]]),
        (PoolingMode.NONE, [[1, 2], [5, 6], [3, 4], [0, 0], [1, 2], [1, 2]]),
    ],
)
def test_a_small_example_in_full(pooling_mode, expected):
    module = make_module([(3, 2), (2, 2)], counting, pooling_mode=pooling_mode)
    batch = batch_of([[0, 2], [], [1, -1], [0, 0]])
    assert module(**batch.arguments(DEVICE)).tolist() == expected


def test_weights_start_at_zero():
    module = TableBatchedEmbeddingBags([(3, 5)], device=DEVICE)
    assert module(**batch_of([[0, 1, 2]]).arguments(DEVICE)).tolist() == [[0] * 5]


@pytest.mark.parametrize("output_dtype", PRECISIONS)
@pytest.mark.parametrize("weights_precision", PRECISIONS)
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
def test_every_pairing_of_precisions(pooling_mode, weights_precision, output_dtype):
    CheckedModule(
        TABLES,
        pooling_mode=pooling_mode,
        weights_precision=weights_precision,
        output_dtype=output_dtype,
    ).train(max_length=9)


@pytest.mark.parametrize("precision", [SparseType.FP16, SparseType.BF16])
def test_a_bag_is_summed_in_fp32(precision):
    """A 16-bit sum of ones would stall at 2048 or at 256."""
    module = make_module([(1, 8)], torch.ones, weights_precision=precision, output_dtype=precision)
    assert module(**batch_of([[0] * 4096]).arguments(DEVICE)).tolist() == [[4096] * 8]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
def test_infinity_and_nan_reach_only_the_bags_that_read_them(pooling_mode, precision):
    table = torch.tensor([[torch.nan], [torch.inf], [1.0]]).expand(3, 5)
    module = make_module(
        [(3, 5)],
        lambda *_: table,
        pooling_mode=pooling_mode,
        weights_precision=precision,
        output_dtype=precision,
    )
    output = module(**batch_of([[0], [1], [2], [-1]]).arguments(DEVICE))
    expected = torch.cat([table, torch.zeros(1, 5)])
    torch.testing.assert_close(output.float().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("offsets_dtype", INTEGER_DTYPES)
@pytest.mark.parametrize("indices_dtype", INTEGER_DTYPES)
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
def test_any_mix_of_integer_types(pooling_mode, indices_dtype, offsets_dtype):
    checked = CheckedModule(TABLES, pooling_mode=pooling_mode)
    for _ in range(2):
        batch = checked.random_batch(padding=0.2)
        batch.indices = batch.indices.to(indices_dtype)
        batch.offsets = batch.offsets.to(offsets_dtype)
        checked.step(batch)


def every_other(tensor):
    """The same values in every other element along the last dimension."""
    return torch.stack([torch.full_like(tensor, 99), tensor], dim=-1)[..., 1]


def unaligned(tensor):
    """The same values, contiguous, one element past an aligned address."""
    return torch.cat([tensor.new_full([1], 99), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("layout", [every_other, unaligned])
@pytest.mark.parametrize(
    "argument", ["indices", "offsets", "per_sample_weights", "feature_requires_grad"]
)
def test_an_input_may_be_a_view(argument, layout):
    checked = CheckedModule(TABLES)
    batch = checked.random_batch(weighted=True)
    batch.feature_requires_grad = torch.tensor([1, 0, 1], dtype=torch.int32)
    checked.step(replace(batch, **{argument: layout(getattr(batch, argument))}))


GRADIENT_LAYOUTS = {
    "every_other": every_other,
    "unaligned": unaligned,
    "transposed": lambda values: values.t().contiguous().t(),
    "slice_of_columns": lambda values: torch.cat([values[:, :3], values], dim=1)[:, 3:],
    "expanded_row": lambda values: values[:1].expand_as(values),
    "expanded_column": lambda values: values[:, :1].expand_as(values),
    "expanded_scalar": lambda values: values[0, 0].expand_as(values),
}


@pytest.mark.parametrize("layout", GRADIENT_LAYOUTS)
@pytest.mark.parametrize("output_dtype", [SparseType.FP32, SparseType.BF16])
@pytest.mark.parametrize("pooling_mode", [PoolingMode.SUM, PoolingMode.NONE])
def test_the_output_gradient_may_be_a_view(pooling_mode, output_dtype, layout):
    checked = CheckedModule(
        [(9, 32), (5, 32)], pooling_mode=pooling_mode, output_dtype=output_dtype
    )
    checked.step(
        checked.random_batch(weighted=pooling_mode == PoolingMode.SUM),
        lambda *shape: GRADIENT_LAYOUTS[layout](uniform(*shape).to(checked.output_dtype)),
    )


def test_a_step_leaves_the_callers_gradient_alone():
    module = make_module(TABLES, pooling_mode=PoolingMode.MEAN, gradient_clipping=True)
    output = module(**batch_of([[0, 1], [2, 2], [3]]).arguments(DEVICE))
    gradient = 5 * uniform(*output.shape).to(DEVICE)
    before = gradient.clone()
    output.backward(gradient)
    assert_same_bits([gradient], [before])


@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize(
    "feature_table_map", [[0, 0, 1, 2], [2, 0, 1, 0, 2, 2], [2, 1, 0]], ids=str
)
def test_features_share_tables_in_any_order(feature_table_map, pooling_mode):
    # Adagrad is not linear in the gradient, so it shows a row updated once per feature.
    CheckedModule(
        TABLES if pooling_mode == PoolingMode.NONE else [(11, 5), (3, 20), (6, 8)],
        feature_table_map=feature_table_map,
        pooling_mode=pooling_mode,
        optimizer=OptimType.EXACT_ADAGRAD,
    ).train()


MALFORMED = {
    "2-D indices": {"indices": torch.zeros(3, 1, dtype=torch.int64)},
    "float indices": {"indices": torch.zeros(3)},
    "int16 indices": {"indices": torch.zeros(3, dtype=torch.int16)},
    "2-D offsets": {"offsets": torch.arange(4)[None]},
    "float offsets": {"offsets": torch.arange(4.0)},
    "no offsets": {"offsets": torch.arange(0)},
    "bags not a multiple of features": {"offsets": torch.tensor([0, 1, 2, 3, 3])},
    "too few per-sample weights": {"per_sample_weights": torch.ones(2)},
    "too many per-sample weights": {"per_sample_weights": torch.ones(4)},
    "integer per-sample weights": {"per_sample_weights": torch.ones(3, dtype=torch.int32)},
    "too few feature flags": {
        "per_sample_weights": torch.ones(3),
        "feature_requires_grad": torch.ones(2, dtype=torch.int32),
    },
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_argument_raises_and_changes_nothing(fault):
    module = make_module(TABLES)
    before = snapshot(module)
    batch = replace(batch_of([[0], [1], [2]]), **MALFORMED[fault])
    with pytest.raises(OP_ERRORS):
        module(**batch.arguments(DEVICE))
    assert_same_bits(snapshot(module), before)
