"""torch.compile and torch.export, compared with eager modules."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.batches import random_batch
from support.harness import DEVICE, assert_same_bits, snapshot
from support.lockstep import (
    ADAM_WITH_DECAY,
    ROWS,
    assert_same_training_state,
    fixed_gradient,
    run_python,
    train,
    twins,
)
from support.stored import make_cached
from torch_tbe import OptimType, PoolingMode, SparseType


@pytest.fixture(autouse=True)
def _compile_afresh():
    torch.compiler.reset()
    # The cache's keys do not cover a library's fake kernels.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def compile_whole(function):
    return torch.compile(function, fullgraph=True, dynamic=True)


def step(function, batch):
    """Returns the output and, if there are per-sample weights, their gradient."""
    arguments = batch.arguments(DEVICE)
    output = function(**arguments)
    output.backward(fixed_gradient(*output.shape).to(output))
    weights = arguments["per_sample_weights"]
    return [output] if weights is None else [output, weights.grad]


FIXED = [5, 9, 16, 3]
VARIABLE = [[[2, 3], [4, 5]], [[6, 2], [3, 7]], [[9, 9], [2, 4]]]
CASES = {
    "sum": ({"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD}, FIXED, False),
    "sequence": ({"tables": [(12, 4), (7, 4)], "pooling_mode": PoolingMode.NONE}, FIXED, False),
    "weighted": ({"weights_precision": SparseType.FP16, **ADAM_WITH_DECAY}, FIXED, True),
    "variable": ({"gradient_clipping": True, **ADAM_WITH_DECAY}, VARIABLE, True),
}


@pytest.mark.parametrize("case", CASES)
def test_one_graph_trains_every_batch_size_and_learning_rate(case):
    options, batch_sizes, weighted = CASES[case]
    module, eager = twins(**options)
    compiled = compile_whole(module)
    for number, batch_size in enumerate(batch_sizes):
        batch = random_batch(ROWS, batch_size, weighted=weighted)
        for each in (module, eager):
            each.set_learning_rate(0.1 / (number + 1))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same_bits(step(compiled, batch), step(eager, batch))
        assert_same_training_state(module, eager)


def test_two_lookups_in_one_graph_make_one_update():
    module, eager = twins(**ADAM_WITH_DECAY)
    compiled = compile_whole(lambda first, second: (module(**first), module(**second)))
    for _ in range(3):
        batches = [random_batch(ROWS, size, weighted=True) for size in (4, 6)]
        ours, theirs = ([batch.arguments(DEVICE) for batch in batches] for _ in range(2))
        for outputs in (compiled(*ours), [eager(**arguments) for arguments in theirs]):
            torch.autograd.backward(outputs, [fixed_gradient(*o.shape).to(o) for o in outputs])
        gradients = ([a["per_sample_weights"].grad for a in each] for each in (ours, theirs))
        assert_same_bits(*gradients)
    assert module.get_optimizer_step() == 3
    assert_same_training_state(module, eager)


def test_a_compiled_step_takes_the_learning_rate_of_its_forward_call():
    module, eager = twins(**ADAM_WITH_DECAY)
    batches = [random_batch(ROWS) for _ in range(2)]
    for function, each in [(compile_whole(module), module), (eager, eager)]:
        outputs = []
        for batch, next_rate in zip(batches, [0.5, 0.003], strict=True):
            outputs.append(function(**batch.arguments(DEVICE)))
            each.set_learning_rate(next_rate)
        for output in outputs:
            output.backward(fixed_gradient(*output.shape).to(output))
    assert_same_training_state(module, eager)


def test_a_compiled_module_follows_changes_between_steps():
    module, eager = twins(**ADAM_WITH_DECAY)
    compiled = compile_whole(module)
    for change in [
        lambda each: each.update_hyper_parameters({"eps": 0.5}),
        lambda each: each.update_hyper_parameters({"eps": 0.25, "weight_decay": 2}),
        lambda each: each.freeze([0]),
        lambda each: each.unfreeze(),
    ]:
        batch = random_batch(ROWS)
        change(module)
        change(eager)
        assert_same_bits(step(compiled, batch), step(eager, batch))
    assert_same_training_state(module, eager)


def test_checkpointing_inside_a_graph_makes_one_update():
    module, eager = twins(**ADAM_WITH_DECAY)
    compiled = compile_whole(lambda **a: checkpoint(module, **a, use_reentrant=False))
    batch = random_batch(ROWS, weighted=True)
    assert_same_bits(step(compiled, batch), step(eager, batch))
    assert_same_training_state(module, eager)


def test_a_sparse_gradient_is_made_outside_the_graph():
    module, eager = twins(optimizer=OptimType.NONE)
    batch = random_batch(ROWS)
    assert_same_bits(step(torch.compile(module), batch), step(eager, batch))
    assert_same_bits(*([each.weights_dev.grad.to_dense()] for each in (module, eager)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("options", [ADAM_WITH_DECAY, {"optimizer": OptimType.NONE}])
def test_an_exported_module_serves_any_batch_size(options, strict, tmp_path):
    module = train(twins(count=1, **options)[0], range(3)).eval()
    before = snapshot(module)
    example = random_batch(ROWS)
    program = torch.export.export(
        module,
        (example.indices.to(DEVICE), example.offsets.to(DEVICE)),
        dynamic_shapes=[[torch.export.Dim.DYNAMIC]] * 2,
        strict=strict,
    )
    torch.export.save(program, tmp_path / "tables.pt2")
    served = torch.export.load(tmp_path / "tables.pt2").module()
    for batch_size in (2, 11):
        batch = random_batch(ROWS, batch_size)
        inputs = batch.indices.to(DEVICE), batch.offsets.to(DEVICE)
        assert_same_bits([served(*inputs)], [module(*inputs)])
    assert_same_bits(snapshot(module), before)


# Both kinds of step run beside the compiler, whose own memory is no copy of a table.
PEAK_MEMORY = """
import hashlib, sys, torch
from torch_tbe import OptimType, TableBatchedEmbeddingBags

