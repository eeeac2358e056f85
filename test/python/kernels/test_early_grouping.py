"""On CUDA, forward starts to sort the ids for backward. Nothing in between may change a result."""

import pytest
import torch

from support.batches import Batch, random_batch, uniform
from support.harness import (
    DEVICE,
    OP_ERRORS,
    POOLING_MODES,
    CheckedModule,
    assert_close,
    assert_same_bits,
    run_step,
    snapshot,
)
from support.lockstep import fixed_gradient, twins
from torch_tbe import PoolingMode

pytestmark = pytest.mark.kernels

TABLES = [(50, 8), (9, 8)]
ROWS = [rows for rows, _ in TABLES]


def sliced_from_a_wider_matrix(offset, gap):
    return lambda rows, columns: uniform(rows, offset + columns + gap)[:, offset : offset + columns]


GRADIENT_LAYOUTS = {
    "aligned slice": sliced_from_a_wider_matrix(4, 8),
    "odd slice": sliced_from_a_wider_matrix(1, 2),
    "one row for all": lambda rows, columns: uniform(columns).expand(rows, columns),
}


@pytest.mark.parametrize("layout", GRADIENT_LAYOUTS)
@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
def test_the_gradient_may_be_laid_out_otherwise_than_the_output(pooling_mode, layout):
    checked = CheckedModule(TABLES, pooling_mode=pooling_mode)
    batch = checked.random_batch(batch_size=150, weighted=pooling_mode == PoolingMode.MEAN)
    checked.step(batch, lambda *shape: GRADIENT_LAYOUTS[layout](*shape))


def test_several_lookups_may_await_their_backward_and_others_never_get_one():
    checked = CheckedModule(TABLES)
    for _ in range(10):
        backwards = [checked.forward(checked.random_batch())[1] for _ in range(4)]
        del backwards[1]
        for backward in reversed(backwards):
            backward()


def test_a_second_backward_has_the_same_ids_and_learning_rate():
    checked = CheckedModule(TABLES)
    _, backward = checked.forward(checked.random_batch())
    checked.set_learning_rate(0.7)
    backward(retain_graph=True)
    backward()


def test_ids_that_a_hook_has_saved_may_be_overwritten_after_forward():
    plain, hooked = twins(TABLES)
    batch = random_batch(ROWS, batch_size=30)
    run_step(plain, batch, fixed_gradient)
    arguments = batch.arguments(DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        output = hooked(**arguments)
    arguments["indices"].zero_()
    arguments["offsets"].zero_()
    output.backward(fixed_gradient(*output.shape).to(DEVICE))
    assert_same_bits(snapshot(hooked), snapshot(plain))


def test_backward_trains_the_tables_where_they_lie_by_then():
    plain, moved = twins(TABLES)
    batch = random_batch(ROWS, batch_size=30)
    run_step(plain, batch, fixed_gradient)
    output = moved(**batch.arguments(DEVICE))
    old_memory = moved.weights_dev.detach()
    moved.weights_dev.set_(old_memory.clone())  # as offloading does
    output.backward(fixed_gradient(*output.shape).to(DEVICE))
    assert_same_bits(snapshot(moved), snapshot(plain))


def test_an_output_that_is_kept_does_not_keep_the_sorted_ids():
    (module,) = twins(TABLES, count=1)
    output = module(**random_batch(ROWS).arguments(DEVICE))
    output.sum().backward()
    assert output.grad_fn.grouping is None


def test_update_refuses_a_grouping_that_no_lookup_made():
    weights, tables = torch.ones(4, device=DEVICE), torch.tensor([[1, 4, 1, 0, 0, 4]])
    ids = Batch(torch.tensor([0]), torch.tensor([0, 1])).arguments(DEVICE)
    batch = ([weights], tables, torch.tensor([0]), ids["indices"], ids["offsets"], None, [], 0)
    clock = weights.new_ones(1, dtype=torch.float64), ids["indices"].new_zeros(1)
    with pytest.raises(OP_ERRORS, match="grouping must be None, or come from the module"):
        torch.ops.tbe.update(
            *batch, weights[None] + 1, None, "exact_sgd", [], *clock, grouping=torch.zeros(1)
        )
    assert_close(weights, torch.ones(4))
