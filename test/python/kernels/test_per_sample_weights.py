"""Per-sample weights, and the gradient that they get."""

import pytest
import torch

from support.batches import batch_of, uniform
from support.harness import (
    DEVICE,
    DTYPES,
    OP_ERRORS,
    POOLED_MODES,
    PRECISIONS,
    CheckedModule,
    make_module,
)
from torch_tbe import OptimType, PoolingMode

pytestmark = pytest.mark.kernels

TABLES = [(6, 5), (9, 40), (4, 16)]


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pooling_mode", POOLED_MODES)
def test_every_precision(pooling_mode, precision, dtype):
    checked = CheckedModule(
        TABLES, pooling_mode=pooling_mode, weights_precision=precision, output_dtype=precision
    )
    for _ in range(2):
        batch = checked.random_batch(weighted=True, padding=0.2)
        batch.per_sample_weights = batch.per_sample_weights.to(dtype)
        checked.step(batch)


def test_a_weighted_mean_divides_by_the_length():
    module = make_module([(2, 1)], torch.ones, pooling_mode=PoolingMode.MEAN)
    batch = batch_of([[0, 1, 1, -1]], per_sample_weights=torch.tensor([1.0, 2.0, 3.0, 100.0]))
    assert module(**batch.arguments(DEVICE)).tolist() == [[6 / 4]]


def test_the_gradient_comes_from_the_rows_before_the_update():
    module = make_module([(1, 4)], torch.ones, learning_rate=100.0)
    arguments = batch_of([[0, 0]], per_sample_weights=torch.ones(2)).arguments(DEVICE)
    module(**arguments).sum().backward()
    assert arguments["per_sample_weights"].grad.tolist() == [4, 4]


def test_weights_that_ask_for_no_gradient_still_scale_the_update():
    module = make_module([(2, 1)], torch.zeros, learning_rate=1.0)
    arguments = batch_of([[0, 1]], per_sample_weights=torch.tensor([2.0, -3.0])).arguments(DEVICE)
    arguments["per_sample_weights"].requires_grad_(False)
    module(**arguments).sum().backward()
    assert module.split_embedding_weights()[0].tolist() == [[-2], [3]]


def test_a_weight_of_zero_still_updates_its_row():
    checked = CheckedModule([(3, 4)], optimizer=OptimType.ADAM, weight_decay=0.5)
    checked.step(batch_of([[0, 1]], per_sample_weights=torch.tensor([0.0, 1.0])))


@pytest.mark.parametrize("batch_size", [4, [[2, 1], [0, 3], [4, 0], [1, 1]]], ids=["fixed", "vbe"])
@pytest.mark.parametrize("flags", [[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], ids=str)
def test_feature_requires_grad_zeroes_only_this_gradient(flags, batch_size):
    checked = CheckedModule(TABLES, feature_table_map=[0, 1, 2, 0])
    batch = checked.random_batch(batch_size=batch_size, weighted=True)
    batch.feature_requires_grad = torch.tensor(flags, dtype=torch.int32)
    checked.step(batch)


def test_feature_requires_grad_does_nothing_without_weights():
    checked = CheckedModule(TABLES)
    batch = checked.random_batch()
    batch.feature_requires_grad = torch.zeros(3, dtype=torch.int32)
    checked.step(batch)


def test_a_sequence_refuses_them():
    module = make_module([(3, 4)], pooling_mode=PoolingMode.NONE)
    batch = batch_of([[0, 1]], per_sample_weights=uniform(2))
    with pytest.raises(OP_ERRORS, match="per_sample_weights"):
        module(**batch.arguments(DEVICE))
