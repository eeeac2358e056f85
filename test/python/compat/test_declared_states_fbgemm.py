"""What OptimType says of its states: as FBGEMM where that has an answer, and for all others too."""

import dataclasses

import pytest
import torch
from fbgemm_gpu import split_embedding_configs as theirs

from support.batches import uniform
from support.harness import FUSED_OPTIMIZERS
from support.lockstep import ADAM_WITH_DECAY
from support.reference import STATES
from support.stored import make_stored
from torch_tbe import OptimType, SparseType, SplitState, WeightDecayMode

SPECS = [(10, 6), (2**63 - 1, 8), (3, 4)]


@pytest.mark.parametrize("name", ["EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM", "ADAM"])
@pytest.mark.parametrize("dim", [4, 6, 129])
@pytest.mark.parametrize("weights", ["FP32", "FP16"])
@pytest.mark.parametrize("states", ["FP32", "BF16"])
def test_the_answers_are_fbgemms(name, dim, weights, states):
    def answers(optimizer, types):
        dtypes = dict.fromkeys(optimizer.state_names(), types[states])
        splits = [
            ([getattr(split, field.name) for field in dataclasses.fields(SplitState)], state, dtype)
            for offloading in (False, True)
            for split, state, dtype in optimizer.ssd_state_splits(SPECS, dtypes, offloading)
            if state != "row_counter"  # for a bias correction that is refused here
        ]
        offsets = optimizer.byte_offsets_along_row(dim, types[weights], dtypes)
        return optimizer.state_names(), optimizer.state_size_table(dim), offsets, splits

    assert answers(OptimType[name], SparseType) == answers(
        theirs.EmbOptimType[name], theirs.SparseType
    )


@pytest.mark.parametrize("optimizer", [*FUSED_OPTIMIZERS, OptimType.NONE])
def test_every_optimizer_names_its_states(optimizer):
    assert optimizer.state_names() == list(STATES[optimizer.name])


def test_the_offsets_are_those_of_a_stored_row():
    optimizer, mode = OptimType.PARTIAL_ROWWISE_ADAM, WeightDecayMode.DECOUPLE_GLOBAL
    dtypes = {"momentum1": SparseType.BF16}
    offsets = optimizer.byte_offsets_along_row(5, SparseType.FP16, dtypes, weight_decay_mode=mode)
    assert offsets == {"momentum1": (28, 38), "momentum2": (16, 20), "prev_iter": (20, 28)}
    module = make_stored(
        tables=[(9, 5)],
        weights_precision=SparseType.FP16,
        optimizer_state_dtypes=dtypes,
        **ADAM_WITH_DECAY,
    )
    for view, (begin, end) in zip(
        module.split_optimizer_states()[0], offsets.values(), strict=True
    ):
        view[2] = values = (100 * uniform(*view.shape[1:])).to(view.dtype)
        row = module.table_set.storage.rows.read(0, torch.tensor([2]))[0]
        assert torch.equal(row[begin:end], values.reshape(-1).view(torch.uint8))


def test_an_optimizer_without_a_rule_is_refused():
    with pytest.raises(ValueError, match="SHAMPOO is not supported"):
        OptimType.SHAMPOO.state_names()
