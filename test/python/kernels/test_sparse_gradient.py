"""OptimType.NONE: no update, and a sparse gradient on the weight buffer."""

import pytest
import torch

from support.batches import batch_of, random_batch, small_integers
from support.harness import (
    DEVICE,
    PRECISIONS,
    CheckedModule,
    assert_close,
    make_module,
    run_step,
    snapshot,
)
from support.reference import Reference
from torch_tbe import OptimType

pytestmark = pytest.mark.kernels


def unfused(tables, **options):
    return make_module(tables, optimizer=OptimType.NONE, **options)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_sorted_entry_per_distinct_row(precision):
    module = unfused([(5, 2), (4, 2)], feature_table_map=[1, 0, 1], weights_precision=precision)
    run_step(module, batch_of([[3, 0, 3], [4, -1, 1], [3]]), torch.ones)

    assert isinstance(module.weights_dev, torch.nn.Parameter)
    gradient = module.weights_dev.grad
    assert (gradient.layout, gradient.shape) == (torch.sparse_coo, (9, 2))
    assert gradient.dtype == torch.float32
    assert gradient.is_coalesced()
    assert gradient.indices().tolist() == [[1, 4, 5, 8]]
    assert gradient.values().tolist() == [[1, 1], [1, 1], [1, 1], [3, 3]]


def test_mixed_dims_are_cut_into_entries_of_their_common_divisor():
    module = unfused([(2, 4), (3, 6)])
    run_step(module, batch_of([[1], [2, 0]]), lambda *_: torch.arange(10.0)[None])

    gradient = module.weights_dev.grad
    assert gradient.shape == module.weights_dev.shape == (13, 2)
    assert gradient.is_coalesced()
    assert gradient.indices().tolist() == [[2, 3, 4, 5, 6, 10, 11, 12]]
    assert gradient.values().flatten().tolist() == [*range(10), *range(4, 10)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dims", [[8, 8, 8], [12, 4, 40], [3, 7, 64]], ids=str)
def test_the_gradient_of_each_table(dims, precision):
    checked = CheckedModule(
        list(zip([9, 30, 4], dims, strict=True)),
        feature_table_map=[2, 0, 1, 2],
        optimizer=OptimType.NONE,
        weights_precision=precision,
    )
    checked.train(weighted=True, padding=0.1)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dims", [[4, 4], [6, 9]], ids=str)
def test_gradients_accumulate_across_backward_calls(dims, precision):
    module = unfused([(8, dim) for dim in dims], weights_precision=precision)
    reference = Reference(module.split_embedding_weights(), optimizer=OptimType.NONE)
    totals = [torch.zeros_like(table) for table in reference.weights]
    for _ in range(3):
        batch, gradient = random_batch([8, 8], 2), small_integers(2, sum(dims))
        run_step(module, batch, lambda *_, g=gradient: g)
        expected = reference.backward(reference.forward(**batch.arguments()), gradient)
        for total, ids, rows in zip(totals, expected.ids, expected.rows, strict=True):
            total[ids] += rows

    for actual, total in zip(module.split_embedding_gradients(), totals, strict=True):
        assert torch.equal(actual.to_dense().cpu().double(), total)


def test_torchs_sgd_on_the_gradient_equals_the_fused_step():
    tables = [(8, 6), (5, 9)]
    fused, module = make_module(tables, torch.ones), unfused(tables, fill=torch.ones)
    optimizer = torch.optim.SGD([module.weights_dev], lr=fused.get_learning_rate())
    for _ in range(3):
        batch, gradient = random_batch([8, 5]), torch.randn(5, 15)
        optimizer.zero_grad()
        for each in (fused, module):
            run_step(each, batch, lambda *_, g=gradient: g)
        optimizer.step()
    for actual, expected in zip(snapshot(module), snapshot(fused), strict=True):
        assert_close(actual, expected)


def gradient_with_hint(hint):
    module = unfused([(5, 2), (4, 4)])
    arguments = batch_of([[3, 0, 3], [1, 1]]).arguments(DEVICE)
    module(**arguments, total_unique_indices=hint).sum().backward()
    return [table.to_dense().tolist() for table in module.split_embedding_gradients()]


@pytest.mark.parametrize("hint", [None, 0, 2, 3, 4, 100])
def test_the_gradient_is_whole_whatever_total_unique_indices_says(hint):
    """Three distinct rows are read: 3 twice and 0 once in the first table, 1 twice in the other."""
    first = [[times] * 2 for times in (1, 0, 0, 2, 0)]
    second = [[times] * 4 for times in (0, 2, 0, 0)]
    assert gradient_with_hint(hint) == [first, second]
