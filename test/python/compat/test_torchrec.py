"""TorchRec's sharded collections on our kernels, on two Gloo ranks."""

import subprocess
import sys
import types

import pytest
import torch

import torch_tbe.torchrec
from support.batches import Batch, random_batch, uniform
from support.harness import assert_close, assert_same_bits
from support.reference import Reference
from support.torchrec_ranks import WORLD_SIZE, RankError, Ranks
from torch_tbe import OptimType, PoolingMode, WeightDecayMode

pytestmark = pytest.mark.xdist_group("torchrec")

DIM, BATCH_SIZE = 16, 6
TABLES = {
    "user": (31, DIM, ["user"]),
    "item": (20, DIM, ["item", "history"]),
    "genre": (8, DIM, ["genre"]),
}
FEATURE_TABLES = [0, 1, 1, 2]
FEATURE_ROWS = [31, 20, 20, 8]


def table_wise(*ranks):
    return {table: ("table_wise", rank) for table, rank in zip(TABLES, ranks, strict=True)}


PLANS = {
    "table-wise": table_wise(0, 1, 0),
    "row-wise": dict.fromkeys(TABLES, ("row_wise",)),
    "mixed": {"user": ("row_wise",), "item": ("column_wise", [1, 0]), "genre": ("table_wise", 1)},
}

