"""EmbeddingFusedOptimizer and CombinedOptimizer, in one process."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.harness import DEVICE, FUSED_OPTIMIZERS, assert_same_bits, make_module, snapshot
from support.lockstep import ADAM_WITH_DECAY, TABLES, assert_same_training_state, train, twins
from support.optimizers import dense, rate_of_next_update, through_a_file
from support.reference import STATES
from torch_tbe import ComputeDevice, EmbeddingLocation, OptimType, pack_bags
from torch_tbe.optim import (
    CombinedOptimizer,
    EmbeddingFusedOptimizer,
    KeyValueEmbeddingFusedOptimizer,
)


def fused(key=None, **options):
    return make_module(TABLES, optimizer_key=key, **options).fused_optimizer


@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_state_is_keyed_by_parameter_name(optimizer):
    module = train(make_module(TABLES, optimizer=optimizer, table_names=["a", "b"]), [0])
    view = module.fused_optimizer
    assert isinstance(view, torch.optim.Optimizer)
    for state in view.state, view.state_dict()["state"]:
        assert list(state) == list(view.params) == ["a.weight", "b.weight"]
        assert list(state["b.weight"]) == list(STATES[optimizer.name])
        assert_same_bits(state["b.weight"].values(), module.split_optimizer_states()[1])


def test_tables_without_a_name_of_their_own_go_by_position():
    assert list(fused().state) == ["table_0.weight", "table_1.weight"]
    assert list(fused(table_names=["a", "a"]).state) == ["a_0.weight", "a_1.weight"]
    clashing = make_module([(1, 1)] * 3, table_names=["a", "a", "a_1"]).fused_optimizer
    assert list(clashing.state) == ["a_0.weight", "a_1.weight", "a_1_2.weight"]


def test_a_new_rate_holds_for_the_very_next_update():
    module = make_module(TABLES)
    module.fused_optimizer.param_groups[0]["lr"] = 0.25
    assert rate_of_next_update(module) == pytest.approx(0.25, abs=1e-6)


@pytest.mark.parametrize("combined", [False, True])
def test_torchs_schedulers_work(combined):
    module = make_module(TABLES, learning_rate=0.8)
    optimizer = module.fused_optimizer
    optimizer = CombinedOptimizer([dense(), optimizer]) if combined else optimizer
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    for expected in [0.8, 0.8, 0.4, 0.4, 0.2]:
        assert rate_of_next_update(module) == pytest.approx(expected, abs=1e-6)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_group_and_module_never_disagree(clone):
    original = make_module(TABLES, optimizer=OptimType.ADAM)
    torch.optim.lr_scheduler.StepLR(original.fused_optimizer, 1)
    module = clone(original)
    group = module.fused_optimizer.param_groups[0]
    module.set_learning_rate(0.3)
    assert group["lr"] == dict(group)["lr"] == 0.3
    module.load_state_dict(original.state_dict())
    assert group["lr"] == 0.1
    group.update(lr=0.7, eps=0.5)
    assert (module.get_learning_rate(), original.get_learning_rate()) == (0.7, 0.1)

    original.update_hyper_parameters({"lr": 0.7, "eps": 0.5})
    assert_same_training_state(train(module, [0]), train(original, [0]))
    with pytest.raises(ValueError, match="learning_rate is -1"):
        group["lr"] = -1


def test_a_state_dict_loads_in_place():
    saving, loading = twins(**ADAM_WITH_DECAY)
    train(saving, range(3)).update_hyper_parameters({"lr": 0.05, "beta1": 0.5})
    loading.weights_dev.copy_(saving.weights_dev)
    address = loading.momentum1_dev.data_ptr()
    saved = through_a_file(saving.fused_optimizer.state_dict())
    loading.fused_optimizer.load_state_dict(saved)
    assert loading.momentum1_dev.data_ptr() == address
    assert_same_training_state(train(loading, [3, 4]), train(saving, [3, 4]))


def test_states_behind_a_cache_are_current():
    place = EmbeddingLocation.MANAGED_CACHING, ComputeDevice[DEVICE.type.upper()]
    (plain,) = twins(count=1, **ADAM_WITH_DECAY)
    (cached,) = twins([(*table, *place) for table in TABLES], 1, cache_sets=1, **ADAM_WITH_DECAY)
    early = copy.deepcopy(train(cached, [0]).fused_optimizer.state_dict())
    train(plain, [0, 1])
    saved = train(cached, [1]).fused_optimizer.state_dict()["state"]
    assert_same_bits(saved["table_0.weight"].values(), plain.split_optimizer_states()[0])
    for module in plain, cached:
        train(module, [2]).fused_optimizer.load_state_dict(early)
    assert_same_training_state(train(cached, [3]), train(plain, [3]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.update(format_version=2), "format_version 2, but this optimizer 1"),
        (lambda d: d.update(optimizer="adam"), "optimizer 'adam'"),
        (lambda d: d.update(optimizer_key="other"), "optimizer_key 'other'"),
        (lambda d: d.update(step=-1), "step is -1"),
        (lambda d: d.pop("param_groups"), "no EmbeddingFusedOptimizer's"),
        (lambda d: d["param_groups"][0].update(beta1=2), "beta1 is 2"),
        (lambda d: d["state"]["table_1.weight"].pop("prev_iter"), "table_1.weight has the states"),
        (
            lambda d: d["state"]["table_1.weight"].update(momentum2=torch.ones(1)),
            r"momentum2 of table_1.weight is torch.float32 of shape \[1\]",
        ),
    ],
)
def test_a_dict_that_does_not_fit_changes_nothing(spoil, message):
    saving, loading = twins(**ADAM_WITH_DECAY)
    saved = train(saving, [0]).fused_optimizer.state_dict()
    spoil(saved)
    before = snapshot(loading)
    with pytest.raises(ValueError, match=message):
        loading.fused_optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(loading), before)
    assert loading.get_optimizer_step() == 0


def test_wrong_modules_are_refused():
    with pytest.raises(ValueError, match="NONE; train it with a SparseOptimizer"):
        fused(optimizer=OptimType.NONE)
    with pytest.raises(ValueError, match="need an EmbeddingFusedOptimizer"):
        KeyValueEmbeddingFusedOptimizer(make_module(TABLES))
    with pytest.raises(ValueError, match="cannot take a Linear"):
        EmbeddingFusedOptimizer(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="no further groups"):
        fused().add_param_group({"params": []})


def test_keys_survive_nesting():
    users, more_users, plain, adam = fused("users"), fused("users"), fused(), dense()
    inner = CombinedOptimizer([users, plain])
    outer = CombinedOptimizer([("sparse", inner), ("dense", adam), more_users])
    expected = [("users", users), ("sparse", plain), ("dense", adam), ("users", more_users)]
    assert outer.optimizers == expected
    assert outer.optimizer_keys == ["users", "sparse", "dense"]
    assert inner.optimizer_keys == ["users", None]
    assert outer.by_key("dense") is adam
    assert outer.by_key("users").optimizers == [("users", users), ("users", more_users)]
    with pytest.raises(ValueError, match=r"'user'; known are \['users', 'sparse', 'dense'\]"):
        outer.by_key("user")
    with pytest.raises(ValueError, match="twice"):
        CombinedOptimizer([inner, users])
    with pytest.raises(ValueError, match=r"optims\[1\] is 3"):
        CombinedOptimizer([users, 3])


def test_a_closure_runs_once_and_dense_members_step():
    module, adam = make_module(TABLES), dense()
    weight = adam.param_groups[0]["params"][0]
    optimizer = CombinedOptimizer([module.fused_optimizer, adam])

    def closure():
        (module(*pack_bags([[0], [0]], DEVICE)).sum() + weight.sum()).backward()
        return 7

    assert optimizer.step(closure) == 7
    assert module.get_optimizer_step() == 1
    torch.testing.assert_close(weight.detach(), torch.full([3], 0.9))
    optimizer.zero_grad()
    assert weight.grad is None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["torch.save", "torch.distributed.checkpoint"])
def test_a_combination_loads_into_optimizers_that_never_stepped(way, tmp_path):
    modules = twins(optimizer_key="users", **ADAM_WITH_DECAY)
    train(modules[0], range(2))
    saving, loading = (
        CombinedOptimizer([CombinedOptimizer([module.fused_optimizer]), ("dense", adam)])
        for module, adam in zip(modules, [dense(steps=2), dense()], strict=True)
    )
    if way == "torch.save":
        loading.load_state_dict(through_a_file(saving.state_dict()))
    else:
        dcp.save({"optimizer": saving}, checkpoint_id=tmp_path)
        dcp.load({"optimizer": loading}, checkpoint_id=tmp_path)
    assert len(loading.state) == 3
    for actual, expected in zip(loading.state.values(), saving.state.values(), strict=True):
        assert_same_bits(actual.values(), expected.values())
    assert modules[1].get_optimizer_step() == 2


def test_a_combination_refuses_other_keys_and_loads_all_or_nothing():
    module = train(make_module(TABLES, **ADAM_WITH_DECAY), [0])
    saved = CombinedOptimizer([module.fused_optimizer, ("dense", dense())]).state_dict()
    fresh = fused(**ADAM_WITH_DECAY)
    with pytest.raises(ValueError, match=r"optimizer_keys \[None, 'dense'\]"):
        CombinedOptimizer([fresh, ("other", dense())]).load_state_dict(saved)
    wider = torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match=r"groups of \[1\] parameters, but the Adam of \[2\]"):
        CombinedOptimizer([fresh, ("dense", wider)]).load_state_dict(saved)
    assert fresh.state_dict()["step"] == 0


def test_a_cyclic_schedule_moves_the_betas_of_a_combination():
    modules = [make_module(TABLES, optimizer=OptimType.ADAM) for _ in range(2)]
    combined = CombinedOptimizer([module.fused_optimizer for module in modules])
    torch.optim.lr_scheduler.OneCycleLR(
        combined, 0.1, total_steps=10, max_momentum=0.7, base_momentum=0.6
    )
    assert [group["beta1"] for group in combined.param_groups] == [0.7, 0.7]
    assert len(combined.state) == 2 * len(TABLES)
