"""The same input gives the same bits: run after run, on any number of threads, in any memory."""

import pytest
import torch

from support.batches import Batch, random_batch, uniform
from support.harness import (
    DEVICE,
    FUSED_OPTIMIZERS,
    CheckedModule,
    assert_same_bits,
    copy_to_cpu,
    make_module,
    run_step,
    snapshot,
)
from torch_tbe import (
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    build_info,
)

pytestmark = pytest.mark.kernels

# The CPU back end splits only large batches across threads. The CUDA source always splits, and
# is slow when emulated.
THREADED = DEVICE.type == "cpu" and build_info()["backend"] == "cpu"
BAGS = 24_000 if THREADED else 1200

# Tables, the table of each feature, and the share of ids that hit row 1.
WORKLOADS = {
    "many tables": ([(300 + 50 * table, 12) for table in range(12)], list(range(12)), 0.0),
    "one big table": ([(100_000, 12)], [0], 0.0),
    "one hot row": ([(1000, 12), (50, 12)], [0, 1, 0], 0.8),
}
GLOBAL_DECAY = {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
SETUPS = {
    "sgd": {},
    "fp16 adagrad with global decay": {
        "optimizer": OptimType.EXACT_ROWWISE_ADAGRAD,
        "weights_precision": SparseType.FP16,
        "pooling_mode": PoolingMode.MEAN,
        **GLOBAL_DECAY,
    },
    "adam on sequences": {"optimizer": OptimType.ADAM, "pooling_mode": PoolingMode.NONE},
    "sparse gradient": {"optimizer": OptimType.NONE},
}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def everything_computed(tables, batches, **options):
    """Trains a new module, and returns all outputs, gradients, weights and states."""
    torch.manual_seed(1)
    module = make_module(tables, **options)
    results = []
    for batch in batches:
        arguments = batch.arguments(DEVICE)
        output = module(**arguments)
        module.zero_grad()
        output.backward(uniform(*output.shape).to(output))
        results.append(output)
        if batch.per_sample_weights is not None:
            results.append(arguments["per_sample_weights"].grad)
        if options.get("optimizer") == OptimType.NONE:
            results += [table.to_dense() for table in module.split_embedding_gradients()]
    return results + snapshot(module)


def large_batch(workload, **shape):
    tables, features, hot_share = WORKLOADS[workload]
    shape = {"batch_size": BAGS // len(features), "max_length": 10, "padding": 0.02} | shape
    batch = random_batch([tables[table][0] for table in features], **shape)
    batch.indices[torch.rand(len(batch.indices)) < hot_share] = 1
    return batch


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_same_bits_with_1_2_and_7_threads(workload, setup, set_threads):
    tables, features, _ = WORKLOADS[workload]
    pooled = SETUPS[setup].get("pooling_mode") != PoolingMode.NONE
    batches = [large_batch(workload), large_batch(workload, weighted=pooled)]
    runs = []
    for threads in (1, 2, 7):
        set_threads(threads)
        runs.append(
            everything_computed(tables, batches, feature_table_map=features, **SETUPS[setup])
        )
    assert_same_bits(runs[1], runs[0])
    assert_same_bits(runs[2], runs[0])


@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "vbe"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_work_split_across_threads_follows_the_reference(workload, variable, set_threads):
    set_threads(7)
    tables, features, _ = WORKLOADS[workload]
    bags = BAGS // len(features)
    sizes = [[bags // 3 + feature, 0, bags // 2] for feature in range(len(features))]
    checked = CheckedModule(
        tables, feature_table_map=features, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD
    )
    # Eighths sum exactly, so the tolerance of a short sum holds for the hot row too.
    checked.step(
        large_batch(workload, batch_size=sizes if variable else bags),
        lambda *shape: torch.randint(-8, 9, shape) / 8,
    )


def placed(tables, locations):
    compute_device = ComputeDevice[DEVICE.type.upper()]
    return [
        (rows, dim, EmbeddingLocation[name], compute_device)
        for (rows, dim), name in zip(tables, locations, strict=True)
    ]


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.BF16])
@pytest.mark.parametrize("optimizer", [*FUSED_OPTIMIZERS, OptimType.NONE])
def test_placement_never_changes_a_result(optimizer, precision):
    tables = [(7, 5), (9, 32), (5, 3), (6, 64)]
    batches = [random_batch([7, 9, 5, 6], weighted=True) for _ in range(3)]
    options = {"optimizer": optimizer, "weights_precision": precision}
    if optimizer in (OptimType.EXACT_ROWWISE_ADAGRAD, OptimType.ADAM):
        options |= GLOBAL_DECAY
    expected = everything_computed(tables, batches, **options)

    for locations in (
        ["HOST"] * 4,
        ["MANAGED"] * 4,
        ["MANAGED", "DEVICE", "HOST", "DEVICE"],
        ["MANAGED_CACHING"] * 4,
        ["MANAGED", "MANAGED_CACHING", "DEVICE", "MANAGED_CACHING"],
    ):
        if DEVICE.type == "cuda" and ("HOST" in locations or optimizer == OptimType.NONE):
            with pytest.raises(ValueError, match="not supported with"):
                make_module(placed(tables, locations), **options)
            continue
        actual = everything_computed(placed(tables, locations), batches, **options)
        assert_same_bits(actual, expected)


def test_flushing_denormals_reaches_every_thread(set_threads):
    set_threads(2)
    module = make_module([(100, 16)], lambda *shape: torch.full(shape, 1e-40))
    batch = random_batch([100], batch_size=10_000).arguments(DEVICE)
    module(**batch)  # the workers exist before the setting changes
    outputs = []
    try:
        torch.set_flush_denormal(True)
        for threads in (1, 2):
            set_threads(threads)
            outputs.append([module(**batch)])
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(*outputs)


def test_a_table_that_is_not_looked_up_does_not_change_the_bits_of_another():
    """Replicas stay equal through this: the shards beside them differ from rank to rank."""

    def trained(other_dim):
        torch.manual_seed(0)
        gradient = uniform(50, 64).to(DEVICE)
        module = make_module(
            [(50, 64), (1, other_dim)],
            torch.ones,
            feature_table_map=[0],
            optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
            weights_precision=SparseType.FP16,
        )
        offsets = torch.arange(51, device=DEVICE)
        module(offsets[:-1], offsets).backward(gradient)
        return module.split_optimizer_states()[0]

    assert_same_bits(trained(16), trained(17))


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16])
@pytest.mark.parametrize("dim", [8, 24, 128, 136, 256])
@pytest.mark.parametrize("optimizer", [OptimType.EXACT_ROWWISE_ADAGRAD, OptimType.LAMB])
def test_a_table_has_the_same_bits_whatever_lies_beside_it(optimizer, dim, precision):
    """An odd neighbour shifts its rows and its gradient off alignment, so other kernels run."""
    weights, gradient = uniform(40, dim), uniform(60, dim)
    ids = torch.cat([torch.randint(40, [110]), torch.full([70], 7)])[torch.randperm(180)]

    def trained(neighbour, neighbour_bag):
        options = {"optimizer": optimizer, "weights_precision": precision, "max_norm": 0.9}
        module = make_module([neighbour, (40, dim)], **options)
        module.seed.fill_(1)
        module.split_embedding_weights()[1].copy_(weights)
        others = torch.randint(neighbour[0], [60 * neighbour_bag])
        lengths = torch.tensor([0] + 60 * [neighbour_bag] + 60 * [3])
        batch = Batch(torch.cat([others, ids]), lengths.cumsum(0))
        joined = torch.cat([uniform(60, neighbour[1]), gradient], 1)
        output = run_step(module, batch, lambda *_: joined)
        tensors = [module.split_embedding_weights()[1], *module.split_optimizer_states()[1]]
        return [output[:, neighbour[1] :], *map(copy_to_cpu, tensors)]

    expected = trained((16, 8), 1)
    for neighbour, bag in [((3, 3), 1), ((1, 4), 5), ((5, 300), 0)]:
        assert_same_bits(trained(neighbour, bag), expected)
