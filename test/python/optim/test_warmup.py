"""WarmupOptimizer, against TorchRec's and as seen in the updates."""

import pytest
import torch

from support.harness import make_module
from support.lockstep import TABLES
from support.optimizers import dense, rate_of_next_update, through_a_file
from torch_tbe.optim import (
    CombinedOptimizer,
    WarmupOptimizer,
    WarmupPolicy,
    WarmupStage,
)

EVERY_POLICY = [
    {"policy": "linear", "max_iters": 4, "value": 0.1},
    {"policy": "constant", "max_iters": 6, "value": 0.7, "lr_scale": 0.5},
    {"policy": "poly", "max_iters": 10, "value": 2.0},
    {"policy": "poly", "max_iters": 13, "value": 0.5, "decay_iters": 30},
    {"policy": "step", "max_iters": 16, "value": 0.9},
    {"policy": "step", "max_iters": 22, "value": 0.8, "decay_iters": 3},
    {"policy": "inv_sqrt", "max_iters": 25, "lr_scale": 3.0},
    {"policy": "cosine_annealing_warm_restarts", "max_iters": 35, "value": 0.2, "sgdr_period": 4},
    {"policy": "none", "max_iters": 37, "lr_scale": 2.0},
    {"policy": "interpolate", "max_iters": 44, "start_interpolating_iters": 37, "end_value": 0.3},
]
RAMP = [WarmupStage(WarmupPolicy.LINEAR, max_iters=4, value=0.0)]
HALVE = [WarmupStage(WarmupPolicy.STEP, max_iters=100, value=0.5)]


def rates(optimizer, count):
    result = []
    for _ in range(count):
        result.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
    return result


def two_keys():
    modules = [make_module(TABLES, optimizer_key=key, learning_rate=0.8) for key in "ab"]
    optimizers = [*(module.fused_optimizer for module in modules), ("dense", dense())]
    return modules, CombinedOptimizer(optimizers)


def test_every_policy_gives_torchrecs_rates():
    from torchrec.optim import keyed, warmup  # slow to import

    def stages(stage, policy):
        return [stage(**each | {"policy": policy(each["policy"])}) for each in EVERY_POLICY]

    wrapped = keyed.KeyedOptimizerWrapper({"w": torch.ones(1)}, torch.optim.SGD)
    theirs = warmup.WarmupOptimizer(wrapped, stages(warmup.WarmupStage, warmup.WarmupPolicy), 0.3)
    expected = pytest.approx(rates(theirs, 48), rel=1e-14)
    assert {p.name: p.value for p in WarmupPolicy} == {p.name: p.value for p in warmup.WarmupPolicy}
    for names in (WarmupStage, WarmupPolicy), (warmup.WarmupStage, warmup.WarmupPolicy):
        assert rates(WarmupOptimizer(dense(), stages(*names), lr=0.3), 48) == expected


def test_rates_stay_defined_where_torchrecs_formulas_are_not():
    root = WarmupOptimizer(dense(), [WarmupStage(WarmupPolicy.INVSQRT, 9)], lr=1)
    assert rates(root, 5) == pytest.approx([1, 1, 2**-0.5, 3**-0.5, 0.5])
    poly = WarmupOptimizer(dense(), [WarmupStage(WarmupPolicy.POLY, 9, 0.5, decay_iters=2)], lr=1)
    assert rates(poly, 4) == pytest.approx([1, 0.5**0.5, 0, 0])


def test_each_key_follows_its_schedule_and_resumes():
    modules, combined = two_keys()
    optimizer = WarmupOptimizer(combined, {"a": RAMP, "b": HALVE}, lr={"b": 0.4})
    for step in range(7):
        if step == 3:
            saved = through_a_file(optimizer.state_dict())
            modules, combined = two_keys()
            optimizer = WarmupOptimizer(combined, {"a": RAMP, "b": HALVE})
            optimizer.load_state_dict(saved)
        assert optimizer.iteration == step
        expected = [0.8 * min(step / 4, 1), 0.4 * 0.5**step]
        assert list(map(rate_of_next_update, modules)) == pytest.approx(expected, abs=1e-6)
        assert optimizer.by_key("dense").param_groups[0]["lr"] == 0.1
        optimizer.step()


def test_a_warmup_inside_a_combination_keeps_its_keys_and_steps():
    _, combined = two_keys()
    outer = CombinedOptimizer([WarmupOptimizer(combined, RAMP)])
    assert outer.optimizer_keys == ["a", "b", "dense"]
    assert rates(outer, 3) == pytest.approx([0, 0.2, 0.4])


def test_a_rate_that_is_a_tensor_stays_that_tensor():
    rate = torch.tensor(0.5)
    WarmupOptimizer(torch.optim.Adam([torch.ones(1)], lr=rate), HALVE).step()
    assert rate == 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stages": {"c": RAMP}}, r"key 'c'; known are \['a', 'b', 'dense'\]"),
        ({"stages": RAMP, "lr": {"c": 1}}, "key 'c'; known are"),
        ({"stages": {"a": RAMP}, "lr": {"b": 1}}, "'b', which has no schedule"),
        ({"stages": RAMP, "lr": -1}, "lr is -1"),
        ({"stages": RAMP[0]}, "a list of WarmupStage"),
        ({"stages": [3]}, r"stages\[0\] is 3"),
        ({"stages": {"a": RAMP * 2}}, r"stages\['a'\]\[1\].max_iters is 4; .* 5 to"),
        ({"stages": [WarmupStage(value=-1)]}, "value is -1"),
        ({"stages": [WarmupStage(WarmupPolicy.INTERPOLATE)]}, "start_interpolating_iters is None"),
        (
            {
                "stages": [
                    WarmupStage("interpolate", 9, 0, start_interpolating_iters=5, end_value=1)
                ]
            },
            "negative rate at iteration 0",
        ),
    ],
)
def test_bad_arguments_change_no_rate(arguments, message):
    _, combined = two_keys()
    with pytest.raises(ValueError, match=message):
        WarmupOptimizer(combined, **arguments)
    assert [group["lr"] for group in combined.param_groups] == [0.8, 0.8, 0.1]


def test_a_field_that_the_policy_does_not_read_draws_a_warning():
    with pytest.warns(UserWarning, match="sgdr_period=5 has no effect with policy LINEAR"):
        WarmupOptimizer(dense(), [WarmupStage(sgdr_period=5)])


def test_a_dict_of_another_version_or_schedule_is_refused():
    optimizer = WarmupOptimizer(two_keys()[1], RAMP)
    with pytest.raises(ValueError, match="format_version 2"):
        optimizer.load_state_dict(optimizer.state_dict() | {"format_version": 2})
    with pytest.raises(ValueError, match="schedules 1 parameter groups, but this optimizer 3"):
        optimizer.load_state_dict(WarmupOptimizer(two_keys()[1], {"a": RAMP}).state_dict())
