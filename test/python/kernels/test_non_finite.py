"""skip_non_finite: a row with such a gradient is treated as if it had not been looked up."""

import pytest
import torch

from support.emulator import counting
from support.harness import DEVICE, FUSED_OPTIMIZERS, with_hyper_parameters
from support.kinds import contents, make_kind
from torch_tbe import OptimType, TableBatchedEmbeddingBags, WeightDecayMode, pack_bags

ROWS = 50
BAD = {3: torch.inf, 4: -torch.inf, 17: torch.nan, 49: torch.nan}


def make(dim, **options):
    torch.manual_seed(0)
    module = TableBatchedEmbeddingBags(
        [(ROWS, dim)], device=DEVICE, **with_hyper_parameters(options)
    )
    module.init_embedding_weights_uniform(-1, 1)
    return module


def train_both(skipping, plain, device=DEVICE):
    """The first gets bad gradients for some rows, and the second does not look those up."""
    ids, dim = torch.arange(ROWS), plain.max_D
    is_bad = torch.isin(ids, torch.tensor(list(BAD)))
    for spoils in False, True, False:
        gradient = torch.rand(ROWS, dim)
        plain(*pack_bags([ids.masked_fill(is_bad & spoils, -1)], device)).backward(
            gradient.to(device)
        )
        for row, value in BAD.items() if spoils else []:
            gradient[row, row * 7 % dim] = value
        skipping(*pack_bags([ids], device)).backward(gradient.to(device))
        skipping.fused_optimizer.step()
    assert all(map(torch.equal, contents(skipping), contents(plain)))
    assert skipping.non_finite_rows.tolist() == [len(BAD)]


@pytest.mark.kernels
@pytest.mark.parametrize("dim", [1, 16, 300])
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_weights_and_states_stay_and_the_rows_are_counted(optimizer, dim):
    train_both(make(dim, optimizer=optimizer, skip_non_finite=True), make(dim, optimizer=optimizer))


@pytest.mark.kernels
@pytest.mark.parametrize("update_on", ["backward", "step"])
@pytest.mark.parametrize("kind", ["in memory", "cached", "in a hash store"])
def test_with_decay_and_any_storage(kind, update_on):
    decay = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
    skipping = make_kind(kind, [(ROWS, 12)], skip_non_finite=True, update_on=update_on, **decay)
    train_both(skipping, make_kind(kind, [(ROWS, 12)], **decay), "cpu")


@pytest.mark.kernels
@pytest.mark.parametrize("repeats", [2, 3000])
def test_a_sum_that_overflows_counts_once(repeats):
    module = make(8, optimizer=OptimType.EXACT_SGD, skip_non_finite=True)
    (before,) = contents(module)
    output = module(*pack_bags([[5] * repeats + [6]], DEVICE))
    output.backward(torch.full_like(output, 3e38))
    assert (contents(module)[0] != before).any(1).nonzero().tolist() == [[6]]
    assert module.non_finite_rows.item() == 1


@pytest.mark.emulator
@pytest.mark.parametrize("update_on", ["backward", "step"])
def test_a_step_does_not_wait_for_the_device(update_on):
    module = make(16, optimizer=OptimType.ADAM, skip_non_finite=True, update_on=update_on)
    with counting() as counters:
        (module(*pack_bags([[1, 2]])) * torch.nan).sum().backward()
        module.fused_optimizer.step()
    assert (counters.stream_synchronizations, module.non_finite_rows.item()) == (0, 2)
