"""Code and checkpoints made for FBGEMM's module, given to ours."""

import inspect
from enum import Enum
from itertools import product

import numpy as np
import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import nn

import torch_tbe
from support.batches import batch_of, uniform
from support.harness import DEVICE, assert_close, assert_same_bits, make_module, run_step, snapshot
from support.lockstep import assert_same_training_state, train, twins
from support.reference import Reference
from torch_tbe import OptimType, TableBatchedEmbeddingBags

Theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
ON_HOST = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
TABLES = [(12, 8), (7, 4)]  # FBGEMM takes only dims that are multiples of 4

# Other tests show what each of these does.
WORKING = """embedding_specs feature_table_map weights_precision output_dtype optimizer
    stochastic_rounding gradient_clipping max_gradient max_norm learning_rate eps momentum
    weight_decay weight_decay_mode eta beta1 beta2 pooling_mode device bounds_check_mode
    table_names optimizer_state_dtypes global_weight_decay"""
HINTS = {
    "cache_algorithm": fbgemm.CacheAlgorithm.LFU,
    "cache_load_factor": 0.5,
    "cache_sets": 64,
    "cache_reserved_memory": 1e6,
    "cache_precision": fbgemm.SparseType.FP16,
    "enforce_hbm": True,
    "use_experimental_tbe": True,
    "prefetch_pipeline": True,
    "multipass_prefetch_config": fbgemm.MultiPassPrefetchConfig(),
    "uvm_host_mapped": True,
    "embedding_table_index_type": torch.int32,
    "embedding_table_offset_type": torch.int32,
    "embedding_shard_info": [(12, 8, 0, 0), (7, 4, 0, 0)],
    "res_params": fbgemm.RESParams(),
}


def parameters(function):
    return list(inspect.signature(function).parameters.values())[1:]


def plain(value):
    return value.name if isinstance(value, Enum) else value


REFUSED = {
    parameter.name: parameter.default
    for parameter in parameters(Theirs.__init__)
    if parameter.name not in [*WORKING.split(), *HINTS]
}
METHODS = """__init__ forward prefetch flush reset_cache_states split_embedding_weights
    split_optimizer_states get_optimizer_state init_embedding_weights_uniform set_learning_rate
    get_learning_rate set_optimizer_step update_hyper_parameters reset_embedding_weight_momentum"""
# The signature has None for these, and each rule declares the default.
DECLARED_BY_RULES = {
    **dict.fromkeys(["eps", "beta1", "beta2"], OptimType.ADAM),
    **dict.fromkeys(["eta", "momentum"], OptimType.LARS_SGD),
}
# None tells an argument that was left out from one that was given.
OTHER_DEFAULTS = {
    **dict.fromkeys(["gradient_clipping", "max_gradient", "learning_rate", "momentum"]),
    "bounds_check_mode": "RAISE",
}
ENUMS = """BoundsCheckMode CacheAlgorithm ComputeDevice EmbeddingLocation OptimType PoolingMode
    SparseType WeightDecayMode"""


def their_module(tables=TABLES, **options):
    module = Theirs([(*table, *ON_HOST) for table in tables], **options)
    for weights in module.split_embedding_weights():
        weights.copy_(uniform(*weights.shape))
    return module


@pytest.mark.parametrize("method", METHODS.split())
def test_arguments_have_the_same_names_order_and_defaults(method):
    ours, theirs = (
        [
            (p.name, plain(p.default))
            for p in parameters(getattr(cls, method))
            if p.kind == p.POSITIONAL_OR_KEYWORD
        ]
        for cls in (TableBatchedEmbeddingBags, Theirs)
    )
    if method in ("forward", "prefetch"):
        theirs[1] = ("offsets", None)  # a KeyedJaggedTensor brings its own
    other_defaults = OTHER_DEFAULTS | dict.fromkeys(DECLARED_BY_RULES)
    assert ours == [(name, other_defaults.get(name, default)) for name, default in theirs]


