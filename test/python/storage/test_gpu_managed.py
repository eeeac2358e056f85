"""MANAGED tables on a GPU: CUDA tensors whose memory is the host's."""

import copy
import io

import pytest
import torch

from support.harness import assert_same_bits, snapshot
from support.lockstep import ADAM_WITH_DECAY, ROWS, TABLES, train
from support.stored import make_twin
from torch_tbe import ComputeDevice, EmbeddingLocation, TableBatchedEmbeddingBags, pack_bags

pytestmark = pytest.mark.gpu

LOCATIONS = ["MANAGED", "MANAGED_CACHING"]


def large_module():
    """256 MiB of weights."""
    spec = (1 << 20, 64, EmbeddingLocation.MANAGED, ComputeDevice.CUDA)
    return TableBatchedEmbeddingBags([spec], learning_rate=1.0)


def test_a_read_through_a_kept_view_waits_for_the_update():
    module = large_module()
    (weights,) = module.split_embedding_weights()
    output = module(*pack_bags([[3]], "cuda"))
    torch.cuda._sleep(10**9)
    output.backward(torch.ones_like(output))
    assert weights[3].tolist() == 64 * [-1]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, saved_and_loaded, lambda module: saved_and_loaded(module.state_dict())],
    ids=["deepcopy", "pickle", "state dict"],
)
def test_neither_the_tables_nor_their_copies_take_memory_of_the_gpu(duplicate):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    duplicate(large_module())
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


MOVES = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": saved_and_loaded,
    "to the same device": lambda module: module.cuda(),
    "to the host and back": lambda module: module.cpu().cuda(),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("location", LOCATIONS)
def test_training_goes_on_as_in_device_memory_after(location, move):
    expected = train(make_twin(TABLES, **ADAM_WITH_DECAY), range(4), ROWS)
    module = train(make_twin(TABLES, [location, "DEVICE"], **ADAM_WITH_DECAY), range(2), ROWS)
    module = train(MOVES[move](module), range(2, 4), ROWS)
    assert module.weights_uvm.is_cuda
    assert_same_bits(snapshot(module), snapshot(expected))


@pytest.mark.parametrize("move", ["copy", "to the same device"])
def test_the_tables_stay_where_they_are_after(move):
    module = large_module()
    address = module.weights_uvm.data_ptr()
    assert MOVES[move](module).weights_uvm.data_ptr() == address


def test_a_state_dict_waits_for_the_update_and_copies_nothing():
    module = large_module()
    output = module(*pack_bags([[0]], "cuda"))
    torch.cuda._sleep(10**9)
    output.backward(torch.ones_like(output))
    weights = module.state_dict()["weights_uvm"]
    assert weights[:64].numpy().tolist() == 64 * [-1]
    weights[0] = 5
    assert module.weights_uvm[0] == 5


def test_a_prefetch_on_another_stream_sees_what_was_written_through_a_view():
    module = train(make_twin(TABLES, 2 * ["MANAGED_CACHING"], cache_sets=2), range(1), ROWS)
    batch = pack_bags([[1], [2]], "cuda")
    views = module.split_embedding_weights()
    torch.cuda._sleep(10**9)
    for weights in views:
        weights.fill_(3)
    with torch.cuda.stream(torch.cuda.Stream()):
        module.prefetch(*batch)
    assert (module(*batch) == 3).all()
