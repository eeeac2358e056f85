"""The unfused way: a sparse gradient, and an optimizer that applies it."""

import copy
import io

import pytest
import torch

from support.batches import batch_of, uniform
from support.harness import (
    DEVICE,
    FUSED_OPTIMIZERS,
    HYPER_PARAMETERS,
    assert_close,
    assert_same_bits,
    make_module,
    run_step,
    snapshot,
)
from support.lockstep import ROWS, TABLES, fixed_gradient, train, twins
from torch_tbe import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SparseType,
    TableBatchedEmbeddingBags,
    WeightDecayMode,
)
from torch_tbe.optim import CombinedOptimizer, SparseOptimizer

MODULE_OPTIONS = ("weights_precision", "feature_table_map")


def unfused(rule, tables=TABLES, **options):
    """The optimizer whose module starts as `fused` with the same arguments does."""
    module_options = {name: options.pop(name) for name in MODULE_OPTIONS if name in options}
    (module,) = twins(tables, count=1, optimizer=OptimType.NONE, **module_options)
    options = HYPER_PARAMETERS[rule] | options
    return module, SparseOptimizer(module, rule, lr=options.pop("learning_rate"), **options)


def fused(rule, tables=TABLES, **options):
    return twins(tables, count=1, optimizer=rule, **options)[0]


def train_unfused(module, optimizer, steps, rows=ROWS):
    for step in steps:
        optimizer.zero_grad()
        train(module, [step], rows)
        optimizer.step()
    return tables_of(module, optimizer)