@pytest.mark.parametrize("name", DECLARED_BY_RULES)
def test_a_rules_default_is_fbgemms(name):
    module = TableBatchedEmbeddingBags([(1, 1)], optimizer=DECLARED_BY_RULES[name])
    (theirs,) = (p.default for p in parameters(Theirs.__init__) if p.name == name)
    assert module.fused_optimizer.param_groups[0][name] == theirs


@pytest.mark.parametrize("name", ENUMS.split())
def test_enums_have_the_same_members(name):
    ours, theirs = ({m.name: m.value for m in getattr(p, name)} for p in (torch_tbe, fbgemm))
    own = {"OptimType": {"FTRL": "ftrl", "RMSPROP": "rmsprop"}, "BoundsCheckMode": {"RAISE": 7}}
    assert ours == theirs | own.get(name, {})


@pytest.mark.parametrize("name", ENUMS.split())
def test_a_member_equals_fbgemms_of_that_name_and_no_other(name):
    for ours, theirs in product(getattr(torch_tbe, name), getattr(fbgemm, name)):
        is_same = ours.name == theirs.name
        assert (ours == theirs, theirs == ours, theirs in {ours}) == (is_same,) * 3


def test_a_location_may_be_a_numpy_integer():
    module = TableBatchedEmbeddingBags([(5, 4, *np.array(ON_HOST))])
    assert module.embedding_specs == [(5, 4, *ON_HOST)]


def test_a_configuration_object_is_refused_only_if_it_asks_for_something():
    unset = fbgemm.UserEnabledConfigDefinition()
    assert repr(make_module(TABLES, extra_optimizer_config=unset)) == repr(make_module(TABLES))
    asking = fbgemm.UserEnabledConfigDefinition(use_rowwise_bias_correction=True)
    with pytest.raises(ValueError, match="extra_optimizer_config is not supported"):
        make_module(TABLES, extra_optimizer_config=asking)


def test_an_optimizer_without_states_lists_none():
    assert make_module(TABLES).get_optimizer_state() == their_module().get_optimizer_state()


def test_attributes_have_the_same_values():
    theirs = their_module(feature_table_map=[0, 1, 1])
    ours = TableBatchedEmbeddingBags(theirs.embedding_specs, [0, 1, 1])
    assert ours.dims == list(theirs.dims)
    for name in ("embedding_specs", "feature_table_map", "total_D", "max_D"):
        assert getattr(ours, name) == getattr(theirs, name), name
    for name in ("optimizer", "pooling_mode", "weights_precision", "weight_decay_mode"):
        assert getattr(ours, name).name == getattr(theirs, name).name, name


def test_fbgemms_defaults_may_be_passed_by_position():
    """All but a momentum, which SGD would not apply."""
    defaults = [None if p.name == "momentum" else p.default for p in parameters(Theirs.__init__)]
    spelled_out = TableBatchedEmbeddingBags(TABLES, *defaults[1:])
    assert repr(spelled_out) == repr(TableBatchedEmbeddingBags(TABLES))


def test_fbgemms_own_types_are_accepted():
    def trained(package):
        torch.manual_seed(0)
        place = (package.EmbeddingLocation.HOST, package.ComputeDevice.CPU)
        module = TableBatchedEmbeddingBags(
            [(*table, *place) for table in TABLES],
            weights_precision=package.SparseType.FP16,
            output_dtype=package.SparseType.BF16,
            optimizer=package.OptimType.PARTIAL_ROWWISE_ADAM,
            optimizer_state_dtypes={"momentum1": package.SparseType.BF16},
            weight_decay=5,
            weight_decay_mode=package.WeightDecayMode.DECOUPLE_GLOBAL,
            global_weight_decay=package.GlobalWeightDecayDefinition(start_iter=2, lower_bound=0.9),
            pooling_mode=package.PoolingMode.MEAN,
            bounds_check_mode=package.BoundsCheckMode.V2_FATAL,
        )
        return train(module, range(8))

    assert_same_training_state(trained(fbgemm), trained(torch_tbe))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HINTS)
