"""What wraps the update rules, and the corners of the rules themselves."""

import pytest
import torch

from support.batches import batch_of, random_batch, uniform
from support.harness import (
    DEVICE,
    FUSED_OPTIMIZERS,
    POOLING_MODES,
    PRECISIONS,
    CheckedModule,
    make_module,
    run_step,
    snapshot,
)
from support.reference import STATES, Reference
from torch_tbe import OptimType, PoolingMode, SparseType, TableBatchedEmbeddingBags, WeightDecayMode

pytestmark = pytest.mark.kernels

TABLES = [(9, 21), (6, 4), (5, 130)]
ADAGRADS = [OptimType.EXACT_ADAGRAD, OptimType.EXACT_ROWWISE_ADAGRAD]


@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_default_hyper_parameters(optimizer):
    module = TableBatchedEmbeddingBags([(6, 12)], optimizer=optimizer, device=DEVICE)
    module.init_embedding_weights_uniform(-1, 1)
    reference = Reference(module.split_embedding_weights(), optimizer=optimizer)
    for _ in range(5):
        batch = random_batch([6])
        # With eps near 0, a sum that cancels would leave the step's sign to rounding.
        gradient = torch.rand(5, 12) + 0.5
        run_step(module, batch, lambda *_, g=gradient: g)
        reference.backward(reference.forward(**batch.arguments()), gradient)

    # FP32 holds beta2 = 0.999 to 3e-8, and so 1 - beta2 only to 3e-5 of its size.
    expected = [*reference.weights, *reference.states[0].values()]
    torch.testing.assert_close(snapshot(module), expected, rtol=3e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_training_from_weights_of_zero(optimizer):
    """The trust ratio of LAMB and LARS is 1 here, or the rows would never leave zero."""
    checked = CheckedModule(TABLES, torch.zeros, optimizer=optimizer)
    checked.train()
    assert all(table.any() for table in checked.module.split_embedding_weights())


@pytest.mark.parametrize("fill", [uniform, torch.zeros], ids=["random weights", "zero weights"])
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_a_gradient_of_zero(optimizer, fill):
    checked = CheckedModule(TABLES, fill, optimizer=optimizer)
    for gradient in (torch.zeros, uniform, torch.zeros):
        checked.step(checked.random_batch(), gradient)


@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_a_nan_gradient_spoils_only_its_own_row(optimizer):
    module = make_module([(3, 5)], optimizer=optimizer)
    gradient = torch.tensor([[1.0], [torch.nan], [1.0]]).repeat(1, 5)
    run_step(module, batch_of([[0], [1], [2]]), lambda *_: gradient)
    assert torch.equal(snapshot(module)[0].isnan(), gradient.isnan())


@pytest.mark.parametrize("pooling_mode", POOLING_MODES)
@pytest.mark.parametrize("optimizer", [OptimType.EXACT_SGD, OptimType.ADAM, OptimType.NONE])
def test_clipping_clamps_the_output_gradient(optimizer, pooling_mode):
    CheckedModule(
        [(5, 21), (3, 21)],
        optimizer=optimizer,
        pooling_mode=pooling_mode,
        gradient_clipping=True,
        max_gradient=0.3,
    ).train(weighted=pooling_mode != PoolingMode.NONE)


@pytest.mark.parametrize("output_dtype", PRECISIONS)
def test_clipping_happens_in_fp32(output_dtype):
    checked = CheckedModule(
        TABLES, output_dtype=output_dtype, gradient_clipping=True, max_gradient=0.3
    )
    checked.train(batch_size=[[1, 2], [3, 0], [2, 2]])


def test_clipping_comes_before_the_sum():
    module = make_module([(1, 1)], torch.zeros, learning_rate=1.0, gradient_clipping=True)
    gradient = torch.tensor([[50.0], [torch.inf], [-0.25]])
    run_step(module, batch_of([[0], [0, 0], [0]]), lambda *_: gradient)
    assert snapshot(module)[0].item() == -(1 + 2 - 0.25)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_max_norm(optimizer, precision):
    # Rows of the first table lie on both sides of this norm, of the others on one side each.
    CheckedModule(TABLES, optimizer=optimizer, weights_precision=precision, max_norm=2.6).train()


@pytest.mark.parametrize("decay_mode", ["L2", "DECOUPLE", "DECOUPLE_GLOBAL"])
def test_max_norm_comes_after_decay(decay_mode):
    CheckedModule(
        TABLES,
        optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
        weight_decay=0.5,
        weight_decay_mode=WeightDecayMode[decay_mode],
        max_norm=2.0,
    ).train(steps=4, batch_size=2)


def test_max_norm_leaves_a_row_of_zeros():
    CheckedModule([(2, 4)], torch.zeros, max_norm=1.0).step(batch_of([[0]]), torch.zeros)


def test_ftrl_without_regularisation_is_torchs_adagrad():
    module = make_module([(1, 12)], torch.zeros, optimizer=OptimType.FTRL, ftrl_l1=0, ftrl_l2=0)
    weights = torch.zeros(1, 12, requires_grad=True)
    adagrad = torch.optim.Adagrad([weights], lr=0.1, eps=0.1)
    for _ in range(10):
        weights.grad = uniform(1, 12)
        adagrad.step()
        run_step(module, batch_of([[0]]), lambda *_: weights.grad)
    torch.testing.assert_close(snapshot(module)[0], weights.detach())


@pytest.mark.parametrize("options", [{}, {"alpha": 0.7, "eps": 0.1, "weight_decay": 0.3}])
def test_rmsprop_is_torchs_on_rows_that_every_batch_touches(options):
    mode = {"weight_decay_mode": WeightDecayMode.L2} if options else {}
    module = TableBatchedEmbeddingBags(
        [(3, 12)], optimizer=OptimType.RMSPROP, device=DEVICE, **options, **mode
    )
    module.init_embedding_weights_uniform(-1, 1)
    weights = snapshot(module)[0].requires_grad_()
    rmsprop = torch.optim.RMSprop([weights], **options)
    for _ in range(10):
        weights.grad = uniform(3, 12)
        rmsprop.step()
        run_step(module, batch_of([[0], [1], [2]]), lambda *_: weights.grad)
    torch.testing.assert_close(snapshot(module)[0], weights.detach())
    (state,) = module.get_optimizer_state()
    torch.testing.assert_close(state["square_avg"].cpu(), rmsprop.state[weights]["square_avg"])


def test_ftrl_makes_small_weights_exactly_zero():
    """By the paper: z = g, and w = -(z - sign(z) l1) / ((beta + |g|) / rate + l2) if |z| > l1."""
    module = make_module([(1, 4)], torch.zeros, optimizer=OptimType.FTRL)
    run_step(module, batch_of([[0]]), lambda *_: torch.tensor([[0.25, -0.25, 0.9, -1.9]]))
    weights = snapshot(module)[0][0]
    assert weights[:2].tolist() == [0, 0]
    torch.testing.assert_close(weights[2:], torch.tensor([-0.6 / 10.5, 1.6 / 20.5]))


@pytest.mark.parametrize("optimizer", [*ADAGRADS, OptimType.FTRL])
def test_initial_accumulator_value(optimizer):
    checked = CheckedModule(TABLES, optimizer=optimizer, initial_accumulator_value=0.3)
    checked.check_tables()
    checked.train()


@pytest.mark.parametrize("stochastic_rounding", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "bf16_states"),
    [
        *[(optimizer, [name]) for optimizer in FUSED_OPTIMIZERS for name in STATES[optimizer.name]],
        (OptimType.ADAM, ["momentum1", "momentum2"]),
        (OptimType.PARTIAL_ROWWISE_LAMB, ["momentum1", "momentum2"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else None,
)
def test_bf16_states(optimizer, bf16_states, stochastic_rounding):
    """The FP32 weights stay tight only if the update uses the state before it is rounded."""
    checked = CheckedModule(
        TABLES,
        optimizer=optimizer,
        optimizer_state_dtypes=dict.fromkeys(bf16_states, SparseType.BF16),
        stochastic_rounding=stochastic_rounding,
    )
    checked.train()
    assert [state.dtype for state in checked.module.split_optimizer_states()[0]] == [
        torch.bfloat16 if name in bf16_states else torch.float32 for name in STATES[optimizer.name]
    ]


def test_a_hyper_parameter_that_the_rule_ignores_draws_a_warning():
    with pytest.warns(UserWarning, match="eps"):
        checked = CheckedModule(TABLES, optimizer=OptimType.EXACT_SGD, eps=0.5)
    checked.train()
