"""Weight decay for the steps that a row sat out."""

import pytest
import torch

from support.batches import batch_of, random_batch, uniform
from support.harness import (
    DEVICE,
    POOLING_MODES,
    PRECISIONS,
    CheckedModule,
    assert_close,
    assert_same_bits,
    make_module,
    run_step,
    snapshot,
)
from torch_tbe import (
    GlobalWeightDecayDefinition,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)

pytestmark = pytest.mark.kernels

TABLES = [(15, 10), (20, 10)]
GLOBAL_DECAY = {"weight_decay": 0.8, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
OPTIMIZERS = [OptimType.EXACT_SGD, OptimType.EXACT_ROWWISE_ADAGRAD, OptimType.ADAM]


def decaying(tables=TABLES, start_iter=0, lower_bound=0.0, **options):
    definition = GlobalWeightDecayDefinition(start_iter=start_iter, lower_bound=lower_bound)
    return CheckedModule(tables, global_weight_decay=definition, **GLOBAL_DECAY | options)


def prev_iter(checked):
    return checked.module.split_optimizer_states()[0][-1].tolist()


def test_a_small_example_in_full():
    """Each step halves a row; the second row sits out two steps, and the third never trains."""
    checked = decaying([(3, 1)], fill=torch.ones, learning_rate=1.0, weight_decay=0.5)
    for ids in ([0, 1], [0], [0]):
        checked.step(batch_of([ids]), torch.zeros)
    output, _ = checked.forward(batch_of([[0], [1], [2]]))
    assert_close(output, torch.tensor([[1 / 8], [1 / 8], [1]]))
    assert_close(snapshot(checked.module)[0], torch.tensor([[1 / 8], [1 / 2], [1]]))
    assert prev_iter(checked) == [3, 1, 0]


def test_sgd_equals_dense_sgd_once_every_row_has_been_updated():
    module = make_module([(12, 6)], learning_rate=0.1, **GLOBAL_DECAY)
    dense = torch.nn.EmbeddingBag.from_pretrained(
        snapshot(module)[0].double(), freeze=False, mode="sum", include_last_offset=True
    )
    optimizer = torch.optim.SGD(dense.parameters(), lr=0.1, weight_decay=0.8)

    for batch in [batch_of([range(12), []]), *(random_batch([12], 2) for _ in range(10))]:
        gradient = uniform(2, 6)
        expected = dense(batch.indices, batch.offsets)
        optimizer.zero_grad()
        expected.backward(gradient.double())
        optimizer.step()
        assert_close(run_step(module, batch, lambda *_, g=gradient: g), expected)

    module.apply_pending_weight_decay()
    assert_close(snapshot(module)[0], dense.weight)


@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("start_iter", "lower_bound"), [(4, 0.0), (0, 0.8), (2, 0.9)])
def test_start_iter_and_lower_bound(start_iter, lower_bound, optimizer, pooling_mode):
    checked = decaying(
        start_iter=start_iter,
        lower_bound=lower_bound,
        optimizer=optimizer,
        pooling_mode=pooling_mode,
    )
    checked.train(steps=9, batch_size=3, weighted=pooling_mode == PoolingMode.MEAN)


def test_prev_iter_is_first_written_at_start_iter():
    checked = decaying([(4, 2)], start_iter=3)
    for row in range(4):
        checked.step(batch_of([[row]]))
    assert prev_iter(checked) == [0, 0, 3, 4]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_eval_mode_reads_the_decay_that_rows_are_owed(optimizer):
    checked = decaying(optimizer=optimizer)
    checked.train(steps=4)
    checked.module.eval()
    checked.forward(checked.random_batch(batch_size=20))
    checked.module.train()
    checked.train(steps=2)


def test_weights_that_are_initialised_again_owe_no_decay():
    checked = decaying([(3, 1)])
    for row in (0, 1, 1):
        checked.step(batch_of([[row]]))
    checked.module.init_embedding_weights_uniform(1, 1)
    output = checked.module(**batch_of([[0], [1], [2]]).arguments(DEVICE))
    assert output.tolist() == [[1], [1], [1]]


