"""The limits in docs/semantics.md: what is within them works, and what is beyond is refused."""

import gc
import re
import resource
from pathlib import Path

import pytest
import torch

from support.batches import batch_of, random_batch
from support.harness import (
    DEVICE,
    OP_ERRORS,
    CheckedModule,
    assert_same_bits,
    make_module,
    snapshot,
)
from support.kinds import KINDS, make_kind
from torch_tbe import OptimType, PoolingMode, SparseType, TableBatchedEmbeddingBags

MAX_DIM, MAX_ROWS, MAX_TABLES, MAX_IDS = 8192, 2**33 - 1, 2**20, 2**31 - 1


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ({"embedding_specs": [(1, MAX_DIM + 1)]}, MAX_DIM),
        ({"embedding_specs": [(MAX_ROWS + 1, 1)]}, MAX_ROWS),
        ({"embedding_specs": [(1, 1)] * (MAX_TABLES + 1)}, MAX_TABLES),
        ({"embedding_specs": [(1, 1)], "feature_table_map": range(2**40)}, MAX_TABLES),
    ],
    ids=["dim", "rows", "tables", "features"],
)
def test_a_module_beyond_a_limit_is_refused_with_that_limit(arguments, limit):
    with pytest.raises(ValueError, match=f"allowed are the integers . to {limit}$"):
        TableBatchedEmbeddingBags(**arguments)


@pytest.mark.parametrize("name", ["indices", "offsets"])
@pytest.mark.parametrize("count", [MAX_IDS + 1, 2**50])
@pytest.mark.parametrize("kind", KINDS)
def test_too_many_ids_are_refused_before_they_are_read(kind, count, name, tmp_path):
    """A copy of 2⁵⁰ ids could not be made, and going through them would not end."""
    arguments = batch_of([[0]]).arguments() | {name: torch.tensor([0]).expand(count)}
    with pytest.raises(OP_ERRORS, match=f"{name} has {count} entries; .* at most {MAX_IDS}"):
        make_kind(kind, [(1, 1)], tmp_path)(**arguments)


def test_the_widest_table_trains():
    CheckedModule([(3, MAX_DIM)], optimizer=OptimType.PARTIAL_ROWWISE_ADAM).train(steps=1)


def test_a_table_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(torch.OutOfMemoryError, match=re.escape("needs 256.0 TiB")):
        TableBatchedEmbeddingBags([(MAX_ROWS, MAX_DIM)], device=DEVICE)


def test_an_output_too_large_for_memory_is_refused_with_its_size():
    module = make_module([(1, MAX_DIM)])
    before, bags = snapshot(module), 2**28
    offsets = torch.zeros(1, dtype=torch.int32, device=DEVICE).expand(bags + 1)
    with pytest.raises(RuntimeError, match=r"allocate \d{13} bytes|out of memory"):
        module(offsets[:0], offsets)
    assert_same_bits(snapshot(module), before)


@pytest.fixture(autouse=True)
def _free_large_tables(request):
    """A reference cycle may still hold an earlier test's gigabytes."""
    if request.node.get_closest_marker("large"):
        gc.collect()


