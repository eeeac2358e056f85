"""Hypothesis mixes tables, options and damaged batches in ways that no one wrote down."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import Batch, uniform
from support.decay_modes import ACCEPTED_MODES
from support.harness import FUSED_OPTIMIZERS, POOLING_MODES, PRECISIONS, CheckedModule
from torch_tbe import (
    BoundsCheckMode,
    GlobalWeightDecayDefinition,
    OptimType,
    PoolingMode,
    WeightDecayMode,
)

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore:.*(outside the valid range|without bags)"),
]

reproducible = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def update_options(draw):
    optimizer = draw(st.sampled_from([*FUSED_OPTIMIZERS, OptimType.NONE]))
    options = {"optimizer": optimizer}
    if draw(st.booleans()):
        options |= {"gradient_clipping": True, "max_gradient": 0.5}
    if optimizer == OptimType.NONE:
        return options

    options["max_norm"] = draw(st.sampled_from([0.0, 1.5]))
    options["stochastic_rounding"] = draw(st.booleans())
    decay_mode = draw(st.sampled_from(ACCEPTED_MODES[optimizer]))
    if decay_mode != WeightDecayMode.NONE:
        options |= {"weight_decay": 0.6, "weight_decay_mode": decay_mode}
    if decay_mode == WeightDecayMode.DECOUPLE_GLOBAL:
        options["global_weight_decay"] = GlobalWeightDecayDefinition(
            start_iter=draw(st.integers(0, 2)), lower_bound=draw(st.sampled_from([0.0, 0.95]))
        )
    return options


@st.composite
def module_arguments(draw):
    pooling_mode = draw(st.sampled_from(POOLING_MODES))
    dims = st.integers(1, 300)
    if pooling_mode == PoolingMode.NONE:
        dims = st.just(draw(dims))
    tables = draw(st.lists(st.tuples(st.integers(0, 20), dims), min_size=1, max_size=4))
    return {
        "tables": tables,
        "feature_table_map": draw(
            st.lists(st.integers(0, len(tables) - 1), min_size=1, max_size=5)
        ),
        "pooling_mode": pooling_mode,
        "weights_precision": draw(st.sampled_from(PRECISIONS)),
        "output_dtype": draw(st.sampled_from(PRECISIONS)),
        **draw(update_options()),
    }


def lists_of(elements, size):
    return st.lists(elements, min_size=size, max_size=size)


def batch_sizes(features, pooled):
    fixed = st.integers(0, 6)
    variable = st.integers(1, 3).flatmap(
        lambda ranks: lists_of(lists_of(st.integers(0, 3), ranks), features)
    )
    return fixed | variable if pooled else fixed


@reproducible
@given(module_arguments(), st.integers(0, 2**31), st.data())
def test_any_module_follows_the_reference(arguments, seed, data):
    torch.manual_seed(seed)
    checked = CheckedModule(**arguments)
    pooled = arguments["pooling_mode"] != PoolingMode.NONE
    for _ in range(4):
        checked.train(
            steps=1,
            batch_size=data.draw(batch_sizes(len(checked.feature_rows), pooled)),
            weighted=pooled and data.draw(st.booleans()),
            padding=0.1,
        )


@reproducible
@given(module_arguments(), st.integers(0, 2**31), st.data())
def test_any_indices_and_offsets_are_repaired_and_counted(arguments, seed, data):
    torch.manual_seed(seed)
    checked = CheckedModule(**arguments, bounds_check_mode=BoundsCheckMode.WARNING)
    pooled = arguments["pooling_mode"] != PoolingMode.NONE
    features = len(checked.feature_rows)
    batch_size = data.draw(batch_sizes(features, pooled))
    variable = isinstance(batch_size, list)
    bags = sum(map(sum, batch_size)) if variable else batch_size * features
    numbers = st.integers(-3, 25) | st.sampled_from([-(2**63), -(2**32), 2**31, 2**32, 2**63 - 1])
    indices = data.draw(st.lists(numbers, max_size=25))
    batch = Batch(
        torch.tensor(indices, dtype=torch.int64),
        torch.tensor(data.draw(lists_of(numbers, bags + 1))),
        per_sample_weights=uniform(len(indices)) if pooled else None,
        batch_size_per_feature_per_rank=batch_size if variable else None,
    )

    checked.step(batch)

    expected = checked.reference.forward(**batch.arguments()).bad_inputs
    assert checked.module.bounds_check_warning.item() == expected
