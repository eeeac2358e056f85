"""What only a real GPU can show: streams, CUDA graphs, and steps that never wait."""

import re
import sys

import pytest
import torch

import movielens
from support.batches import random_batch, small_integers, uniform
from support.harness import assert_same_bits, make_module, snapshot
from support.serving import MIXED, batch_of, train, trainer
from torch_tbe import OptimType, PoolingMode, SparseType, WeightDecayMode

pytestmark = pytest.mark.gpu

TABLES = [(500, 16), (300, 132)]


def twins():
    """Two equal modules whose steps depend on the learning rate, the step and the seed."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(
            make_module(
                TABLES,
                optimizer=OptimType.PARTIAL_ROWWISE_ADAM,
                weights_precision=SparseType.FP16,
                weight_decay=0.1,
                weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL,
            )
        )
    return modules


def batch_and_gradient():
    batch = random_batch([rows for rows, _ in TABLES], batch_size=64)
    gradient = uniform(64, sum(dim for _, dim in TABLES))
    return batch.indices.cuda(), batch.offsets.cuda(), gradient.cuda()


def step(module, indices, offsets, gradient):
    module(indices, offsets).backward(gradient)


def test_a_captured_step_replays_with_new_ids_and_a_new_learning_rate():
    eager, captured = twins()
    inputs = batch_and_gradient()
    step(eager, *inputs)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(captured, *inputs)  # the warm-up that a capture needs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step(captured, *inputs)

    for learning_rate in (0.1, 0.02, 0.3):
        inputs[0].random_(300)
        for module in (eager, captured):
            module.set_learning_rate(learning_rate)
        step(eager, *inputs)
        graph.replay()
    assert captured.get_optimizer_step() == 4
    assert_same_bits(snapshot(captured), snapshot(eager))


def test_work_goes_to_the_current_stream():
    plain, on_side = twins()
    indices, offsets, gradient = batch_and_gradient()
    step(plain, indices, offsets, gradient)
    late_indices = torch.zeros_like(indices)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would overtake the copy
        late_indices.copy_(indices)
        step(on_side, late_indices, offsets, gradient)
    torch.cuda.synchronize()
    assert_same_bits(snapshot(on_side), snapshot(plain))


def test_a_step_returns_before_the_device_has_reached_it():
    module, _ = twins()
    inputs = batch_and_gradient()
    step(module, *inputs)
    torch.cuda._sleep(2 * 10**9)
    slept = torch.cuda.Event()
    slept.record()
    step(module, *inputs)
    assert not slept.query()


def test_forward_and_backward_may_be_captured_apart():
    eager, captured = twins()
    indices, offsets, gradient = batch_and_gradient()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    step(eager, indices, offsets, gradient)
    with torch.cuda.stream(side):
        step(captured, indices, offsets, gradient)
    forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(forward, stream=side):
        output = captured(indices, offsets)
    with torch.cuda.graph(backward, forward.pool(), stream=side):
        output.backward(gradient)

    for _ in range(3):
        step(eager, indices.random_(300), offsets, gradient)
        forward.replay()
        backward.replay()
    assert_same_bits(snapshot(captured), snapshot(eager))


def test_an_output_from_before_a_capture_may_be_dropped_in_it():
    module, _ = twins()
    indices, offsets, _ = batch_and_gradient()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        output = module(indices, offsets)
        expected = output.detach().clone()
    with torch.cuda.graph(graph, stream=side):
        output = module(indices, offsets)
    graph.replay()
    assert torch.equal(output, expected)


def test_the_sort_of_a_dropped_output_does_not_write_to_memory_that_is_reused():
    module = make_module([(100_000, 4)])
    indices = torch.randint(100_000, [4_000_000], device="cuda")
    offsets = torch.arange(0, len(indices) + 1, 10, device="cuda")
    for _ in range(5):
        torch.cuda.empty_cache()
        before = torch.cuda.memory_allocated()
        output = module(indices, offsets)
        scratch_bytes = torch.cuda.memory_allocated() - before - output.nbytes
        del output
        reused = torch.zeros(scratch_bytes - (2 << 20), dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        assert not reused.any()
        del reused


@pytest.mark.parametrize("pooling_mode", [PoolingMode.SUM, PoolingMode.NONE])
def test_a_batch_that_fills_the_card_trains_exactly(pooling_mode):
    """Small integers have exact sums, so one id that is lost or repeated shows."""
    tables, bags, length = 3 * [(50_000, 32)], 40_000, 6
    module = make_module(tables, small_integers, learning_rate=1.0, pooling_mode=pooling_mode)
    expected = torch.cat(module.split_embedding_weights())
    ids = (50_000 ** torch.rand(3, bags, length, device="cuda")).long() - 1
    rows = ids + 50_000 * torch.arange(3, device="cuda")[:, None, None]
    output = module(ids.flatten(), torch.arange(3 * bags + 1, device="cuda") * length)
    gradient = small_integers(*output.shape).cuda()
    output.backward(gradient)

    if pooling_mode == PoolingMode.SUM:
        assert torch.equal(output, expected[rows].sum(2).transpose(0, 1).flatten(1))
        gradient = gradient.view(bags, 3, 1, 32).transpose(0, 1).expand(-1, -1, length, -1)
    else:
        assert torch.equal(output, expected[rows.flatten()])
    expected.index_add_(0, rows.flatten(), gradient.reshape(-1, 32), alpha=-1)
    assert torch.equal(torch.cat(module.split_embedding_weights()), expected)


def test_the_example_learns_on_the_gpu_by_default(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["movielens.py", "--epochs", "2"])
    movielens.main()
    printed = capsys.readouterr().out
    assert "Back end: cuda (" in printed
    assert float(re.search(r"AUC.*: (\S+) on", printed)[1]) > 0.78


def test_served_tables_give_the_cpus_outputs_and_follow_changes(tmp_path):
    tables = train(trainer(device="cpu"), range(2))
    served = tables.for_inference(MIXED, device="cuda")
    train(tables, range(2, 6)).save_changes(tmp_path / "changes", served.version, MIXED)
    served.apply_changes(tmp_path / "changes")
    on_host, query = tables.for_inference(MIXED), torch.randn(20, device="cpu")
    output = served({name: ids.cuda() for name, ids in batch_of(5).items()})
    torch.testing.assert_close(output, on_host(batch_of(5)), check_device=False)
    best = served.topk("url", query.cuda(), 3)
    torch.testing.assert_close(best, on_host.topk("url", query, 3), check_device=False)
