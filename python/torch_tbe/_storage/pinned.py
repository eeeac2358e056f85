"""Host memory that a GPU addresses directly, as CUDA tensors.

Being CUDA tensors, they are read and written in order with the kernels, like any other. Only state
dicts and copies of a module need the same memory as CPU tensors.
"""

import contextlib
import mmap
import os
import weakref

import torch
from torch import Tensor

from .. import _ops
from .._config.checks import format_bytes

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped


class _PinnedPages(mmap.mmap):
    """Torch's own pinned memory would round a table's size up to a power of two."""

    registered: tuple[int, torch.device, int] | None = None

    def register(self, name: str, address: int, device: torch.device) -> None:
        # Otherwise each fork, such as a DataLoader's worker, would copy all the pinned pages.
        self.madvise(mmap.MADV_DONTFORK)
        with torch.cuda.device(device):
            status = torch.cuda.cudart().cudaHostRegister(address, len(self), _PORTABLE_AND_MAPPED)
        if int(status) != 0:
            with contextlib.suppress(RuntimeError):  # or torch's next kernel would report it
                torch.zeros(1, device=device)
            raise torch.OutOfMemoryError(
                f"{name} needs {format_bytes(len(self))} of pinned host memory, "
                f"which CUDA refused with error {int(status)}"
            )
        self.registered = address, device, os.getpid()

    def __del__(self) -> None:
        if self.registered is None:
            return
        address, device, process = self.registered
        if process == os.getpid():
            torch.cuda.synchronize(device)
            torch.cuda.cudart().cudaHostUnregister(address)
        else:  # a forked child lacks these pages, and must not unmap what now lies at their address
            kept_in_child.append(self)


kept_in_child: list[_PinnedPages] = []
# By the address at which the host sees them, and by that at which the device does.
_pages_by_address: "weakref.WeakValueDictionary[int, _PinnedPages]" = weakref.WeakValueDictionary()


def _pages_of(tensor: Tensor) -> _PinnedPages | None:
    storage = tensor.untyped_storage()
    has_memory = storage.device.type in ("cpu", "cuda")
    return _pages_by_address.get(storage.data_ptr()) if has_memory else None


def pin_pages(name: str, like: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor of the size and type of ``like``, in pages that are pinned for ``device``."""
    pages = _PinnedPages(-1, like.nbytes, mmap.MAP_PRIVATE)
    on_host = torch.frombuffer(pages, dtype=like.dtype)
    _ops.prefer_huge_pages(on_host)
    pages.register(name, on_host.data_ptr(), device)
    _pages_by_address[on_host.data_ptr()] = pages
    return on_host


def as_device_tensor(on_host: Tensor, device: torch.device) -> Tensor:
    buffer = _ops.device_view(on_host, device)
    _pages_by_address[buffer.data_ptr()] = _pages_by_address[on_host.data_ptr()]
    return buffer


def allocate(name: str, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor of ``device`` that lies in host memory."""
    unpinned = _ops.allocate(name, [size], dtype, torch.device("cpu"))  # refuses what is too big
    if size == 0 or not _ops.is_real(unpinned):
        return torch.empty(size, dtype=dtype, device=device)
    device = torch.empty(0, device=device).device  # with its index, as tensors name it
    return as_device_tensor(pin_pages(name, unpinned, device), device)


def pin(name: str, buffer: Tensor, device: torch.device) -> Tensor:
    """``buffer`` as such a tensor. It is copied unless its memory is pinned for that device."""
    pages = _pages_of(buffer)
    if pages is not None and pages.registered is not None and pages.registered[1] == device:
        return buffer if buffer.is_cuda else as_device_tensor(buffer, device)
    pinned = allocate(name, buffer.numel(), buffer.dtype, device)
    return pinned if buffer.is_meta else pinned.copy_(buffer)


def host_view(buffer: Tensor) -> Tensor:
    """A pinned buffer as a CPU tensor, once the device has finished. Any other tensor as it is."""
    if not buffer.is_cuda or (pages := _pages_of(buffer)) is None:
        return buffer
    torch.cuda.synchronize(buffer.device)
    whole = torch.frombuffer(pages, dtype=buffer.dtype)
    return whole.as_strided(buffer.shape, buffer.stride(), buffer.storage_offset())