def test_forward_writes_nothing():
    checked = decaying()
    checked.train(steps=4)
    before = snapshot(checked.module)
    checked.forward(checked.random_batch(batch_size=30))
    assert_same_bits(snapshot(checked.module), before)


def test_forward_under_no_grad_still_decays():
    checked = decaying()
    checked.train(steps=4)
    with torch.no_grad():
        checked.forward(checked.random_batch(batch_size=30))


@pytest.mark.parametrize("updates", [2**24, 2**31 - 3, 2**40 + 1])
def test_steps_past_what_fp32_or_int32_can_count(updates):
    checked = decaying(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    checked.set_optimizer_step(updates)
    checked.train(steps=6)
    assert max(prev_iter(checked)) == updates + 6


def test_a_slow_decay_over_a_million_steps():
    """1 - lr * wd is 1 - 1e-7 here, which FP32 cannot hold: it would be a fifth off."""
    checked = decaying([(2, 4)], learning_rate=0.01, weight_decay=1e-5)
    checked.step(batch_of([[0, 1]]))
    checked.set_optimizer_step(1_000_000)
    checked.step(batch_of([[0]]))


@pytest.mark.parametrize("lower_bound", [0.0, 0.25])
def test_a_row_that_sat_out_for_ages_ends_at_the_lower_bound(lower_bound):
    checked = decaying([(1, 2)], lower_bound=lower_bound)
    checked.step(batch_of([[0]]))
    checked.set_optimizer_step(2**33)
    stored = snapshot(checked.module)[0]
    assert_close(checked.step(batch_of([[0]])), lower_bound * stored)


def test_a_step_set_back_never_grows_a_row():
    checked = decaying()
    checked.train(steps=5)
    checked.set_optimizer_step(1)
    checked.train(steps=2)


def test_a_decay_that_takes_all_of_a_row():
    """With lr * wd = 1 a row that missed no step has the factor 0 ** 0, which is 1."""
    decaying(learning_rate=0.5, weight_decay=2.0).train(steps=4)


def test_the_current_learning_rate_serves_for_all_missed_steps():
    checked = decaying()
    for learning_rate in (0.1, 0.3, 0.0, 0.05, 0.2):
        checked.set_learning_rate(learning_rate)
        checked.train(steps=1, weighted=True)


def test_the_decay_takes_the_learning_rate_of_the_forward_call():
    checked = decaying()
    checked.train(steps=4)
    _, backward = checked.forward(checked.random_batch(batch_size=20, weighted=True))
    checked.set_learning_rate(0.5)
    backward()


@pytest.mark.parametrize("lower_bound", [0.0, 0.85])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_apply_pending_weight_decay(precision, lower_bound):
    checked = decaying(
        [(30, 10), (0, 3), (40, 33)],
        lower_bound=lower_bound,
        optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
        weights_precision=precision,
    )
    for _ in range(2):
        checked.train(steps=4)
        checked.module.apply_pending_weight_decay()
        checked.reference.apply_pending_weight_decay()
        checked.check_tables()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_apply_pending_weight_decay_does_not_change_how_training_goes_on(optimizer):
    def final_output(apply_midway):
        torch.manual_seed(1)
        module = make_module(TABLES, optimizer=optimizer, **GLOBAL_DECAY)
        for step in range(8):
            run_step(module, random_batch([15, 20]))
            if apply_midway and step in (3, 4):
                module.apply_pending_weight_decay()
        return module(**random_batch([15, 20], batch_size=30).arguments(DEVICE))

    assert_close(final_output(apply_midway=True), final_output(apply_midway=False))


@pytest.mark.parametrize("precision", [SparseType.FP16, SparseType.BF16])
def test_pending_decay_too_small_to_store_still_adds_up(precision):
    module = make_module(
        [(1, 4096)],
        torch.ones,
        weights_precision=precision,
        weight_decay=1e-3,
        weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
    )
    module.split_optimizer_states()[0][-1].fill_(1)
    for updates in range(2, 202):
        module.set_optimizer_step(updates)
        module.apply_pending_weight_decay()
    # Five deviations of the mean in BF16, and a thirtieth of the decay.
    mean = module.split_embedding_weights()[0].double().mean().item()
    assert mean == pytest.approx((1 - 1e-4) ** 200, abs=7e-4)
