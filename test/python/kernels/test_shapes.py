"""Tables and batches of awkward sizes: narrow, wide, empty, unused, large."""

import pytest
import torch

from support.batches import Batch, batch_of
from support.harness import FUSED_OPTIMIZERS, POOLING_MODES, PRECISIONS, CheckedModule
from torch_tbe import OptimType, PoolingMode, SparseType, WeightDecayMode

pytestmark = pytest.mark.kernels

DIMS = [1, 3, 4, 36, 128, 1028, 4096]
FUSED_AND_SPARSE = [OptimType.EXACT_ROWWISE_ADAGRAD, OptimType.NONE]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("dim", DIMS)
def test_one_dim(dim, pooling_mode, precision):
    CheckedModule(
        [(7, dim), (3, dim)],
        pooling_mode=pooling_mode,
        weights_precision=precision,
        output_dtype=precision,
        optimizer=OptimType.PARTIAL_ROWWISE_ADAM,
    ).train(steps=2, batch_size=3, weighted=pooling_mode == PoolingMode.SUM)


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("optimizer", [*FUSED_OPTIMIZERS, OptimType.NONE])
def test_narrow_and_wide_tables_side_by_side(optimizer, precision):
    tables = [(5, dim) for dim in DIMS]
    checked = CheckedModule(tables, optimizer=optimizer, weights_precision=precision)
    checked.train(steps=2, batch_size=3, weighted=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_the_dims_that_have_unrolled_kernels(optimizer, precision):
    """Each table has rows that are read once and several times, and two features."""
    tables = [(12, dim) for dim in (8, 16, 32, 64, 128)]
    checked = CheckedModule(
        tables,
        feature_table_map=[0, 1, 2, 3, 4] * 2,
        optimizer=optimizer,
        weights_precision=precision,
    )
    checked.train(steps=2, batch_size=3)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        (OptimType.EXACT_SGD, SparseType.FP32),
        (OptimType.EXACT_ROWWISE_ADAGRAD, SparseType.FP16),
        (OptimType.LAMB, SparseType.BF16),
        (OptimType.NONE, SparseType.FP32),
    ],
)
def test_every_dim_up_to_140(optimizer, precision):
    """Meets every length of a vector's tail, at every alignment of row and output."""
    tables = [(3, dim) for dim in range(1, 141)]
    checked = CheckedModule(
        tables, optimizer=optimizer, weights_precision=precision, output_dtype=precision
    )
    checked.train(steps=2, batch_size=2, weighted=True)


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.BF16])
@pytest.mark.parametrize("dim", [255, 256, 257, 511, 512, 513, 1023, 1024, 1025, 2049])
def test_widest_table_around_a_power_of_two(dim, precision):
    checked = CheckedModule(
        [(4, dim), (4, 8)],
        optimizer=OptimType.PARTIAL_ROWWISE_LAMB,
        weights_precision=precision,
        max_norm=5.0,
    )
    checked.train(steps=2, batch_size=3, weighted=True)


@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
def test_every_bag_length_up_to_70(pooling_mode):
    bags = [torch.randint(500, [length]).tolist() for length in range(71)]
    CheckedModule([(500, 12)], pooling_mode=pooling_mode).step(batch_of(bags))


EMPTY_BATCHES = {
    "some bags": [[], [1], [2, 0], [], [], [1]],
    "first feature": [[], [], [1], [2], [0], [0, 1]],
    "middle feature": [[1], [2], [], [], [0], [0, 1]],
    "last feature": [[1], [2], [0], [0, 1], [], []],
    "every bag": [[]] * 6,
    "only padding": [[-1], [-1, -1], [], [-1], [], [-1]],
    "no bags": [],
}


@pytest.mark.parametrize("optimizer", [OptimType.ADAM, OptimType.NONE])
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("empty", EMPTY_BATCHES)
def test_emptiness(empty, pooling_mode, optimizer):
    checked = CheckedModule([(3, 6)] * 3, pooling_mode=pooling_mode, optimizer=optimizer)
    batch = batch_of(EMPTY_BATCHES[empty])
    if pooling_mode == PoolingMode.MEAN:
        batch.per_sample_weights = torch.rand(len(batch.indices))
    checked.train(steps=1)
    checked.step(batch)
    checked.train(steps=1)


@pytest.mark.parametrize("optimizer", FUSED_AND_SPARSE)
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("rows", [[0, 5, 4], [5, 0, 0, 4], [5, 4, 0], [0]], ids=str)
def test_tables_without_rows(rows, pooling_mode, optimizer):
    tables = [(count, 6) for count in rows]
    CheckedModule(tables, pooling_mode=pooling_mode, optimizer=optimizer).train(steps=2)


@pytest.mark.parametrize("optimizer", FUSED_AND_SPARSE)
def test_tables_that_no_feature_uses(optimizer):
    tables = [(4, 3), (5, 8), (6, 300), (7, 4), (2, 2)]
    CheckedModule(tables, feature_table_map=[3, 1], optimizer=optimizer).train()


@pytest.mark.parametrize("rows", [1, 255, 256, 257, 2047, 2048, 2049, 65535, 65536, 65537])
def test_first_and_last_row_stay_apart_from_padding(rows):
    """A sort on just the bits needed is most easily wrong at a power of two."""
    checked = CheckedModule([(rows, 2)], optimizer=OptimType.EXACT_ADAGRAD)
    last = rows - 1
    checked.step(batch_of([[last, -1, 0], [-1, last // 2, last], [0, -1, last]]))


@pytest.mark.parametrize("optimizer", FUSED_AND_SPARSE)
def test_many_ids_over_a_table_of_millions_of_rows(optimizer):
    rows = 2**22 + 1001
    checked = CheckedModule([(9, 2), (rows, 2)], feature_table_map=[1], optimizer=optimizer)
    # Ids that recur, and pairs that differ only in their highest bit, show a faulty sort.
    low = torch.randint(1001, [5_000])
    indices = torch.cat([torch.randint(rows, [20_000]).repeat(2), low, low + 2**22])
    checked.step(Batch(indices[torch.randperm(50_000)], torch.arange(0, 50_001, 10)))


def test_many_features():
    checked = CheckedModule(
        [(50, 4), (70, 6), (90, 1)],
        feature_table_map=torch.randint(3, [300]).tolist(),
        optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
        weight_decay=0.3,
        weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
    )
    checked.train(steps=2, batch_size=2, max_length=2)
