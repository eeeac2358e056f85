"""Which learning rate holds after a load, and rates that schedules and users set."""

import pytest
import torch
from torch.testing import assert_close

from support.recipes import EVERY_KIND, batch, first_weights, make, make_unfused, rows_of, train
from torch_tbe import OptimType, TableBatchedEmbeddingBags
from torch_tbe.distributed import ShardedSparseOptimizer, load_checkpoint, save_checkpoint
from torch_tbe.optim import SparseOptimizer


def group_of(bags):
    return bags.fused_optimizer.param_groups[0]


def carry_over(kind, old, new, folder):
    if kind.startswith("sharded"):
        save_checkpoint({"bags": old}, folder)
        load_checkpoint({"bags": new}, folder)
        return
    if hasattr(old, "snapshot"):
        old.snapshot(folder)
        new.load_snapshot(folder)
    new.load_state_dict(old.state_dict())


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize(("given", "expected"), [(0.1, 0.025), (0.5, 0.5)], ids=["resume", "new"])
def test_a_load_continues_the_schedule_unless_another_rate_was_given(
    kind, given, expected, tmp_path
):
    old, new, third = (
        make(kind, tmp_path / str(number), learning_rate=rate)
        for number, rate in enumerate([0.1, given, given])
    )
    group_of(old)["lr"] = 0.025
    carry_over(kind, old, new, tmp_path / "first")
    assert group_of(new)["lr"] == expected
    group_of(new)["lr"] = 0.003
    carry_over(kind, new, third, tmp_path / "second")
    assert group_of(third)["lr"] == 0.003


@pytest.mark.parametrize("kind", ["on SSD", "sharded on SSD"])
@pytest.mark.parametrize(("given", "expected"), [(0.1, 0.025), (0.5, 0.5)], ids=["resume", "new"])
def test_so_does_a_store_that_is_opened_again(kind, given, expected, tmp_path):
    old = make(kind, tmp_path)
    group_of(old)["lr"] = 0.025
    old.close()
    assert group_of(make(kind, tmp_path, learning_rate=given))["lr"] == expected


def test_a_module_that_was_given_no_rate_takes_the_saved_one_and_passes_it_on():
    first, between, last = (
        TableBatchedEmbeddingBags([(2, 2)], learning_rate=r) for r in (0.5, None, 0.5)
    )
    first.set_learning_rate(0.25)
    between.load_state_dict(first.state_dict())
    last.load_state_dict(between.state_dict())
    assert between.get_learning_rate() == last.get_learning_rate() == 0.25


@pytest.mark.parametrize("kind", ["in memory", "cached", "in a hash store"])
def test_a_rate_written_to_its_tensor_is_the_one_that_is_read_and_applied(kind):
    bags = make(kind, eps=0)
    bags.learning_rate_tensor.fill_(0.5)
    assert bags.get_learning_rate() == group_of(bags)["lr"] == 0.5
    assert_close(rows_of(train(bags, [1]))[3], first_weights()[3] - 0.5)


@pytest.mark.parametrize("kind", ["in memory", "on SSD", "sharded"])
def test_a_new_schedule_over_weights_whose_own_has_ended_starts_at_the_given_rate(kind, tmp_path):
    old, new = make(kind, tmp_path / "old"), make(kind, tmp_path / "new")
    group_of(old)["lr"] = 0
    carry_over(kind, old, new, tmp_path / "saved")
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(new.fused_optimizer, 2)
    train(new, [0], new.fused_optimizer)
    scheduler.step()
    assert group_of(new)["lr"] == pytest.approx(0.05)


SCHEDULES = {
    "one cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=10, anneal_strategy="linear"
    ),
    "linear": lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, 0, 10),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", ["in memory", "sharded", "unfused", "sharded unfused"])
def test_a_linear_schedule_runs_to_its_end(kind, schedule):
    if kind.endswith("unfused"):
        bags = make_unfused("in memory" if kind == "unfused" else "sharded")
        sparse = SparseOptimizer if kind == "unfused" else ShardedSparseOptimizer
        optimizer = sparse(bags, OptimType.ADAM, 0.1)
    else:
        bags = make(kind, optimizer=OptimType.ADAM)
        optimizer = bags.fused_optimizer
    scheduler = SCHEDULES[schedule](optimizer)
    for step in range(10):
        train(bags, [step], optimizer)
        scheduler.step()
    optimizer.load_state_dict(optimizer.state_dict())
    before = rows_of(bags)
    assert_close(rows_of(train(bags, [1], optimizer)), before)


def test_a_schedule_of_betas_needs_one_graph():
    modules = [make("in memory", optimizer=OptimType.ADAM) for _ in range(2)]
    torch.compiler.reset()
    functions = [torch.compile(modules[0], backend="aot_eager", fullgraph=True), modules[1]]
    for module, function in zip(modules, functions, strict=True):
        scheduler = SCHEDULES["one cycle"](module.fused_optimizer)
        for step in range(5):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                function(*batch(step)).square().sum().backward()
            module.fused_optimizer.step()
            scheduler.step()
    assert torch.equal(*map(rows_of, modules))


@pytest.mark.parametrize("kind", ["in memory", "in a hash store", "sharded"])
@pytest.mark.parametrize(
    ("option", "mend"),
    [
        ({"weight_decay": 0.5}, "weight_decay_mode=WeightDecayMode.L2"),
        ({"momentum": 0.9}, "leave it out"),
        ({"ftrl_l1": 0.5}, "leave it out"),
        ({"max_gradient": 1.0}, "gradient_clipping=True"),
        ({"max_gradient": 0.5, "gradient_clipping": False}, "gradient_clipping=True"),
    ],
    ids=str,
)
def test_an_option_that_would_have_no_effect_is_refused(kind, option, mend):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.* no effect.*{mend}"):
        make(kind, **option)


def test_a_saved_group_with_a_weight_decay_that_had_no_effect_loads():
    optimizer = make("in memory").fused_optimizer
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"weight_decay": 0.5, "lr": 0.25}
    optimizer.load_state_dict(saved)
    assert [optimizer.param_groups[0][name] for name in ("weight_decay", "lr")] == [0, 0.25]
