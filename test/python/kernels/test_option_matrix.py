"""Every optimizer, pooling, batch layout, precision and decay mode: it works, or is refused."""

from itertools import product

import pytest

from support.batches import random_batch
from support.decay_modes import (
    ACCEPTED_MODES,
    DECAY_MODES,
    DECAY_NEEDS_A_MODE,
    NONE,
)
from support.harness import (
    DEVICE,
    FUSED_OPTIMIZERS,
    OP_ERRORS,
    POOLED_MODES,
    POOLING_MODES,
    PRECISIONS,
    CheckedModule,
    make_module,
)
from torch_tbe import OptimType, PoolingMode

pytestmark = pytest.mark.kernels
PAIRINGS = list(product([*FUSED_OPTIMIZERS, OptimType.NONE], DECAY_MODES))
ACCEPTED = [(optimizer, mode) for optimizer, mode in PAIRINGS if mode in ACCEPTED_MODES[optimizer]]
REFUSED = [pairing for pairing in PAIRINGS if pairing not in ACCEPTED]

BATCH_SIZES = {"fixed": 3, "vbe": [[2, 0], [1, 3], [0, 2]]}
LAYOUTS = [*product(POOLING_MODES, ["fixed"]), *product(POOLED_MODES, ["vbe"])]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("pooling_mode", "layout"), LAYOUTS)
@pytest.mark.parametrize(("optimizer", "decay_mode"), ACCEPTED)
def test_training_follows_the_reference(optimizer, decay_mode, pooling_mode, layout, precision):
    checked = CheckedModule(
        [(12, 19), (7, 19 if pooling_mode == PoolingMode.NONE else 8)],
        feature_table_map=[0, 1, 0],
        optimizer=optimizer,
        pooling_mode=pooling_mode,
        weights_precision=precision,
        weight_decay=0.0 if optimizer in DECAY_NEEDS_A_MODE and decay_mode == NONE else 0.7,
        weight_decay_mode=decay_mode,
    )
    checked.train(steps=4, batch_size=BATCH_SIZES[layout], padding=0.1)


@pytest.mark.parametrize(("optimizer", "decay_mode"), REFUSED)
def test_other_decay_modes_are_refused(optimizer, decay_mode):
    with pytest.raises(ValueError, match=decay_mode.name):
        make_module([(4, 4)], optimizer=optimizer, weight_decay=0.1, weight_decay_mode=decay_mode)


@pytest.mark.parametrize("optimizer", DECAY_NEEDS_A_MODE)
def test_a_weight_decay_that_no_mode_applies_is_refused(optimizer):
    with pytest.raises(ValueError, match=r"weight_decay=0\.1 would have no effect"):
        make_module([(4, 4)], optimizer=optimizer, weight_decay=0.1)


@pytest.mark.parametrize("optimizer", ACCEPTED_MODES)
def test_a_sequence_refuses_a_variable_batch(optimizer):
    module = make_module([(4, 4)] * 3, optimizer=optimizer, pooling_mode=PoolingMode.NONE)
    batch = random_batch([4] * 3, BATCH_SIZES["vbe"])
    with pytest.raises(OP_ERRORS, match="SUM"):
        module(**batch.arguments(DEVICE))


def test_a_sequence_refuses_mixed_dims():
    with pytest.raises(ValueError, match="dim"):
        make_module([(4, 4), (4, 8)], pooling_mode=PoolingMode.NONE)


def test_a_sparse_gradient_refuses_max_norm():
    with pytest.raises(ValueError, match="max_norm"):
        make_module([(4, 4)], optimizer=OptimType.NONE, max_norm=1.0)
