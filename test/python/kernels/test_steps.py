"""What counts as a step, and which learning rate it takes. Adam's rule shows the count."""

import pytest
import torch

from support.batches import batch_of
from support.harness import DEVICE, CheckedModule, assert_same_bits, snapshot
from torch_tbe import OptimType

pytestmark = pytest.mark.kernels


@pytest.fixture
def checked():
    return CheckedModule([(6, 5), (4, 8)], optimizer=OptimType.ADAM)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_forward_alone_changes_nothing(checked, context):
    checked.train(steps=2)
    before = snapshot(checked.module)
    with context():
        checked.module(**checked.random_batch().arguments(DEVICE))
    assert checked.module.get_optimizer_step() == 2
    assert_same_bits(snapshot(checked.module), before)
    checked.train(steps=1)


def test_two_lookups_make_two_updates(checked):
    _, first = checked.forward(checked.random_batch())
    _, second = checked.forward(checked.random_batch(batch_size=2))
    second()
    first()
    assert checked.module.get_optimizer_step() == 2


def test_two_backward_calls_make_two_updates(checked):
    _, backward = checked.forward(checked.random_batch())
    backward(retain_graph=True)
    backward()
    assert checked.module.get_optimizer_step() == 2


def test_an_empty_batch_counts_as_a_step(checked):
    checked.step(batch_of([]))
    checked.step(batch_of([[], []]))
    assert checked.module.get_optimizer_step() == 2


@pytest.mark.parametrize("updates", [0, 7, 2**24 + 1, 2**40])
def test_set_optimizer_step_sets_the_updates_so_far(checked, updates):
    checked.train(steps=1)
    checked.set_optimizer_step(updates)
    checked.train(steps=2)
    assert checked.module.get_optimizer_step() == updates + 2


def test_a_new_learning_rate_holds_from_the_next_step(checked):
    for learning_rate in (0.5, 0.0, 0.02):
        checked.set_learning_rate(learning_rate)
        checked.train(steps=1)


def test_a_step_takes_the_learning_rate_of_its_forward_call(checked):
    _, first = checked.forward(checked.random_batch())
    checked.set_learning_rate(0.5)
    _, second = checked.forward(checked.random_batch())
    checked.set_learning_rate(0.003)
    first()
    second()
