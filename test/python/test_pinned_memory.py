"""How MANAGED buffers are pinned and released, against a stand-in for the CUDA runtime."""

import contextlib
import mmap

import pytest
import torch

from torch_tbe import _managed

CUDA = torch.device("cuda", 0)


class Runtime:
    def __init__(self):
        self.status = 0
        self.registered = {}

    def cudaHostRegister(self, address, size, flags):
        if self.status == 0:
            self.registered[address] = size
        return self.status

    def cudaHostUnregister(self, address):
        del self.registered[address]


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return runtime


def test_pages_stay_pinned_for_as_long_as_any_view_lives(runtime):
    buffer = _managed.as_pinned("weights_uvm", torch.arange(5000.0), CUDA)
    assert runtime.registered == {buffer.data_ptr(): 20000}
    assert buffer.data_ptr() % mmap.PAGESIZE == 0
    view = buffer[4998:]
    del buffer
    assert (len(runtime.registered), view.tolist()) == (1, [4998, 4999])
    del view
    assert runtime.registered == {}


def test_a_refusal_gives_the_size(runtime):
    runtime.status = 2
    with pytest.raises(torch.OutOfMemoryError, match=r"weights_uvm needs 4\.0 KiB of pinned"):
        _managed.allocate_pinned("weights_uvm", 1024, torch.float32, CUDA)
