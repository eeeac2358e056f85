"""What the module shows of itself, and the methods that are called between steps."""

import re

import pytest
import torch

import torch_tbe
from support.batches import batch_of
from support.harness import (
    DEVICE,
    OP_ERRORS,
    CheckedModule,
    assert_same_bits,
    make_module,
    snapshot,
)
from support.lockstep import ADAM_WITH_DECAY, TABLES, run_python, train
from torch_tbe import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    SplitState,
    TableBatchedEmbeddingBags,
    WeightDecayMode,
)

AT = EmbeddingLocation
PLACED = [
    (3, 4, AT.HOST, ComputeDevice.CPU),
    (5, 2, AT.DEVICE, ComputeDevice.CPU),
    (2, 6, AT.HOST, ComputeDevice.CPU),
    (7, 1, AT.MANAGED, ComputeDevice.CPU),
]


def test_the_long_name_is_an_alias():
    assert torch_tbe.SplitTableBatchedEmbeddingBagsCodegen is TableBatchedEmbeddingBags


def test_split_states_lay_tables_end_to_end_in_each_buffer():
    module = TableBatchedEmbeddingBags(PLACED, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    placements = [AT.HOST, AT.DEVICE, AT.HOST, AT.MANAGED]
    assert module.split_states() == {
        "weights": SplitState(10, 24, 7, placements, [0, 0, 12, 0]),
        "momentum1": SplitState(5, 5, 7, placements, [0, 0, 3, 0]),
    }


def test_weights_and_states_are_views_of_the_buffers():
    module = TableBatchedEmbeddingBags(PLACED, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    for table, weights in enumerate(module.split_embedding_weights()):
        assert weights.shape == PLACED[table][:2]
        weights.fill_(table + 1)
        module.split_optimizer_states()[table][0].fill_(-table - 1)
    assert module.weights_host.tolist() == [1] * 12 + [3] * 12
    assert module.weights_dev.tolist() == [2] * 10
    assert module.weights_uvm.tolist() == [4] * 7
    assert module.momentum1_host.tolist() == [-1] * 3 + [-3] * 2


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"optimizer": OptimType.EXACT_ADAGRAD}, {"sum": (7, 4)}),
        ({"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD}, {"sum": (7,)}),
        ({"optimizer": OptimType.LAMB}, {"exp_avg": (7, 4), "exp_avg_sq": (7, 4)}),
        ({"optimizer": OptimType.LARS_SGD}, {"momentum_buffer": (7, 4)}),
        (
            ADAM_WITH_DECAY,
            {"exp_avg": (7, 4), "exp_avg_sq": (7,), "prev_iter": (7,), "iter": (1,)},
        ),
    ],
)
def test_get_optimizer_state_names_the_views(options, shapes):
    module = make_module(TABLES, **options)
    named = module.get_optimizer_state()[1]
    assert {name: state.shape for name, state in named.items()} == shapes
    addresses = [state.data_ptr() for name, state in named.items() if name != "iter"]
    assert addresses == [state.data_ptr() for state in module.split_optimizer_states()[1]]


def test_attributes_tell_how_the_module_was_made():
    module = make_module(
        TABLES,
        feature_table_map=[1, 0, 1],
        pooling_mode=PoolingMode.MEAN,
        weights_precision=torch.float16,
        optimizer_key="sparse",
        **ADAM_WITH_DECAY,
    )
    assert (module.dims, module.max_D, module.total_D) == ([6, 4], 6, 14)
    assert module.optimizer is OptimType.PARTIAL_ROWWISE_ADAM
    assert module.weight_decay_mode is WeightDecayMode.DECOUPLE_GLOBAL
    assert module.pooling_mode is PoolingMode.MEAN
    assert (module.weights_precision, module.output_dtype) == (SparseType.FP16, SparseType.FP32)
    assert (module.optimizer_key, module.get_learning_rate()) == ("sparse", 0.1)
    assert module.current_device.type == DEVICE.type


