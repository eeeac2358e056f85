"""How FP32 results are stored in 16 bits: stochastically, or to the nearest value."""

import pytest
import torch

from support.batches import batch_of, small_integers
from support.harness import DTYPES, assert_same_bits, make_module, run_step, snapshot
from torch_tbe import OptimType, SparseType

pytestmark = pytest.mark.kernels

HALF_PRECISIONS = [SparseType.FP16, SparseType.BF16]
ROWS, DIM = 32, 131
EVERY_ROW = batch_of([range(ROWS)])
FP16_SUBNORMAL_SPACING = 2.0**-24


def filled_with(value):
    return lambda *shape: torch.full(shape, value)


def stepper(start, precision, tables=1, **options):
    """Plain SGD, so that a step adds exactly the negated gradient."""
    return make_module(
        [(ROWS, DIM)] * tables,
        filled_with(start),
        weights_precision=precision,
        learning_rate=1.0,
        **options,
    )


def halfway_step(precision):
    """The gradient that takes 1 halfway to the next value up, where rounding is a coin toss."""
    return filled_with(-torch.finfo(DTYPES[precision]).eps / 2)


def assert_share(events, probability):
    """Holds the share of true events to five standard deviations."""
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert events.double().mean().item() == pytest.approx(probability, abs=5 * deviation)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_a_thousand_tiny_updates_add_up(precision):
    module = make_module([(1, 512)], torch.ones, weights_precision=precision, learning_rate=1e-5)
    for _ in range(1000):
        run_step(module, batch_of([[0]]), torch.ones)
    # An element falls by 0.01 in random jumps of one spacing, so this is its variance.
    variance = 0.01 * torch.finfo(DTYPES[precision]).eps / 2
    mean = snapshot(module)[0].double().mean().item()
    assert mean == pytest.approx(0.99, abs=5 * (variance / 512) ** 0.5)


@pytest.mark.parametrize("fraction", [1 / 16, 1 / 2, 7 / 8])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("precision", "start", "spacing"),
    [
        (SparseType.FP16, 1.0, 2.0**-10),
        (SparseType.FP16, 2 - 2.0**-10, 2.0**-10),
        (SparseType.FP16, 1000.0, 0.5),
        (SparseType.FP16, 0.0, FP16_SUBNORMAL_SPACING),
        (SparseType.FP16, 5 * FP16_SUBNORMAL_SPACING, FP16_SUBNORMAL_SPACING),
        (SparseType.FP16, 1023 * FP16_SUBNORMAL_SPACING, FP16_SUBNORMAL_SPACING),
        (SparseType.BF16, 1.0, 2.0**-7),
        (SparseType.BF16, 2 - 2.0**-7, 2.0**-7),
        (SparseType.BF16, 2.0**-40, 2.0**-47),
    ],
)
def test_each_neighbour_is_as_likely_as_it_is_near(precision, start, spacing, sign, fraction):
    module = stepper(sign * start, precision)
    run_step(module, EVERY_ROW, filled_with(-sign * fraction * spacing))
    magnitudes = sign * snapshot(module)[0].double()
    assert magnitudes.unique().tolist() == [start, start + spacing]
    assert_share(magnitudes > start, fraction)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_values_that_fit_are_stored_exactly(precision):
    module = stepper(3.0, precision)
    gradient = small_integers(1, DIM)
    run_step(module, EVERY_ROW, lambda *_: gradient)
    assert torch.equal(snapshot(module)[0].float(), (3 - gradient).expand(ROWS, DIM))


@pytest.mark.parametrize("stochastic_rounding", [False, True])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_infinity_and_nan_survive(precision, value, stochastic_rounding):
    module = stepper(0.0, precision, stochastic_rounding=stochastic_rounding)
    run_step(module, EVERY_ROW, filled_with(-value))
    expected = torch.full([ROWS, DIM], value)
    torch.testing.assert_close(snapshot(module)[0].float(), expected, equal_nan=True)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_rounding_is_to_nearest_even_when_switched_off(precision):
    module = stepper(0.0, precision, stochastic_rounding=False)
    # Values from FP16's subnormals to past its range, and a row that is full of ties.
    values = torch.randn(ROWS, DIM) * 2.0 ** torch.randint(-28, 18, [ROWS, DIM])
    values[0] = 1 + torch.arange(DIM) * torch.finfo(DTYPES[precision]).eps / 2
    run_step(module, batch_of([[row] for row in range(ROWS)]), lambda *_: -values)
    assert torch.equal(snapshot(module)[0], values.to(DTYPES[precision]))


@pytest.mark.parametrize("optimizer", [OptimType.EXACT_ADAGRAD, OptimType.EXACT_ROWWISE_ADAGRAD])
def test_bf16_states_are_rounded_stochastically_too(optimizer):
    module = make_module(
        [(1000, 2)],
        optimizer=optimizer,
        optimizer_state_dtypes={"momentum1": SparseType.BF16},
        initial_accumulator_value=2.0,
    )
    # The square of this gradient is a quarter of the spacing at 2.
    run_step(module, batch_of([range(1000)]), filled_with(2.0**-4))
    assert_share(snapshot(module)[1] > 2, 1 / 4)


def coin_tosses(precision, seed=0, updates=0, tables=1, batch=None):
    torch.manual_seed(seed)
    module = stepper(1.0, precision, tables)
    module.set_optimizer_step(updates)
    run_step(module, batch or batch_of([range(ROWS)] * tables), halfway_step(precision))
    return torch.stack(snapshot(module)) > 1


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_the_seed_comes_from_torchs_generator(precision):
    assert_same_bits([coin_tosses(precision, seed=1)], [coin_tosses(precision, seed=1)])
    assert_share(coin_tosses(precision, seed=1) == coin_tosses(precision, seed=2), 1 / 2)


@pytest.mark.parametrize("updates", [1, 2**32])
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_steps_toss_independently(precision, updates):
    assert_share(coin_tosses(precision) == coin_tosses(precision, updates=updates), 1 / 2)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_tables_and_rows_toss_independently(precision):
    tosses = coin_tosses(precision, tables=2)
    assert_share(tosses[0] == tosses[1], 1 / 2)
    assert_share(tosses[:, 1:] == tosses[:, :-1], 1 / 2)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_any_two_columns_toss_independently(precision):
    module = make_module([(1000, 65)], torch.ones, weights_precision=precision, learning_rate=1.0)
    run_step(module, batch_of([range(1000)]), halfway_step(precision))
    tosses = snapshot(module)[0] > 1
    for column in (1, 2, 4, 8, 16, 32, 64):
        assert_share(tosses[:, column] == tosses[:, 0], 1 / 2)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_an_elements_toss_does_not_depend_on_the_rest_of_the_batch(precision):
    rows = [20, 3, 11]
    alone = coin_tosses(precision, batch=batch_of([[row] for row in rows]))
    assert torch.equal(alone[0, rows], coin_tosses(precision)[0, rows])
