"""The ops that sum gradients by row and that pay rows their decay, against float64."""

import pytest
import torch

from support.harness import DEVICE, PRECISIONS, assert_close, assert_same_bits, make_module
from support.lockstep import GLOBAL_DECAY
from torch_tbe import _ops, pack_bags

pytestmark = pytest.mark.kernels


def row_gradients(shapes, features, ids, frozen=()):
    """`ids` has a bag of one for each feature and sample. Returns the op's sums, and torch's."""
    tables = [torch.zeros(shape, device=DEVICE) for shape in shapes]
    layout = _ops.TableLayout.of(_ops.places_in_own_tensors([t] for t in tables), features, frozen)
    dims = [shapes[table][1] for table in features]
    gradient = torch.rand(len(ids[0]), sum(dims)) - 0.5
    batch = _ops.Batch(*pack_bags(ids, DEVICE), None, [])
    sums = _ops.row_gradients(tables, layout, batch, gradient.to(DEVICE), max_gradient=None)
    dense = [torch.zeros(shape, dtype=torch.float64) for shape in shapes]
    for table, own, values in zip(features, ids, gradient.split(dims, 1), strict=True):
        dense[table].index_add_(0, own, values.double())
    return sums.split([dim for _, dim in shapes]), dense


@pytest.mark.parametrize("dims", [(1, 64, 5, 3), (8, 16, 8, 300)], ids=str)
@pytest.mark.parametrize("frozen", [(), (0,), (1, 3)], ids=str)
def test_each_distinct_row_gets_one_sum_and_each_table_a_count(dims, frozen):
    shapes, features = list(zip((9, 40, 4, 1), dims, strict=True)), [1, 0, 3, 1]
    ids = [torch.randint(shapes[table][0], [30]) for table in features]
    parts, dense = row_gradients(shapes, features, ids, frozen)
    for table, (rows, values) in enumerate(parts):
        read = {
            id for t, own in zip(features, ids, strict=True) if t == table for id in own.tolist()
        }
        assert rows.tolist() == ([] if table in frozen else sorted(read))
        assert_close(values, dense[table][rows.cpu()])


def test_a_batch_without_ids_gives_no_rows():
    parts, _ = row_gradients([(3, 2), (4, 6)], [0, 1], [torch.empty(0, dtype=torch.int64)] * 2)
    assert [list(values.shape) for _, values in parts] == [[0, 2], [0, 6]]


def pending(start_iter=0, lower_bound=0.0):
    """After 6 updates, in each of which a row shrinks to 0.95 of itself."""
    rate = torch.tensor([0.1], dtype=torch.float64, device=DEVICE)
    return _ops.PendingDecay(rate, torch.tensor([6], device=DEVICE), 0.5, start_iter, lower_bound)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("lower_bound", [0.0, 0.85])
def test_rows_get_the_decay_of_the_steps_that_they_missed(precision, lower_bound):
    weights = torch.rand(4, 70).to(DEVICE, precision.as_dtype())
    factors = torch.tensor([1, max(0.95**5, lower_bound), 0.95, 1], dtype=torch.float64)
    expected, prev_iter = (
        weights.cpu() * factors[:, None],
        torch.tensor([0, 1, 5, 6], device=DEVICE),
    )
    _ops.apply_decay(weights, prev_iter, pending(lower_bound=lower_bound))
    assert_close(weights, expected)
    assert prev_iter.tolist() == [0, 6, 6, 6]


def test_nothing_decays_before_start_iter():
    weights, prev_iter = torch.ones(1, 3, device=DEVICE), torch.tensor([1], device=DEVICE)
    _ops.apply_decay(weights, prev_iter, pending(start_iter=8))
    assert (weights.tolist(), prev_iter.tolist()) == ([[1, 1, 1]], [1])


def test_rounding_is_unbiased_and_goes_by_a_rows_id():
    def decayed(ids):
        weights = torch.ones(len(ids), 2000, dtype=torch.bfloat16, device=DEVICE)
        seed, ids = torch.tensor([3], device=DEVICE), torch.tensor(ids, device=DEVICE)
        _ops.apply_decay(weights, torch.full_like(ids, 5), pending(), seed=seed, ids=ids)
        return weights

    first, second = decayed([7, 2**40])
    assert_same_bits([decayed([2**40])[0]], [second])
    assert not torch.equal(first, second)
    # The nearest BF16 is 7.8e-4 below 0.95. The mean of 2,000 draws has a deviation of 3.5e-5.
    assert first.double().mean().item() == pytest.approx(0.95, abs=2e-4)


def test_paying_the_decay_stores_the_very_bits_that_a_lookup_read():
    module = make_module([(40, 5)], **GLOBAL_DECAY)
    for row in range(40):
        module(*pack_bags([[row]], DEVICE)).sum().backward()
    with torch.no_grad():
        read = module(*pack_bags([list(range(40))], DEVICE))
    module.apply_pending_weight_decay()
    assert_same_bits(module.split_embedding_weights(), [read])