@pytest.mark.large
def test_the_most_tables_train():
    module = TableBatchedEmbeddingBags([(2, 1)] * MAX_TABLES, learning_rate=1.0, device=DEVICE)
    indices = torch.arange(MAX_TABLES, device=DEVICE) % 2
    output = module(indices, torch.arange(MAX_TABLES + 1, device=DEVICE))
    gradient = torch.rand_like(output)
    output.backward(gradient)
    expected = torch.nn.functional.one_hot(indices) * -gradient.T
    assert torch.equal(module.weights_dev.view(-1, 2), expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "dim", "options"),
    [
        (
            2**25 + 9,
            64,
            {
                "optimizer": OptimType.EXACT_ADAGRAD,
                "optimizer_state_dtypes": {"momentum1": SparseType.BF16},
            },
        ),
        (2**32 + 9, 1, {"optimizer": OptimType.EXACT_SGD}),
    ],
    ids=["2^31 elements, with a state", "2^32 rows"],
)
def test_a_table_of_more_than_2_31_elements(rows, dim, options):
    """Its last rows train as a small table does, and no row that they could wrap to changes."""
    options |= {"weights_precision": SparseType.FP16, "stochastic_rounding": False}
    small = CheckedModule([(18, dim)], **options)
    large = make_module([(rows, dim)], lambda *_: torch.zeros(()), **options)
    (weights,), (states,) = large.split_embedding_weights(), large.split_optimizer_states()
    weights[-18:] = small.module.split_embedding_weights()[0]
    for _ in range(3):
        batch, gradient = small.random_batch(batch_size=12), torch.rand(12, dim)
        output = large((batch.indices + rows - 18).to(DEVICE), batch.offsets.to(DEVICE))
        output.backward(gradient.to(DEVICE))
        assert_same_bits([output], [small.step(batch, lambda *_, g=gradient: g)])
    assert_same_bits([each[-18:] for each in (weights, *states)], snapshot(small.module))
    for each in (weights, *states):
        assert not any(part.any() for part in each[:-18].view(-1).split(2**28))


@pytest.mark.large
@pytest.mark.parametrize("layout", ["pooled", "variable", "sequence"])
def test_an_output_of_more_than_2_31_elements(layout):
    """Only the last 8 rows of the output, which lie past that many elements, have a gradient."""
    dim, bags = 4096, 2**19 + 8
    module = make_module(
        [(7, dim)],
        lambda rows, dim: torch.arange(rows * dim).view(rows, dim) % 1999,
        output_dtype=SparseType.FP16,
        pooling_mode=PoolingMode.NONE if layout == "sequence" else PoolingMode.SUM,
        learning_rate=1.0,
    )
    (weights,) = module.split_embedding_weights()
    indices, offsets = torch.arange(bags, device=DEVICE) % 7, torch.arange(bags + 1, device=DEVICE)
    sizes = [[bags - 3, 3]] if layout == "variable" else None
    output = module(indices, offsets, batch_size_per_feature_per_rank=sizes)
    for rows, ids in zip(output.view(bags, dim).split(2**14), indices.split(2**14), strict=True):
        assert torch.equal(rows, weights.half()[ids])

    gradient = torch.zeros_like(output)
    gradient.view(bags, dim)[-8:] = last = torch.randint(8, [8, dim], device=DEVICE).float()
    expected = weights.index_add(0, indices[-8:], -last)
    output.backward(gradient)
    assert torch.equal(weights, expected)


def resident_bytes():
    """Without mapped files: the system may drop their pages, which would hide a leak."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * resource.getpagesize()


@pytest.mark.large
@pytest.mark.parametrize("kind", [*KINDS, "sparse gradient"])
def test_100_000_steps_take_no_more_memory(kind, tmp_path):
    """The smallest block that could leak in each step, of 32 bytes, would add up to 3 MiB."""
    tables = [(500, 8), (100, 8)]
    is_sparse = kind == "sparse gradient"
    options = {"optimizer": OptimType.NONE} if is_sparse else {}
    module = make_kind("in memory" if is_sparse else kind, tables, tmp_path, **options)
    batches = [random_batch([500, 100], n % 20, weighted=n % 2).arguments() for n in range(100)]

    def train(steps):
        for step in range(steps):
            module.zero_grad()
            output = module(**batches[step % len(batches)])
            if step % 7:  # the others are dropped without a backward
                output.sum().backward()
            if step % 1000 == 0:
                module.flush()

    train(30_000)  # RocksDB has touched all its buffers by then
    before = resident_bytes()
    train(100_000)
    growth = resident_bytes() - before
    print(f"{kind}: {growth} bytes")
    assert growth < 2**20
