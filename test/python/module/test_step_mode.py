"""With update_on="step", torch's habits give what they give with nn.EmbeddingBag."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_tbe
from support.harness import FUSED_OPTIMIZERS, OP_ERRORS
from support.kinds import KINDS, contents, make_kind
from support.twins import assert_same_run, train_with_scaler
from torch_tbe import OptimType, PoolingMode, TableBatchedEmbeddingBags, WeightDecayMode, pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, Table
from torch_tbe.optim import SparseOptimizer
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

TABLES = [(90, 8), (40, 8)]
EACH_KIND = pytest.mark.parametrize("kind", KINDS)


def matrices(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(rows, [8, 3], generator=generator) for rows, _ in TABLES]


def loss(module, seed):
    return (module(*pack_bags(matrices(seed))) - 1).square().sum()


def in_step_mode(kind="in memory", folder=None, **options):
    return make_kind(kind, TABLES, folder, update_on="step", **options)


def twin_of(module, mode="sum"):
    bags = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(rows[:].clone(), freeze=False, mode=mode)
        for rows in module.split_embedding_weights()
    )
    return bags, torch.optim.Adagrad(bags.parameters(), lr=0.1, eps=0.1)


def twin_loss(bags, seed):
    outputs = [bag(ids) for bag, ids in zip(bags, matrices(seed), strict=True)]
    return (torch.cat(outputs, 1) - 1).square().sum()


def assert_rows_equal(module, bags):
    assert_close(contents(module)[:2], [bag.weight.detach() for bag in bags])


def assert_same_bits(first, second):
    assert all(map(torch.equal, contents(first), contents(second)))


@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_scaler_accumulation_clipping_and_an_overflow(kind, mode):
    module = in_step_mode(kind, pooling_mode=PoolingMode[mode.upper()])
    bags, adagrad = twin_of(module, mode)

    def run(model, optimizer, loss_of):
        def overflowing(seed, overflows):
            return loss_of(model, seed) * (torch.inf if overflows else 1)

        return train_with_scaler(model, optimizer, overflowing)

    assert_same_run(run(module, module.fused_optimizer, loss), run(bags, adagrad, twin_loss))
    assert_rows_equal(module, bags)
    assert module.get_optimizer_step() == 3


def test_on_ssd_a_skipped_step_stores_no_row(tmp_path):
    module = in_step_mode("on SSD", tmp_path)
    module.flush()
    written = module.cache_stats().rows_written
    loss(module, 0).backward()
    module.fused_optimizer.zero_grad()
    module.flush()
    assert module.cache_stats().rows_written == written


@pytest.mark.kernels
@pytest.mark.parametrize("reads_the_gradient", [False, True])
@pytest.mark.parametrize("optimizer", FUSED_OPTIMIZERS)
def test_one_batch_a_step_has_the_bits_of_the_fused_update(optimizer, reads_the_gradient):
    options = {"optimizer": optimizer, "weights_precision": torch.bfloat16}
    fused, stepped = make_kind("in memory", TABLES, **options), in_step_mode(**options)
    stepped.seed.copy_(fused.seed)
    for seed in range(3):
        loss(fused, seed).backward()
        loss(stepped, seed).backward()
        if reads_the_gradient:
            nn.utils.clip_grad_norm_(stepped.parameters(), 1e9)
        stepped.fused_optimizer.step()
    assert_same_bits(fused, stepped)


@EACH_KIND
def test_clipped_steps_have_the_same_bits_wherever_the_rows_lie(kind, tmp_path):
    decay = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
    modules = in_step_mode(**decay), in_step_mode(kind, tmp_path, **decay)
    for module in modules:
        for seed in range(12):
            loss(module, seed).backward()
            if seed % 4 == 3:
                nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                module.fused_optimizer.step()
    assert_same_bits(*modules)


@EACH_KIND
def test_several_losses_and_the_rate_of_the_step(kind, tmp_path):
    module = in_step_mode(kind, tmp_path)
    bags, adagrad = twin_of(module)
    for model, optimizer, loss_of in (
        (module, module.fused_optimizer, loss),
        (bags, adagrad, twin_loss),
    ):
        shared = loss_of(model, 0) + loss_of(model, 1)
        shared.backward(retain_graph=True)
        (0.5 * shared).backward()
        nn.utils.clip_grad_value_(model.parameters(), 7.0)
        optimizer.param_groups[0]["lr"] = 0.3
        optimizer.step()
    assert_rows_equal(module, bags)


@EACH_KIND
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizer"])
def test_zero_grad_leaves_nothing_to_apply(kind, through, set_to_none, tmp_path):
    module = in_step_mode(kind, tmp_path, optimizer=OptimType.ADAM)
    loss(module, 0).backward()
    module.fused_optimizer.step()
    before = contents(module)
    loss(module, 0).backward()
    (nn.Sequential(module) if through == "model" else module.fused_optimizer).zero_grad(set_to_none)
    module.fused_optimizer.step()
    assert all(map(torch.equal, before, contents(module)))
    assert module.get_optimizer_step() == 1


def test_the_caller_may_refill_its_tensors_before_the_step():
    careful, careless = in_step_mode(), in_step_mode()
    for module in careful, careless:
        (indices, offsets), gradient = pack_bags(matrices(0)), torch.ones(8, 16)
        weights, shared = torch.ones(len(indices)), gradient.numpy()
        module(indices, offsets, weights).backward(gradient)
        if module is careless:
            for tensor in indices, offsets, weights:
                tensor.zero_()
            shared[:] = 0
        module.fused_optimizer.step()
    assert_same_bits(careful, careless)


def test_a_gradient_that_a_dense_parameter_shares_is_not_changed_with_that_one():
    careful, careless = in_step_mode(), in_step_mode()
    for module in careful, careless:
        bias = nn.Parameter(torch.zeros(8 * 16))
        (module(*pack_bags(matrices(0))) + bias.view(8, 16)).square().sum().backward()
        bias.grad.mul_(module is careful)
        module.fused_optimizer.step()
    assert_same_bits(careful, careless)


def test_an_assigned_gradient_is_the_one_applied():
    module = in_step_mode()
    bags, adagrad = twin_of(module)
    (loss(module, 0) + twin_loss(bags, 0)).backward()
    for parameter in [*module.parameters(), *bags.parameters()]:
        if parameter.grad is not None:
            parameter.grad = parameter.grad / 50
    module.fused_optimizer.step()
    adagrad.step()
    assert_rows_equal(module, bags)


@pytest.mark.parametrize("frozen_at", ["backward", "step"])
def test_a_table_that_is_frozen_at_either_moment_stays(frozen_at):
    module = in_step_mode()
    before = contents(module)
    module.freeze([0] if frozen_at == "backward" else [])
    loss(module, 0).backward()
    module.unfreeze()
    module.freeze([0] if frozen_at == "step" else [])
    module.fused_optimizer.step()
    assert list(map(torch.equal, before, contents(module)))[:2] == [True, False]


def test_eval_mode_and_float16_autocast_train_as_in_torch():
    plain, other = in_step_mode(), in_step_mode().eval()
    loss(plain, 0).backward()
    with torch.autocast("cpu", torch.float16):
        output = other(*pack_bags(matrices(0)))
    (output - 1).square().sum().backward()
    for module in plain, other:
        module.fused_optimizer.step()
    assert_same_bits(plain, other)


@pytest.mark.kernels
@pytest.mark.parametrize("reads_the_gradient", [False, True])
def test_a_bad_batch_trains_nothing_even_where_its_error_comes_late(reads_the_gradient):
    module = in_step_mode()
    before = contents(module)

    def train():
        module(*pack_bags([[1, 90], [2, 3]])).sum().backward()
        if reads_the_gradient:
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        module.fused_optimizer.step()
        module.get_optimizer_step()

    with pytest.raises(OP_ERRORS, match="index 90"):
        train()
    assert all(map(torch.equal, before, contents(module)))


def test_gradients_that_no_optimizer_will_apply_raise():
    module = in_step_mode()
    for _ in range(32):
        loss(module, 0).backward()
        module.zero_grad()
    with pytest.raises(RuntimeError, match=r"32 backward passes.*fused_optimizer"):
        loss(module, 0).backward()
    optimizer = module.fused_optimizer
    loss(module, 0).backward()
    optimizer.step()
    assert module.get_optimizer_step() == 1


def test_a_loop_with_only_torchs_optimizer_raises_in_its_first_round():
    model = nn.ModuleList([in_step_mode(), nn.Linear(1, 1)])
    optimizer = torch.optim.Adam(model.parameters())
    loss(model[0], 0).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"torch_tbe\.optimizer"):
        optimizer.zero_grad()


@pytest.mark.parametrize("combined", [False, True])
def test_a_dense_optimizer_may_have_all_parameters(combined):
    model = nn.ModuleList([in_step_mode(), nn.Linear(1, 1)])
    twin = nn.ModuleList([twin_of(model[0])[0], copy.deepcopy(model[1])])
    dense = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.1)
    ours = [torch_tbe.optimizer(model, dense)] if combined else [dense, model[0].fused_optimizer]
    theirs = [torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=0.1)]
    for own, optimizers, loss_of in (model, ours, loss), (twin, theirs, twin_loss):
        scaler = torch.amp.GradScaler("cpu")
        for seed in range(3):
            scaler.scale(own[1](loss_of(own[0], seed)[None]).sum()).backward()
            for each in optimizers:
                scaler.unscale_(each)
            nn.utils.clip_grad_norm_(own.parameters(), 1.0)
            for each in optimizers:
                scaler.step(each)
            scaler.update()
            own.zero_grad()
    assert_rows_equal(model[0], twin[0])
    assert_close(model[1].state_dict(), twin[1].state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_by_itself_and_has_no_gradient(duplicate):
    module = in_step_mode()
    optimizer = module.fused_optimizer
    loss(module, 5).backward()
    other = duplicate(module)
    optimizer.zero_grad()
    for each in module, other:
        loss(each, 0).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 1.0)
        each.fused_optimizer.step()
    assert_same_bits(module, other)
    assert other.get_optimizer_step() == 1


@EACH_KIND
def test_dropping_the_module_frees_it_with_a_gradient_pending(kind, tmp_path):
    module = in_step_mode(kind, tmp_path)
    assert module.fused_optimizer
    loss(module, 0).backward()
    tables = weakref.ref(module.table_set)
    gc.disable()
    try:
        del module
        assert tables() is None
    finally:
        gc.enable()


def test_state_dicts_do_not_depend_on_the_mode():
    stepped, fused = in_step_mode(skip_non_finite=True), make_kind("in memory", TABLES)
    loss(stepped, 0).backward()
    stepped.fused_optimizer.step()
    fused.load_state_dict(stepped.state_dict())
    fused.fused_optimizer.load_state_dict(stepped.fused_optimizer.state_dict())
    assert_same_bits(stepped, fused)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update_on": "later"}, "update_on is 'later'"),
        ({"update_on": "step", "optimizer": OptimType.NONE}, "update_on='step' needs"),
        ({"skip_non_finite": True, "optimizer": OptimType.NONE}, "skip_non_finite=True needs"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        TableBatchedEmbeddingBags(TABLES, **options)


@pytest.mark.parametrize("kind", ["flat", "unfused", "sharded", "sharded and stored"])
def test_a_scaler_is_refused_where_its_scaled_gradient_would_be_clamped(kind):
    options = {"gradient_clipping": True, "update_on": "step"}
    if kind == "unfused":
        module = TableBatchedEmbeddingBags(TABLES, optimizer=OptimType.NONE, gradient_clipping=True)
    elif kind == "flat":
        module = TableBatchedEmbeddingBags(TABLES, **options)
    else:
        store = {"storage": BackendType.DRAM} if "stored" in kind else {}
        tables = [Table(str(t), *shape, **store) for t, shape in enumerate(TABLES)]
        module = ShardedEmbeddingBags(tables, options)
    is_fused, scaler = kind != "unfused", torch.amp.GradScaler("cpu")
    optimizer = module.fused_optimizer if is_fused else SparseOptimizer(module, OptimType.ADAM)
    scaler.scale(loss(module, 0)).backward()
    with pytest.raises(RuntimeError, match="gradient_clipping, which would clamp the scaled"):
        scaler.step(optimizer)


@pytest.mark.parametrize("loop", ["closure", "zeros", "result unused"])
def test_other_loops_that_leave_the_tables_behind_raise_in_their_second_round(loop):
    model = nn.ModuleList([in_step_mode(), nn.Linear(1, 1)])
    dense = torch.optim.SGD(model.parameters())
    if loop == "result unused":
        torch_tbe.optimizer(model, dense)

    def compute():
        dense.zero_grad(set_to_none=loop != "zeros")
        loss(model[0], 0).backward()

    def train():
        dense.step(compute if loop == "closure" else compute())

    train()
    with pytest.raises(RuntimeError, match="nothing has applied their gradient"):
        train()


def test_zero_grad_in_a_dense_optimizers_closure_reaches_the_tables():
    module, other = in_step_mode(), in_step_mode()
    dense = torch.optim.SGD(module.parameters())
    loss(module, 1).backward()
    dense.step(closure=lambda: (dense.zero_grad(), loss(module, 0).backward()))
    loss(other, 0).backward()
    for each in module, other:
        each.fused_optimizer.step()
    assert_same_bits(module, other)


def test_a_rate_that_a_dense_group_gives_the_tables_is_refused():
    model = nn.ModuleList([in_step_mode(), nn.Linear(1, 1)])
    groups = [{"params": model[0].parameters(), "lr": 5.0}, {"params": model[1].parameters()}]
    with pytest.raises(ValueError, match="has only tables, so its lr would have no effect"):
        torch_tbe.optimizer(model, torch.optim.SGD(groups))


def test_a_step_that_cannot_read_its_rows_changes_nothing():
    model = nn.ModuleList([in_step_mode(), in_step_mode("in a hash store"), nn.Linear(1, 1)])
    optimizer = torch_tbe.optimizer(model, torch.optim.SGD(model.parameters()))
    before = model[2].bias.item()
    (loss(model[0], 0) + loss(model[1], 0) + model[2].bias.sum()).backward()
    model[1].close()
    with pytest.raises(ValueError, match="closed"):
        optimizer.step()
    assert (model[0].get_optimizer_step(), model[2].bias.item()) == (0, before)


def test_summing_hashed_ids_reads_no_row():
    module = SSDTableBatchedEmbeddingBags(
        [(2**63 - 1, 2)],
        backend_type=BackendType.DRAM,
        optimizer=OptimType.EXACT_SGD,
        update_on="step",
    )
    for ids in [2**62, 5, -1], [2**63 - 2, 2**62, 2**62]:
        module(*pack_bags([ids])).sum().backward()
    (gradient,) = [each.grad for each in module.parameters() if each.grad is not None]
    assert gradient.tolist() == [1, 1, 3, 3, 1, 1]
    assert module.cache_stats().lookups <= 6


def test_threads_lose_no_gradient():
    module = TableBatchedEmbeddingBags([(1, 1)], learning_rate=1.0, update_on="step")
    optimizer, batch = module.fused_optimizer, pack_bags([[0]])

    def train(_):
        for _ in range(300):
            module(*batch).sum().backward()
            optimizer.step()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, range(2)))
    assert module.split_embedding_weights()[0].item() == -600


def test_the_rate_comes_back_with_the_optimizer_and_not_with_the_module():
    finished, new = in_step_mode(), in_step_mode()
    finished.set_learning_rate(0.0)
    new.load_state_dict(finished.state_dict())
    assert new.get_learning_rate() == 0.1
    new.fused_optimizer.load_state_dict(finished.fused_optimizer.state_dict())
    assert new.get_learning_rate() == 0