def test_a_hint_changes_nothing(name):
    (hinted,), (usual,) = twins(count=1, **{name: HINTS[name]}), twins(count=1)
    assert_same_training_state(train(hinted, range(2)), train(usual, range(2)))


@pytest.mark.parametrize("name", REFUSED)
def test_every_other_constructor_argument_is_refused_by_name(name):
    default = REFUSED[name]
    with pytest.raises(ValueError, match=f"^{name} is not supported"):
        make_module(TABLES, **{name: object() if default is None else type(default)(default + 1)})


@pytest.mark.parametrize("name", [p.name for p in parameters(Theirs.forward)[6:8]])
def test_the_identities_of_hashed_ids_are_hints(name):
    module, batch = make_module(TABLES), batch_of([[1], [2]]).arguments(DEVICE)
    assert torch.equal(module(**batch, **{name: torch.zeros(3)}), module(**batch))


@pytest.mark.parametrize("name", [p.name for p in parameters(Theirs.forward)[8:]])
def test_the_last_forward_arguments_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"^{name} is not supported"):
        make_module(TABLES)(**batch_of([[1], [2]]).arguments(), **{name: torch.zeros(3)})


def test_the_cache_methods_leave_training_alone():
    module, undisturbed = twins()
    batch = batch_of([[1], [2]])
    module.prefetch(batch.indices, batch.offsets)
    train(module, [0]).flush()
    module.reset_cache_states()
    assert_same_training_state(train(module, [1]), train(undisturbed, [0, 1]))


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_training_goes_on_from_fbgemms_state_dict(optimizer, tmp_path):
    rows = [12, 7, 7]
    options = {
        "optimizer": fbgemm.OptimType[optimizer],
        "feature_table_map": [0, 1, 1],
        "learning_rate": 0.1,
        "eps": 1e-8 if optimizer == "EXACT_SGD" else 0.1,
    }
    theirs = train(their_module(**options), range(10), rows)
    torch.save(nn.Sequential(theirs).state_dict(), tmp_path / "model.pt")
    ours = TableBatchedEmbeddingBags(TABLES, **options)
    nn.Sequential(ours).load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert_same_bits(snapshot(ours), snapshot(theirs))

    ours, theirs = (snapshot(train(module, range(10, 20), rows)) for module in (ours, theirs))
    for our_values, their_values in zip(ours, theirs, strict=True):
        assert_close(our_values, their_values)


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ({"tables": [(12, 8), (1, 28)]}, {}, r"table 1 has shape \[1, 28\] .* \[7, 4\]"),
        ({"optimizer": fbgemm.OptimType.EXACT_ADAGRAD}, {}, "has the state 'momentum1'"),
        ({}, {"optimizer": OptimType.EXACT_ADAGRAD}, "no 'momentum1_placements'"),
        (
            {"optimizer": fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD},
            {"optimizer": OptimType.EXACT_ADAGRAD},
            "'momentum1_host' has 19 elements, but needs 124",
        ),
    ],
)
def test_a_state_dict_of_fbgemm_that_does_not_fit_is_refused(saved, loading, message):
    module = make_module(TABLES, **loading)
    before = snapshot(module)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(their_module(**saved).state_dict())
    assert_same_bits(snapshot(module), before)


@pytest.mark.parametrize(
    "option",
    [
        {"weight_decay": 0.5, "weight_decay_mode": fbgemm.WeightDecayMode.L2},
        {"weight_decay": 0.5, "weight_decay_mode": fbgemm.WeightDecayMode.DECOUPLE},
        {"max_norm": 0.1},
    ],
    ids=["L2", "DECOUPLE", "max_norm"],
)
def test_what_the_migration_guide_says_fbgemms_cpu_code_ignores(option):
    options = {"optimizer": fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    theirs = their_module([(3, 8)], **options, **option)
    without_option = Reference(theirs.split_embedding_weights(), **options)
    batch = batch_of([[0, 2]])
    run_step(theirs, batch, torch.ones)
    without_option.backward(without_option.forward(**batch.arguments()), torch.ones(1, 8))
    assert_close(theirs.split_embedding_weights()[0], without_option.weights[0])
