"""Holds the reference itself to PyTorch's embeddings and optimizers."""

import pytest
import torch
from torch.nn import functional

from support.batches import batch_of, random_batch, uniform
from support.reference import Reference
from torch_tbe import OptimType, PoolingMode, WeightDecayMode

ADAM = {"learning_rate": 0.1, "eps": 0.01, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3}
ADAGRAD = {"learning_rate": 0.1, "eps": 0.01, "initial_accumulator_value": 0.2}
L2 = {"weight_decay": 0.3, "weight_decay_mode": WeightDecayMode.L2}


def torch_sgd(weights):
    return torch.optim.SGD(weights, lr=0.1, weight_decay=0.3)


def torch_adagrad(weights):
    return torch.optim.Adagrad(
        weights, lr=0.1, eps=0.01, initial_accumulator_value=0.2, weight_decay=0.3
    )


def torch_adamw(weights):
    return torch.optim.AdamW(weights, lr=0.1, eps=0.01, betas=(0.8, 0.9), weight_decay=0.3)


# In rows of one element, a rowwise rule is its elementwise sibling.
@pytest.mark.parametrize(
    ("optimizer", "options", "dim", "make_torch_optimizer"),
    [
        (OptimType.EXACT_SGD, {"learning_rate": 0.1, **L2}, 5, torch_sgd),
        (OptimType.EXACT_ADAGRAD, ADAGRAD | L2, 5, torch_adagrad),
        (OptimType.EXACT_ROWWISE_ADAGRAD, ADAGRAD | L2, 1, torch_adagrad),
        (OptimType.ADAM, ADAM, 5, torch_adamw),
        (OptimType.PARTIAL_ROWWISE_ADAM, ADAM, 1, torch_adamw),
    ],
)
def test_rules_equal_torchs_when_every_row_trains(optimizer, options, dim, make_torch_optimizer):
    table = uniform(4, dim).double().requires_grad_()
    reference = Reference([table], optimizer=optimizer, **options)
    torch_optimizer = make_torch_optimizer([table])
    batch = batch_of([[0], [1], [2], [3]])
    for _ in range(6):
        table.grad = uniform(4, dim).double()
        reference.backward(reference.forward(**batch.arguments()), table.grad)
        torch_optimizer.step()
    torch.testing.assert_close(reference.weights[0], table.detach())


@pytest.mark.parametrize(
    ("pooling_mode", "weighted"),
    [(PoolingMode.SUM, False), (PoolingMode.SUM, True), (PoolingMode.MEAN, False)],
)
def test_pooling_and_gradients_equal_embedding_bags(pooling_mode, weighted):
    table = uniform(9, 4).double().requires_grad_()
    batch = random_batch([9], batch_size=8, weighted=weighted)
    scales = batch.per_sample_weights.double().requires_grad_() if weighted else None
    expected = functional.embedding_bag(
        batch.indices,
        table,
        batch.offsets,
        mode=pooling_mode.name.lower(),
        per_sample_weights=scales,
        include_last_offset=True,
    )
    gradient = uniform(8, 4).double()
    expected.backward(gradient)

    reference = Reference([table], pooling_mode=pooling_mode, optimizer=OptimType.NONE)
    lookup = reference.forward(**batch.arguments())
    gradients = reference.backward(lookup, gradient)

    torch.testing.assert_close(lookup.output, expected)
    assert torch.equal(gradients.ids[0], batch.indices.unique())
    torch.testing.assert_close(gradients.rows[0], table.grad[gradients.ids[0]])
    if weighted:
        torch.testing.assert_close(gradients.per_sample_weights, scales.grad)


def step_of_one_row(row, gradient, **options):
    reference = Reference([torch.tensor([row])], learning_rate=0.1, **options)
    reference.backward(reference.forward(**batch_of([[0]]).arguments()), torch.tensor([gradient]))
    return reference.weights[0][0].tolist()


def test_lamb_moves_a_row_by_the_learning_rate_times_its_norm():
    row = step_of_one_row([3.0, 4.0], [7.0, 0.0], optimizer=OptimType.LAMB)
    assert row == pytest.approx([3 - 0.1 * 5, 4])


def test_lars_worked_out_on_paper():
    options = {"optimizer": OptimType.LARS_SGD, "eta": 0.6, "weight_decay": 0.2}
    rate = 0.1 * 0.6 * 5 / (2 + 0.2 * 5)
    row = step_of_one_row([3.0, 4.0], [0.0, 2.0], **options)
    assert row == pytest.approx([3 - rate * 0.6, 4 - rate * 2.8])