# As in harness.py, a large eps keeps the rules from magnifying rounding errors.
ADAGRAD = {"optimizer": "EXACT_ADAGRAD", "learning_rate": 0.1, "eps": 0.1}
ROWWISE_ADAGRAD = ADAGRAD | {"optimizer": "EXACT_ROWWISE_ADAGRAD"}
FBGEMMS_OPTIMIZERS = {
    "sgd": {"optimizer": "EXACT_SGD", "learning_rate": 0.1},
    "adagrad": ADAGRAD,
    "rowwise adagrad": ROWWISE_ADAGRAD,
}
ADAM = ADAGRAD | {"optimizer": "ADAM", "beta1": 0.8, "beta2": 0.9}
FURTHER_OPTIMIZERS = {
    "adam": ADAM,
    "partial rowwise adam": ADAM | {"optimizer": "PARTIAL_ROWWISE_ADAM"},
    "global decay": ROWWISE_ADAGRAD | {"weight_decay": 0.5, "weight_decay_mode": "DECOUPLE_GLOBAL"},
}
KEYED = {
    "user": {"lr": 0.1, "optimizer_key": "users"},
    "item": {"lr": 0.1, "optimizer_key": "items"},
    "genre": {"lr": 0.1},
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(tmp_path_factory.mktemp("torchrec") / "store")
    yield started
    started.close()


def random_inputs(pooling="SUM", weighted=False, variable=False):
    """Per rank: a batch, its output's gradient and, for variable sizes, each sample's bags."""
    inputs = []
    for _ in range(WORLD_SIZE):
        sizes = torch.randint(1, BATCH_SIZE, [len(FEATURE_ROWS), 1]).tolist()
        batch = random_batch(FEATURE_ROWS, sizes if variable else BATCH_SIZE, weighted=weighted)
        shape = [len(batch.indices), DIM] if pooling == "NONE" else [BATCH_SIZE, 4 * DIM]
        samples = torch.stack([torch.arange(BATCH_SIZE) % size for (size,) in sizes])
        inputs.append((batch, uniform(*shape), samples if variable else None))
    return inputs


def train_alike(*jobs, steps=3, **kind):
    """Trains on the same batches, and compares the outputs and then the tables."""
    first, *others = jobs
    for _ in range(steps):
        inputs = random_inputs(**kind)
        expected = torch.cat(first.step(inputs))
        for job in others:
            assert_close(torch.cat(job.step(inputs)), expected, "outputs")
    expected = first.tables()[0]
    for job in others:
        actual = job.tables()[0]
        assert actual.keys() == expected.keys()
        for name, tensor in expected.items():
            assert_close(actual[name].float(), tensor, name)


def assert_same_tables(job, expected):
    actual = job.tables()[0]
    assert actual.keys() == expected.keys()
    assert_same_bits([actual[name] for name in expected], list(expected.values()))


def both_kernels(ranks, *args, **kwargs):
    jobs = {each: ranks.job(each, TABLES, *args, **kwargs) for each in ("fbgemm", "ours")}
    for kernels, job in jobs.items():
        assert set.union(*job.kernel_types()) == {kernels}
    return jobs.values()


@pytest.mark.parametrize("optimizer", FBGEMMS_OPTIMIZERS)
@pytest.mark.parametrize("pooling", ["SUM", "MEAN", "NONE"])
@pytest.mark.parametrize("plan", PLANS)
def test_one_seed_trains_to_fbgemms_weights(ranks, plan, pooling, optimizer):
    jobs = both_kernels(ranks, PLANS[plan], FBGEMMS_OPTIMIZERS[optimizer], pooling)
    train_alike(*jobs, pooling=pooling)


@pytest.mark.parametrize("plan", PLANS)
def test_per_sample_weights(ranks, plan):
    train_alike(*both_kernels(ranks, PLANS[plan], ADAGRAD, weighted=True), weighted=True)


# Not row-wise: TorchRec then gathers tensors of unequal sizes, which Gloo refuses.
@pytest.mark.parametrize(
    "plan", [table_wise(0, 1, 0), table_wise(1, 1, 1)], ids=["apart", "together"]
)
def test_variable_batch_sizes(ranks, plan):
    """Tables with different keys get a module each, and those fill one shared output."""
    several_modules = ranks.job("ours", TABLES, plan, ROWWISE_ADAGRAD, table_params=KEYED)
    train_alike(*both_kernels(ranks, plan, ROWWISE_ADAGRAD), several_modules, variable=True)


def test_an_older_model_keeps_fbgemms_kernels_while_ours_are_installed(ranks):
    fbgemm, ours = both_kernels(ranks, PLANS["table-wise"], ROWWISE_ADAGRAD)
    inputs = random_inputs(variable=True)
    outputs = [torch.cat(job.step(inputs, installed=True)) for job in (ours, fbgemm)]
    assert_close(*outputs)


def test_half_precision_tables(ranks):
    fbgemm, ours = both_kernels(ranks, PLANS["row-wise"], ADAGRAD, data_type="FP16")
    assert_same_tables(ours, fbgemm.tables()[0])
    inputs = random_inputs()
    assert_close(torch.cat(ours.step(inputs)), torch.cat(fbgemm.step(inputs)))
    for name, tensor in ours.tables()[0].items():
        assert tensor.dtype == (torch.float32 if ":" in name else torch.float16)


def joined(inputs, pooling):
    """The ranks' inputs as one batch, with the gradient divided as TorchRec divides it."""
    ids, lengths, gradients = [], [], []
    for feature in range(len(FEATURE_TABLES)):
        for batch, gradient, _ in inputs:
            bounds = batch.offsets[feature * BATCH_SIZE : (feature + 1) * BATCH_SIZE + 1]
            ids.append(batch.indices[bounds[0] : bounds[-1]])
            lengths.append(bounds.diff())
            gradients.append(gradient[bounds[0] : bounds[-1]])
    if pooling != "NONE":
        gradients = [gradient for _, gradient, _ in inputs]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return Batch(torch.cat(ids), offsets), torch.cat(gradients) / WORLD_SIZE


@pytest.mark.parametrize("optimizer", FURTHER_OPTIMIZERS)
@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
@pytest.mark.parametrize("plan", ["table-wise", "row-wise"])
def test_optimizers_that_fbgemm_lacks_on_the_cpu(ranks, plan, pooling, optimizer):
    options = FURTHER_OPTIMIZERS[optimizer]
    job = ranks.job("ours", TABLES, PLANS[plan], options, pooling)
    collection = "embeddings" if pooling == "NONE" else "embedding_bags"
    names = [f"sparse.{collection}.{table}.weight" for table in TABLES]
    initial = job.tables()[0]
    enums = {
        "optimizer": OptimType[options["optimizer"]],
        "weight_decay_mode": WeightDecayMode[options.get("weight_decay_mode", "NONE")],
    }
    reference = Reference(
        [initial[name] for name in names],
        feature_table_map=FEATURE_TABLES,
        pooling_mode=PoolingMode[pooling],
        **options | enums,
    )
    for _ in range(4):
        inputs = random_inputs(pooling)
        job.step(inputs)
        batch, gradient = joined(inputs, pooling)
        reference.backward(reference.forward(**batch.arguments()), gradient)

    tables = job.tables()[0]
    for number, (table, name) in enumerate(zip(TABLES, names, strict=True)):
        assert_close(tables[name], reference.weights[number], name)
        for state, expected in reference.states[number].items():
            key = f"{name}:{table}.{state.replace('momentum2', 'exp_avg_sq')}"
            assert_close(tables[key].float(), expected, key)


def test_named_parameters_are_views_of_the_tables(ranks):
    job = ranks.job("ours", TABLES, PLANS["row-wise"], ADAGRAD)
    job.step(random_inputs())
    expected = {f"sparse.embedding_bags.{table}.weight": True for table in TABLES}
    assert job.parameters_match_state_dict() == [expected] * WORLD_SIZE


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
@pytest.mark.parametrize("plan", ["table-wise", "row-wise"])
@pytest.mark.parametrize("kernels", [("fbgemm", "ours"), ("ours", "fbgemm")], ids=" to ".join)
def test_state_dicts_pass_between_the_kernels(ranks, kernels, plan, pooling):
    source, target = (
        ranks.job(each, TABLES, PLANS[plan], ROWWISE_ADAGRAD, pooling, seed=10 * seed)
        for seed, each in enumerate(kernels)
    )
    train_alike(source, pooling=pooling)
    target.load_from(source)
    assert_same_tables(target, source.tables()[0])
    train_alike(source, target, pooling=pooling)


@pytest.mark.parametrize(
    ("kernels", "options"),
    [("fbgemm", ROWWISE_ADAGRAD), ("ours", FURTHER_OPTIMIZERS["partial rowwise adam"])],
    ids=["fbgemm's", "partial rowwise adam"],
)
def test_a_checkpoint_loads_under_another_plan(ranks, kernels, options, tmp_path):
    source = ranks.job(kernels, TABLES, PLANS["table-wise"], options)
    train_alike(source, steps=3)
    source.save(tmp_path)
    target = ranks.job("ours", TABLES, PLANS["row-wise"], options, seed=10)
    target.load(tmp_path)
    train_alike(source, target)


def test_an_optimizers_dict_without_the_step_still_loads(ranks):
    source, target = (ranks.job("ours", TABLES, PLANS["row-wise"], ADAM, seed=s) for s in (0, 10))
    train_alike(source, steps=3)
    target.load_from(source, without_steps=True)
    target.set_optimizer_step(3)
    train_alike(source, target)


def test_a_table_is_frozen_through_its_parameter(ranks):
    job = ranks.job("ours", TABLES, PLANS["table-wise"], ADAGRAD)
    names = [f"sparse.embedding_bags.{table}.weight" for table in TABLES]
    for trains in False, True:
        job.require_grad("item", trains)
        before = job.tables()[0]
        job.step(random_inputs())
        after = job.tables()[0]
        assert [not torch.equal(before[name], after[name]) for name in names] == [
            True,
            trains,
            True,
        ]


def test_a_grad_scaler_is_refused(ranks):
    with pytest.raises(RankError, match="GradScaler cannot take a fused optimizer"):
        ranks.job("ours", TABLES, PLANS["row-wise"], ADAGRAD).step_with_a_scaler()


def column_wise(*ranks):
    return PLANS["table-wise"] | {"item": ("column_wise", list(ranks))}


# Gloo cannot send to the sender, so TorchRec's reshard needs every shard of a table to move.
MOVES = {
    "one table": [table_wise(0, 1, 0), table_wise(0, 1, 1)],
    "all tables and back": [table_wise(0, 1, 0), table_wise(1, 0, 1), table_wise(0, 1, 0)],
    "leaving a rank empty": [table_wise(0, 1, 0), table_wise(0, 0, 0), table_wise(1, 1, 1)],
    "column-wise shards": [column_wise(0, 1), column_wise(1, 0)],
    "beside row-wise": [
        table_wise(0, 1, 0) | {"user": ("row_wise",)},
        table_wise(0, 0, 1) | {"user": ("row_wise",)},
    ],
}


@pytest.mark.parametrize("optimizer", FBGEMMS_OPTIMIZERS)
@pytest.mark.parametrize("move", MOVES)
def test_reshard_trains_on_as_with_fbgemm(ranks, move, optimizer):
    first, *plans = MOVES[move]
    fbgemm, ours = both_kernels(ranks, first, FBGEMMS_OPTIMIZERS[optimizer])
    unmoved = ranks.job("fbgemm", TABLES, first, FBGEMMS_OPTIMIZERS[optimizer])
    for plan in plans:
        train_alike(unmoved, fbgemm, ours, steps=2)
        before = ours.tables()[0]
        fbgemm.reshard(plan)
        ours.reshard(plan)
        assert_same_tables(ours, before)
    assert set.union(*ours.kernel_types()) == {"ours"}
    train_alike(unmoved, fbgemm, ours, steps=2)


@pytest.mark.parametrize("optimizer", FURTHER_OPTIMIZERS)
@pytest.mark.parametrize("move", MOVES)
def test_reshard_keeps_every_state_and_the_step(ranks, move, optimizer):
    first, *plans = MOVES[move]
    unmoved, moved = (
        ranks.job("ours", TABLES, first, FURTHER_OPTIMIZERS[optimizer]) for _ in range(2)
    )
    for plan in plans:
        train_alike(unmoved, moved, steps=2)
        moved.reshard(plan)
    train_alike(unmoved, moved, steps=2)


def test_reshard_keeps_the_learning_rate(ranks):
    options = ADAGRAD | {"optimizer_key": "all"}
    unmoved, moved = (ranks.job("ours", TABLES, table_wise(0, 0, 0), options) for _ in range(2))
    for job in unmoved, moved:
        job.set_learning_rate("all", 0.5)
    moved.reshard(table_wise(1, 0, 1))
    train_alike(unmoved, moved, steps=2)


def test_reshard_away_from_a_plan_with_the_inputs_order_of_features(ranks):
    """With FBGEMM's kernels, TorchRec 1.9.2 then looks ids up in the wrong tables."""
    unmoved, moved = both_kernels(ranks, table_wise(0, 0, 1), ADAGRAD)
    train_alike(unmoved, moved, steps=1)
    moved.reshard(table_wise(1, 0, 0))
    train_alike(unmoved, moved, steps=2)


@pytest.mark.parametrize("pooling", ["SUM", "NONE"])
def test_a_key_in_the_sharders_fused_params_reaches_the_optimizers(ranks, pooling):
    job = ranks.job("ours", TABLES, PLANS["row-wise"], ADAGRAD | {"optimizer_key": "all"}, pooling)
    assert job.keys() == [dict.fromkeys(TABLES, ("all", "all"))] * WORLD_SIZE


def test_keys_leave_the_names_in_state_dicts_alone(ranks):
    keyed = ranks.job("ours", TABLES, PLANS["row-wise"], ADAGRAD | {"optimizer_key": "all"})
    train_alike(ranks.job("fbgemm", TABLES, PLANS["row-wise"], ADAGRAD), keyed, steps=1)


def test_keys_survive_a_reshard_and_choose_what_learns(ranks):
    job = ranks.job("ours", TABLES, table_wise(0, 1, 0), {}, table_params=KEYED)
    users, items, unkeyed = ("users", "users"), ("items", "items"), ("", None)
    assert job.keys() == [{"user": users, "genre": unkeyed}, {"item": items}]
    job.reshard(table_wise(1, 1, 0))
    assert job.keys() == [{"genre": unkeyed}, {"user": users, "item": items}]

    job.set_learning_rate("users", -1e-9)  # where a linear schedule may end
    before = job.tables()[0]
    job.step(random_inputs())
    after = job.tables()[0]
    names = [f"sparse.embedding_bags.{table}.weight" for table in TABLES]
    assert [torch.equal(before[name], after[name]) for name in names] == [True, False, False]


def test_bad_input_is_reported_with_the_tables_name(ranks):
    job = ranks.job("ours", TABLES, table_wise(0, 1, 0), ADAGRAD)
    inputs = random_inputs()
    for batch, _, _ in inputs:
        batch.indices += 100
    with pytest.raises(RankError, match=r"table 0 \('user'\)\) is outside the valid range"):
        job.step(inputs)


@pytest.mark.parametrize(
    ("fused_params", "message"),
    [({"optimizer": "NONE"}, "optimizer NONE is not"), ({"is_qr_tbe": True}, "is_qr_tbe is not")],
)
def test_unsupported_fused_params_are_refused_by_name(ranks, fused_params, message):
    with pytest.raises(RankError, match=message):
        ranks.job("ours", TABLES, PLANS["row-wise"], fused_params)


def test_quantizing_in_place_is_refused_with_the_tables_intact(ranks):
    job = ranks.job("ours", TABLES, PLANS["row-wise"], ADAGRAD)
    before = job.tables()[0]
    with pytest.raises(RankError, match="quantize_embedding_modules is not supported"):
        job.quantize()
    assert_same_tables(job, before)


def test_uninstall_restores_torchrec_after_any_number_of_installs(ranks):
    job = ranks.job("fbgemm", TABLES, PLANS["row-wise"], ADAGRAD)
    for while_installed, afterwards in job.changes_in_torchrec(installs=2):
        assert while_installed
        assert not afterwards


@pytest.mark.parametrize("version", ["1.8.0", "1.90.1", "2.0.0+cpu"])
def test_an_unknown_torchrec_is_named(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrec", types.SimpleNamespace(__version__=version))
    with pytest.raises(RuntimeError) as raised:
        torch_tbe.torchrec.install()
    assert f"TorchRec {version} is installed" in str(raised.value)
    assert "knows only 1.9.x" in str(raised.value)


def test_a_missing_torchrec_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrec", None)
    with pytest.raises(ImportError, match=r"needs TorchRec 1\.9"):
        torch_tbe.torchrec.install()


def test_importing_the_adapter_imports_neither_torchrec_nor_fbgemm():
    code = "import sys, torch_tbe.torchrec; print(*{'torchrec', 'fbgemm_gpu'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
