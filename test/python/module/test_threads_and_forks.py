"""Python threads and forked DataLoader workers beside training."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from support.batches import random_batch
from support.harness import assert_same_bits
from support.kinds import KINDS, contents, make_kind
from torch_tbe import OptimType, pack_bags

TABLES = [(2000, 64), (300, 16)]
ROWS = [rows for rows, _ in TABLES]
SECONDS_TO_A_HANG = 120


def train(module, batches):
    """Returns the outputs."""
    outputs = []
    for batch in batches:
        output = module(batch.indices, batch.offsets)
        output.backward(torch.ones_like(output))
        outputs.append(output.detach())
    return outputs


def random_batches(count=40):
    """Every tenth is large enough for torch's threads, and its output for the pool of blocks."""
    return [random_batch(ROWS, 4000 if step % 10 == 0 else 20) for step in range(count)]


def at_once(*calls):
    start = threading.Barrier(len(calls))

    def run(call):
        start.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls, timeout=SECONDS_TO_A_HANG))


@pytest.mark.parametrize("kind", KINDS)
def test_two_threads_on_two_modules(kind, tmp_path):
    work = [random_batches(), random_batches()]
    modules = [make_kind(kind, TABLES, tmp_path / name) for name in "ab"]
    outputs = at_once(lambda: train(modules[0], work[0]), lambda: train(modules[1], work[1]))
    for module, batches, its_outputs in zip(modules, work, outputs, strict=True):
        alone = make_kind("in memory", TABLES)
        assert_same_bits(its_outputs, train(alone, batches))
        assert_same_bits(contents(module), contents(alone))


@pytest.mark.parametrize("kind", KINDS)
def test_two_threads_on_different_rows_of_one_module(kind, tmp_path):
    even, odd = random_batches(), random_batches()
    for parity, batches in enumerate([even, odd]):
        for batch in batches:
            batch.indices += parity - batch.indices % 2
    module, alone = make_kind(kind, TABLES, tmp_path), make_kind("in memory", TABLES)
    outputs = at_once(lambda: train(module, even), lambda: train(module, odd))
    assert_same_bits(outputs[0] + outputs[1], train(alone, even + odd))
    assert_same_bits(contents(module), contents(alone))
    assert module.get_optimizer_step() == len(even + odd)


@pytest.mark.parametrize("kind", KINDS)
def test_two_threads_on_the_same_rows_lose_at_most_each_others_updates(kind, tmp_path):
    """In memory nothing is locked. Behind a cache, threads take turns and nothing is lost."""
    batches = random_batches()
    sgd = {"optimizer": OptimType.EXACT_SGD, "learning_rate": 1.0}
    module, alone = make_kind(kind, TABLES, tmp_path, **sgd), make_kind("in memory", TABLES, **sgd)
    for each in (module, alone):  # so that all sums are of integers, and exact in any order
        for weights in each.split_embedding_weights():
            weights[:] = 0
    at_once(*[lambda: train(module, batches)] * 2)
    train(alone, batches * 2)
    assert module.get_optimizer_step() == 2 * len(batches)
    for actual, lossless in zip(contents(module), contents(alone), strict=True):
        assert ((lossless <= actual) & ((actual < 0) == (lossless < 0))).all()
        assert kind == "in memory" or torch.equal(actual, lossless)


def test_two_threads_add_up_one_sparse_gradient():
    batches = random_batches()
    module, alone = (make_kind("in memory", TABLES, optimizer=OptimType.NONE) for _ in range(2))
    at_once(*[lambda: train(module, batches)] * 2)
    train(alone, batches * 2)
    assert_same_bits([module.weights_dev.grad.to_dense()], [alone.weights_dev.grad.to_dense()])


def forked_loader(samples, collate):
    return DataLoader(
        samples,
        batch_size=500,
        collate_fn=collate,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=SECONDS_TO_A_HANG,
    )


def random_samples():
    return [[torch.randint(rows, [8]).tolist() for rows in ROWS] for _ in range(2000)]


def collate(samples):
    return pack_bags(list(zip(*samples, strict=True)))


@pytest.mark.parametrize("kind", KINDS)
def test_training_on_a_loader_that_forks_in_every_epoch(kind, tmp_path):
    samples = random_samples()
    module, alone = make_kind(kind, TABLES, tmp_path), make_kind("in memory", TABLES)
    for _ in range(2):
        for batch in forked_loader(samples, collate):
            module(*batch).sum().backward()
            module.prefetch(*batch)  # so that the next fork may find a background thread at work
        for batch in DataLoader(samples, batch_size=500, collate_fn=collate):
            alone(*batch).sum().backward()
    assert_same_bits(contents(module), contents(alone))


def test_forked_workers_look_rows_up_after_the_parent_has_used_its_threads():
    samples, module = random_samples(), make_kind("in memory", TABLES)
    train(module, random_batches(1))
    with torch.no_grad():
        outputs = list(forked_loader(samples, lambda some: module(*collate(some)).detach()))
        assert_same_bits([torch.cat(outputs)], [module(*collate(samples))])


@pytest.mark.parametrize("kind", KINDS[1:])
def test_forked_workers_are_refused_their_parents_cache(kind, tmp_path):
    batches = random_batches(4)
    module, alone = make_kind(kind, TABLES, tmp_path), make_kind("in memory", TABLES)
    train(module, batches[:2])

    def is_refused(samples):
        with pytest.raises(RuntimeError) as raised:
            module(*collate(samples))
        return "a forked process cannot use its parent's" in str(raised.value)

    assert list(forked_loader(random_samples(), is_refused)) == [True] * 4
    train(module, batches[2:])
    train(alone, batches)
    assert_same_bits(contents(module), contents(alone))