def tables_of(module, optimizer):
    states = [state for table in optimizer.split_optimizer_states() for state in table]
    return snapshot(module) + [state.to("cpu", copy=True) for state in states]


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.kernels
@pytest.mark.parametrize("rule", FUSED_OPTIMIZERS)
def test_two_half_batches_equal_the_fused_step_on_the_whole(rule):
    tables, features = [(12, 6), (0, 2), (7, 20)], [0, 2, 0]
    whole = fused(rule, tables, feature_table_map=features)
    module, optimizer = unfused(rule, tables, feature_table_map=features)
    for _ in range(3):
        bags = [torch.randint(tables[table][0], [6, 2]) for table in features]
        gradient = uniform(6, whole.total_D)
        optimizer.zero_grad()
        for each, part in [(whole, slice(6)), (module, slice(3)), (module, slice(3, 6))]:
            batch = batch_of([bag for feature in bags for bag in feature[part].tolist()])
            run_step(each, batch, lambda *_, values=gradient[part]: values)
        optimizer.step()
    assert_all_close(tables_of(module, optimizer), snapshot(whole))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "options",
    [
        {"weights_precision": SparseType.FP16},
        {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
        {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.L2, "max_norm": 0.7},
        {"initial_accumulator_value": 0.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_one_batch_gives_the_bits_of_the_fused_step(options):
    rule = OptimType.EXACT_ADAGRAD
    actual = train_unfused(*unfused(rule, **options), range(4))
    assert_same_bits(actual, snapshot(train(fused(rule, **options), range(4))))


@pytest.mark.kernels
def test_a_table_frozen_later_keeps_weights_and_states():
    module, optimizer = unfused(OptimType.ADAM)
    expected = train(fused(OptimType.ADAM), range(2))
    train_unfused(module, optimizer, range(2))
    for each in (module, expected):
        each.freeze([0])
    assert_all_close(train_unfused(module, optimizer, [2]), snapshot(train(expected, [2])))


@pytest.mark.host
def test_tables_in_several_buffers():
    at, rows = EmbeddingLocation, [5, 6, 7]
    places = [(5, 4, at.HOST), (6, 3, at.DEVICE), (7, 6, at.HOST)]
    specs = [(*place, ComputeDevice.CPU) for place in places]
    module = TableBatchedEmbeddingBags(specs, optimizer=OptimType.NONE)
    expected = TableBatchedEmbeddingBags(specs, optimizer=OptimType.ADAM, eps=0.1)
    actual = train_unfused(module, SparseOptimizer(module, OptimType.ADAM, eps=0.1), range(3), rows)
    assert_all_close(actual, snapshot(train(expected, range(3), rows)))


def test_a_scheduler_sets_the_learning_rate():
    (module, optimizer), expected = unfused(OptimType.ADAM), fused(OptimType.ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        train_unfused(module, optimizer, [step])
        scheduler.step()
        train(expected, [step]).set_learning_rate(0.1 * 0.5 ** (step + 1))
    assert_all_close(tables_of(module, optimizer), snapshot(expected))


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
def test_grad_scaler_unscales_and_skips_an_overflow(precision):
    module, optimizer = unfused(OptimType.ADAM, weights_precision=precision)
    expected = fused(OptimType.ADAM, weights_precision=precision)
    scaler, batch = torch.amp.GradScaler(DEVICE.type), batch_of([[1, 3], [2]])
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        output = module(**batch.arguments(DEVICE))
        scaler.scale(factor * (output * fixed_gradient(1, 10).to(output)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    for _ in range(2):
        run_step(expected, batch, fixed_gradient)
    assert_same_bits(tables_of(module, optimizer), snapshot(expected))


def test_a_step_without_a_gradient_does_not_count():
    module, optimizer = unfused(OptimType.ADAM)
    assert optimizer.step(lambda: "loss") == "loss"
    expected = snapshot(train(fused(OptimType.ADAM), [0]))
    assert_all_close(train_unfused(module, optimizer, [0]), expected)


def test_training_resumes_from_both_state_dicts():
    module, optimizer = unfused(OptimType.ADAM, weights_precision=SparseType.FP16, eps=0.3)
    train_unfused(module, optimizer, range(3))
    file = io.BytesIO()
    torch.save([module.state_dict(), optimizer.state_dict()], file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert saved[1]["param_groups"][0]["format_version"] == 1

    resumed = unfused(OptimType.ADAM, weights_precision=SparseType.FP16, learning_rate=0.9)
    for each, state in zip(resumed, saved, strict=True):
        each.load_state_dict(state)
    assert_same_bits(train_unfused(*resumed, [3, 4]), train_unfused(module, optimizer, [3, 4]))


def test_loading_checks_values_first_and_calls_hooks():
    module, optimizer = unfused(OptimType.ADAM)
    saved, calls = copy.deepcopy(optimizer.state_dict()), []
    before = train_unfused(module, optimizer, [0])
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    with pytest.raises(ValueError, match="beta1 is 2"):
        optimizer.load_state_dict(
            saved | {"param_groups": [saved["param_groups"][0] | {"beta1": 2}]}
        )
    assert_same_bits(tables_of(module, optimizer), before)
    optimizer.load_state_dict(saved)
    assert calls == ["before", "before", "after"]


def test_a_combination_loads_nothing_if_its_sparse_optimizer_does_not_fit():
    def combined(rule, lr):
        return CombinedOptimizer([torch.optim.SGD([torch.zeros(1)], lr), unfused(rule)[1]])

    optimizer = combined(OptimType.ADAM, lr=1)
    with pytest.raises(ValueError, match="optimizer 'lamb'"):
        optimizer.load_state_dict(combined(OptimType.LAMB, lr=2).state_dict())
    assert optimizer.param_groups[0]["lr"] == 1


def test_a_cyclic_schedule_moves_the_betas():
    (module, optimizer), expected = unfused(OptimType.ADAM), fused(OptimType.ADAM)
    torchs = torch.optim.Adam([torch.zeros(1)])
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 10) for o in (optimizer, torchs)]
    for step in range(3):
        group = torchs.param_groups[0]
        expected.update_hyper_parameters({"lr": group["lr"], "beta1": group["betas"][0]})
        train(expected, [step])
        train_unfused(module, optimizer, [step])
        torchs.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_all_close(tables_of(module, optimizer), snapshot(expected))


def test_a_deep_copy_trains_its_own_module():
    pair = unfused(OptimType.ADAM)
    train_unfused(*pair, [0])
    assert_same_bits(train_unfused(*copy.deepcopy(pair), [1]), train_unfused(*pair, [1]))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: unfused(OptimType.LAMB)[1], "optimizer 'lamb'"),
        (lambda: unfused(OptimType.ADAM, TABLES[::-1])[1], "tables"),
        (lambda: torch.optim.SGD([torch.zeros(1)]), "format_version None"),
    ],
)
def test_a_state_dict_that_does_not_fit_loads_nothing(other, message):
    module, optimizer = unfused(OptimType.ADAM)
    before = train_unfused(module, optimizer, [0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other().state_dict())
    assert_same_bits(tables_of(module, optimizer), before)


@pytest.mark.parametrize(
    ("modules_rule", "arguments", "message"),
    [
        (OptimType.ADAM, {}, "it must be NONE"),
        (OptimType.NONE, {"optimizer": OptimType.NONE}, "must name an update rule"),
        (OptimType.NONE, {"weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}, "GLOBAL needs"),
        (OptimType.NONE, {"betas": (0.9, 0.99)}, "unknown hyper-parameter 'betas'"),
        (OptimType.NONE, {"lr": -1}, "lr is -1"),
    ],
)
def test_what_cannot_work_is_refused(modules_rule, arguments, message):
    module = make_module(TABLES, optimizer=modules_rule)
    with pytest.raises(ValueError, match=message):
        SparseOptimizer(module, **{"optimizer": OptimType.ADAM} | arguments)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_torchs_optimizers_train_it_as_they_train_embedding_bags(kind):
    module = make_module(TABLES, optimizer=OptimType.NONE)
    bags = module.to_embedding_bags().requires_grad_()
    optimizers = [kind(each.parameters(), lr=0.1) for each in (module, bags)]
    for _ in range(3):
        ids, gradient = [torch.randint(rows, [4, 2]) for rows in ROWS], uniform(4, 10)
        run_step(module, batch_of(torch.cat(ids).tolist()), lambda *_, g=gradient: g)
        for bag, bag_ids, part in zip(bags, ids, gradient.split(module.dims, 1), strict=True):
            bag.sparse = True
            bag(bag_ids.to(DEVICE)).backward(part.to(DEVICE))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_all_close(snapshot(module), [bag.weight for bag in bags])