def run(rows, compiles):
    torch.manual_seed(0)
    module = TableBatchedEmbeddingBags([(rows, 128)], optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    function = torch.compile(module, fullgraph=True, dynamic=True) if compiles else module
    indices = torch.randint(rows, [4096])
    for _ in range(3):
        function(indices, torch.arange(0, 4097, 8)).backward(torch.randn(512, 128))
    return hashlib.sha256(str(module.split_embedding_weights()[0][indices].tolist()).encode())

run(100, compiles=True)
torch.compiler.reset()
digest = run(2**22, compiles=sys.argv[1] == "compiled").hexdigest()
print(digest, next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def test_a_compiled_step_does_not_copy_a_table_of_2_gb():
    results = [run_python("-c", PEAK_MEMORY, kind) for kind in ("eager", "compiled")]
    assert [result.returncode for result in results] == [0, 0], [r.stderr for r in results]
    (eager_rows, eager_kib), (rows, kib) = (result.stdout.split() for result in results)
    print(f"peak memory: {eager_kib} KiB eager, {kib} KiB compiled")
    assert rows == eager_rows
    assert 2**21 < int(kib) < 1.05 * int(eager_kib)


def test_cached_tables_run_whatever_was_compiled_before():
    """Once the compiler skips forward, it compiles each function that forward calls."""
    step(torch.compile(twins(optimizer=OptimType.NONE)[0], backend="eager"), random_batch(ROWS))
    for dim in range(1, 4):
        module, eager = (make_cached([(9, dim)]) for _ in range(2))
        batch = random_batch([9])
        assert_same_bits(step(torch.compile(module, backend="eager"), batch), step(eager, batch))
        assert_same_training_state(module, eager)


@pytest.mark.parametrize("option", ["compiled_autograd", "trace_autograd_ops"])
def test_a_backward_without_the_engine_is_refused_only_with_tables(option):
    (module,), arguments = twins(count=1), random_batch(ROWS).arguments(DEVICE)
    dense, loss = torch.nn.Linear(2, 1), module(**arguments).sum()
    steps = {
        "compiled_autograd": lambda: loss.backward(),
        "trace_autograd_ops": lambda: module(**arguments).sum().backward(),
    }
    with torch._dynamo.config.patch({option: True}):
        torch.compile(lambda: dense(torch.ones(2)).sum().backward(), backend="aot_eager")()
        with pytest.raises(RuntimeError, match=f"turn .*{option}"):
            torch.compile(steps[option], backend="aot_eager")()
    assert (dense.bias.grad.item(), module.get_optimizer_step()) == (1, 0)


@pytest.mark.parametrize("from_numpy", [False, True])
def test_the_update_has_the_gradient_although_the_graph_reuses_its_memory(from_numpy):
    """The dense layers before the lookup need buffers of the gradient's size after it."""
    modules = twins(optimizer=OptimType.EXACT_ADAGRAD)
    layers = [torch.nn.Linear(10, 10, device=DEVICE) for _ in range(4)]
    arguments = random_batch(ROWS, 10).arguments(DEVICE)
    gradient = fixed_gradient(10, 10).float()
    gradient = (torch.from_numpy(gradient.numpy().copy()) if from_numpy else gradient).to(DEVICE)

    def outputs(module):
        dense = layers[2](layers[1](layers[0](gradient).sin()).sin())
        return dense + layers[3](module(**arguments)), module(**arguments)

    for function, module in zip([compile_whole(outputs), outputs], modules, strict=True):
        torch.autograd.backward(function(module), [gradient] * 2)
    torch.testing.assert_close(*map(snapshot, modules))