def test_init_embedding_weights_uniform_fills_every_table():
    module = make_module([(500, 4), (300, 8)], fill=torch.zeros)
    module.init_embedding_weights_uniform(2, 3)
    for weights in module.split_embedding_weights():
        assert 2 <= weights.min() < 2.05
        assert 2.95 < weights.max() <= 3


def test_repr_shows_tables_optimizer_and_memory():
    module = TableBatchedEmbeddingBags(
        [(1024, 4), (256, 16)],
        optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
        table_names=["user", "item"],
        optimizer_key="sparse",
    )
    module.freeze("item")
    assert [line.strip() for line in repr(module).splitlines()[1:-1]] == [
        "table 0 ('user'): 1024 x 4, DEVICE",
        "table 1 ('item'): 256 x 16, DEVICE, frozen",
        "features=2, pooling=SUM, weights=FP32, output=FP32",
        "optimizer=EXACT_ROWWISE_ADAGRAD, learning_rate=0.01, optimizer_key='sparse'",
        "memory on cpu: 32.0 KiB of weights, 5.0 KiB of states",
    ]


def test_repr_of_many_tables_stays_short():
    assert "... and 992 more tables" in repr(TableBatchedEmbeddingBags([(1, 1)] * 1000))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad])
def test_an_error_names_the_table(context):
    names = ["user", "item"]
    module = make_module(TABLES, table_names=names, bounds_check_mode=BoundsCheckMode.FATAL)
    with context(), pytest.raises(OP_ERRORS, match=r"index 7 .*table 1 \('item'\)"):
        module(**batch_of([[7], [7]]).arguments(DEVICE))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embedding_specs": []}, "the number of embedding_specs is 0"),
        ({"embedding_specs": [(3, 4, 0)]}, "embedding_specs[0] is (3, 4, 0)"),
        ({"embedding_specs": [(3, 4), (-1, 4)]}, "the number of rows of table 1 is -1"),
        ({"embedding_specs": [(3, 0)]}, "the dim of table 0 is 0"),
        ({"embedding_specs": [(3, 8193)]}, "allowed are the integers 1 to 8192"),
        ({"embedding_specs": [(3, 4, AT.HOST, ComputeDevice.CUDA)]}, "Location.HOST"),
        ({"cache_sets": -1}, "cache_sets is -1"),
        ({"cache_load_factor": float("nan")}, "cache_load_factor is nan"),
        ({"cache_algorithm": "fifo"}, "cache_algorithm is 'fifo'"),
        ({"embedding_specs": [(3, 4, AT.HOST, ComputeDevice.CUDA)]}, "allowed: DEVICE, MANAGED,"),
        ({"embedding_specs": [(3, 4, AT.DEVICE, ComputeDevice.MTIA)]}, "MTIA"),
        ({"embedding_specs": [PLACED[1], (3, 4, AT.DEVICE, ComputeDevice.CUDA)]}, "CPU and CUDA"),
        ({"embedding_specs": PLACED, "device": "cuda"}, "the tables are for CPU"),
        ({"feature_table_map": [0, 2]}, "feature_table_map[1] is 2"),
        ({"table_names": ["one"]}, "a name for each of 2 tables"),
        ({"pooling_mode": PoolingMode.NONE}, "needs equal dims"),
        ({"pooling_mode": BoundsCheckMode.FATAL}, "pooling_mode is"),
        ({"weights_precision": SparseType.INT8}, "weights_precision is int8"),
        ({"output_dtype": torch.float64}, "output_dtype is torch.float64"),
        ({"optimizer": OptimType.SHAMPOO}, "optimizer SHAMPOO is not supported"),
        ({"weight_decay_mode": WeightDecayMode.COUNTER}, "weight_decay_mode COUNTER"),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"optimizer": OptimType.ADAM, "beta1": 1}, "beta1 is 1"),
        ({"optimizer": OptimType.NONE, "max_norm": 1}, "max_norm is not supported"),
        ({"initial_accumulator_value": 1}, "initial_accumulator_value is not supported"),
        ({"optimizer_state_dtypes": {"momentum1": SparseType.BF16}}, "names 'momentum1'"),
    ],
)
def test_the_constructor_refuses_by_name(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        TableBatchedEmbeddingBags(**{"embedding_specs": TABLES} | arguments)


def test_a_learning_rate_without_an_optimizer_draws_a_warning():
    with pytest.warns(UserWarning, match="learning_rate=0.5 has no effect"):
        module = make_module(TABLES, optimizer=OptimType.NONE, learning_rate=0.5)
    with pytest.warns(UserWarning, match="learning_rate=0.25 has no effect"):
        module.set_learning_rate(0.25)


def test_update_hyper_parameters_holds_from_the_next_step():
    checked = CheckedModule(TABLES, **ADAM_WITH_DECAY)
    checked.train(steps=3, batch_size=2)
    values = {"eps": 0.3, "beta1": 0.5, "beta2": 0.6, "weight_decay": 2.0, "lower_bound": 0.5}
    checked.module.update_hyper_parameters({"lr": 0.2, **values})
    vars(checked.reference).update(values, learning_rate=0.2)
    checked.train(steps=3, batch_size=2)
    assert checked.module.get_learning_rate() == 0.2


@pytest.mark.parametrize("bad", [{"beta2": 1.0}, {"lr": -1.0}, {"gamma": 1.0}], ids=str)
def test_one_bad_hyper_parameter_changes_none(bad):
    checked = CheckedModule(TABLES, optimizer=OptimType.ADAM)
    with pytest.raises(ValueError, match=next(iter(bad))):
        checked.module.update_hyper_parameters({"lr": 0.7, "eps": 0.7} | bad)
    checked.train(steps=1)


def reset_rows(module, **changes):
    arguments = {
        "pruned_indices": [5, 0, 3, 11, 2],
        "pruned_indices_offsets": [0, 2, 3, 5],
        "logical_table_ids": [1, 2],
        "buffer_ids": [2, 0],
    } | changes
    module.reset_embedding_weight_momentum(**{k: torch.tensor(v) for k, v in arguments.items()})


def test_reset_embedding_weight_momentum_restarts_the_named_rows():
    options = {"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "initial_accumulator_value": 0.25}
    module = make_module(TABLES, feature_table_map=[1, 0, 1], **options)
    expected = snapshot(train(module, range(9), rows=[7, 12, 7]))
    for table, rows in enumerate([[11, 2], [5, 0]]):
        expected[table][rows] = 0
        expected[len(TABLES) + table][rows] = 0.25
    reset_rows(module)
    assert_same_bits(snapshot(module), expected)


@pytest.mark.parametrize(
    "bad",
    [
        {"pruned_indices": [7, 0, 3, 11, 2]},
        {"pruned_indices": [5.0, 0, 3, 11, 2]},
        {"pruned_indices_offsets": [0, 6, 3, 5]},
        {"logical_table_ids": [1, 3]},
        {"buffer_ids": [2, 3]},
    ],
    ids=str,
)
def test_a_bad_reset_changes_no_row(bad):
    module = make_module(TABLES, feature_table_map=[1, 0, 1])
    before = snapshot(module)
    with pytest.raises(ValueError, match=next(iter(bad))):
        reset_rows(module, **bad)
    assert_same_bits(snapshot(module), before)


def test_build_info_names_what_is_in_use():
    info = torch_tbe.build_info()
    assert info["version"] == torch_tbe.__version__
    assert info["cpu_isa"] in info["cpu_isas_supported"]
    assert {"baseline"} <= set(info["cpu_isas_supported"]) <= set(info["cpu_isas_built"])


@pytest.mark.parametrize("variable", ["TBE_CPU_ISA", "TBE_BACKEND"])
def test_a_bad_setting_stops_the_import(variable):
    result = run_python("-c", "import torch_tbe", **{variable: "abacus"})
    assert result.returncode == 1
    assert f"{variable} is 'abacus'" in result.stderr
