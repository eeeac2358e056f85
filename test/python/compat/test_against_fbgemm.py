"""Trains FBGEMM's CPU module beside ours, and beside the reference, where it has the case."""

import pytest
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

from support.batches import random_batch, uniform
from support.harness import POOLED_MODES, assert_close, make_module, snapshot, with_hyper_parameters
from support.reference import Reference
from torch_tbe import OptimType, WeightDecayMode

STEPS = 20
TABLES = [(40, 8), (15, 36), (60, 4)]
FEATURES = [0, 1, 1, 2]
BATCH_SIZES = {"fixed": 6, "vbe": [[1, 2, 5], [6, 4, 3], [2, 2, 1], [3, 1, 4]]}
ROWWISE_ADAGRAD = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD}
FBGEMM_ENUMS = {
    "optimizer": fbgemm.OptimType,
    "pooling_mode": fbgemm.PoolingMode,
    "weight_decay_mode": fbgemm.WeightDecayMode,
}


def fbgemm_module(weights, options):
    translated = {
        name: FBGEMM_ENUMS[name][value.name] if name in FBGEMM_ENUMS else value
        for name, value in options.items()
    }
    placement = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, *placement) for table in weights], **translated
    )
    for theirs, ours in zip(module.split_embedding_weights(), weights, strict=True):
        theirs.copy_(ours)
    return module


def assert_all_three_agree(options, **shape):
    options = with_hyper_parameters({"feature_table_map": FEATURES, **options})
    ours = make_module(TABLES, **options)
    theirs = fbgemm_module(ours.split_embedding_weights(), options)
    reference = Reference(ours.split_embedding_weights(), **options)

    for _ in range(STEPS):
        batch = random_batch([TABLES[table][0] for table in reference.feature_table_map], **shape)
        our_arguments, their_arguments = batch.arguments(), batch.arguments()
        our_output, their_output = ours(**our_arguments), theirs(**their_arguments)
        lookup = reference.forward(**batch.arguments())
        assert_close(their_output, lookup.output, "the reference's output")
        assert_close(our_output, their_output, "our output")

        gradient = uniform(*our_output.shape)
        our_output.backward(gradient)
        their_output.backward(gradient)
        expected = reference.backward(lookup, gradient).per_sample_weights
        if batch.per_sample_weights is not None:
            actual = their_arguments["per_sample_weights"].grad
            assert_close(actual, expected, "the reference's per-sample gradient")
            assert_close(
                our_arguments["per_sample_weights"].grad, actual, "our per-sample gradient"
            )

    expected = reference.weights + [state for table in reference.states for state in table.values()]
    their_tables = snapshot(theirs)
    for our_values, their_values, exact in zip(snapshot(ours), their_tables, expected, strict=True):
        assert_close(their_values, exact, "the reference's tables")
        assert_close(our_values, their_values, "our tables")


@pytest.mark.parametrize("layout", BATCH_SIZES)
@pytest.mark.parametrize("pooling_mode", POOLED_MODES)
@pytest.mark.parametrize("optimizer", [OptimType.EXACT_SGD, OptimType.EXACT_ROWWISE_ADAGRAD])
def test_twenty_steps(optimizer, pooling_mode, layout):
    options = {"optimizer": optimizer, "pooling_mode": pooling_mode}
    assert_all_three_agree(options, batch_size=BATCH_SIZES[layout])


def test_elementwise_adagrad():
    assert_all_three_agree({"optimizer": OptimType.EXACT_ADAGRAD})


def test_per_sample_weights():
    assert_all_three_agree(ROWWISE_ADAGRAD, weighted=True)


@pytest.mark.parametrize("decay_mode", [WeightDecayMode.L2, WeightDecayMode.DECOUPLE])
def test_weight_decay(decay_mode):
    # FBGEMM's CPU code decays an FP32 table only if features share it.
    shared = {"feature_table_map": [0, 0, 1, 1, 2, 2]}
    decay = {"weight_decay": 0.3, "weight_decay_mode": decay_mode}
    assert_all_three_agree(ROWWISE_ADAGRAD | shared | decay)


def test_gradient_clipping():
    assert_all_three_agree({"gradient_clipping": True, "max_gradient": 0.4}, weighted=True)
