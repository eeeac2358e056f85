"""How MANAGED buffers are pinned and released, against a stand-in for the CUDA runtime."""

import contextlib
import mmap
import os
from pathlib import Path

import pytest
import torch

from torch_tbe._storage import pinned as pinning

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
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    return runtime


def pinned(values):
    """With the CPU in the device's place, so that the values can be read here."""
    on_host = pinning.pin_pages("weights_uvm", values, CUDA)
    return pinning.as_device_tensor(on_host, torch.device("cpu")).copy_(values)


def test_pages_stay_pinned_for_as_long_as_any_view_lives(runtime):
    buffer = pinned(torch.arange(5000.0))
    assert runtime.registered == {buffer.data_ptr(): 20000}
    assert buffer.data_ptr() % mmap.PAGESIZE == 0
    view = buffer[4998:]
    del buffer
    assert (len(runtime.registered), view.tolist()) == (1, [4998, 4999])
    del view
    assert runtime.registered == {}


def is_mapped(address):
    ranges = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_no_copy_of_the_pages_and_leaves_their_address_alone(runtime):
    buffer = pinned(torch.arange(5000.0))
    address = buffer.data_ptr()
    if (child := os.fork()) == 0:
        has_copy = is_mapped(address)
        del buffer
        os._exit(1 if has_copy else 2 if pinning.kept_in_child[0].closed else 0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert is_mapped(address)
    assert buffer[-1] == 4999


def test_a_refusal_gives_the_size(runtime):
    runtime.status = 2
    with pytest.raises(torch.OutOfMemoryError, match=r"weights_uvm needs 4\.0 KiB of pinned"):
        pinned(torch.empty(1024))
