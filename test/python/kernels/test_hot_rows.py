"""Rows hit so often in one batch that the kernels split their sum.

Weights and gradients are small integers, whose FP32 sums are exact in any order. So the result
must equal the reference's, and one lost or repeated id shows.
"""

import pytest
import torch

from support.batches import Batch, small_integers
from support.harness import FUSED_OPTIMIZERS, CheckedModule, make_module, run_step, snapshot
from support.reference import Reference
from torch_tbe import OptimType, PoolingMode, SparseType

pytestmark = pytest.mark.kernels


def batch_with_hits(hits, bags=64):
    """Row `r` comes `hits[r]` times, spread at random over bags of about equal length."""
    indices = torch.repeat_interleave(torch.tensor(hits))
    offsets = torch.arange(bags + 1) * len(indices) // bags
    return Batch(indices[torch.randperm(len(indices))], offsets)


def assert_sgd_step_is_exact(table, batch, **options):
    module = make_module([table], small_integers, learning_rate=1.0, **options)
    reference = Reference(module.split_embedding_weights(), learning_rate=1.0, **options)
    lookup = reference.forward(**batch.arguments())
    gradient = small_integers(*lookup.output.shape)
    reference.backward(lookup, gradient)

    output = run_step(module, batch, lambda *_: gradient)

    assert torch.equal(output.double(), lookup.output)
    assert torch.equal(snapshot(module)[0].double(), reference.weights[0])


@pytest.mark.parametrize("pooling_mode", [PoolingMode.SUM, PoolingMode.NONE])
def test_a_row_hit_100_000_times(pooling_mode):
    batch = batch_with_hits([3, 100_000, 0, 1], bags=1000)
    assert_sgd_step_is_exact((4, 4), batch, pooling_mode=pooling_mode)


def test_a_bag_of_100_000_ids():
    assert_sgd_step_is_exact((2, 3), batch_with_hits([60_000, 40_000], bags=1))


@pytest.mark.parametrize("length", [32, 64, 128, 256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize("excess", [-1, 0, 1])
def test_one_run_around_a_power_of_two(length, excess):
    assert_sgd_step_is_exact((1, 5), batch_with_hits([length + excess]))


@pytest.mark.parametrize("length", [32, 64, 128, 256, 512, 1024, 2048, 4096])
def test_runs_side_by_side(length):
    hits = [length, length, length - 1, length + 1, 1, 0, length + 1, 2, length, length - 1]
    assert_sgd_step_is_exact((len(hits), 8), batch_with_hits(hits))


@pytest.mark.parametrize("dim", [1, 36, 128, 1028, 4096])
def test_a_hot_row_of_any_width(dim):
    assert_sgd_step_is_exact((3, dim), batch_with_hits([2, 1100, 70], bags=8))


def test_a_hot_row_shared_by_features_with_weights_and_padding():
    batch = batch_with_hits([3000, 5, 5000, 2500], bags=3 * 20)
    batch.indices -= 1
    batch.per_sample_weights = small_integers(len(batch.indices))
    assert_sgd_step_is_exact((3, 6), batch, feature_table_map=[0, 0, 0])


def test_a_hot_row_in_a_variable_batch():
    batch = batch_with_hits([4500, 5, 300], bags=30)
    batch.batch_size_per_feature_per_rank = [[4, 0, 9], [1, 16, 0]]
    assert_sgd_step_is_exact((3, 6), batch, feature_table_map=[0, 0])


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("optimizer", [*FUSED_OPTIMIZERS, OptimType.NONE])
def test_hot_rows_are_updated_once(optimizer, precision):
    checked = CheckedModule(
        [(4, 10), (4, 3)], small_integers, optimizer=optimizer, weights_precision=precision
    )
    for _ in range(2):
        batch = batch_with_hits([4200, 1, 600, 0], bags=2 * 1000)
        checked.step(batch, lambda *shape: small_integers(*shape) / 4096)
