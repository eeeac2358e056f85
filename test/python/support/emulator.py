"""The emulator's counts of what the CUDA source does."""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import torch_tbe


class Counters(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in [
            "sectors_loaded",
            "sectors_stored",
            "warp_accesses",
            "active_lanes",
            "max_accesses_per_thread",
            "launches",
            "cub_calls",
            "stream_synchronizations",
        ]
    )


def emulator():
    assert torch_tbe.build_info()["backend"] == "cuda-emulated"
    return ctypes.CDLL(str(Path(torch_tbe.__file__).parent / "lib" / "libtbe_emulated.so"))


@contextmanager
def counting(tensor=None):
    """Counts the accesses to `tensor`, or to all memory."""
    library = emulator()
    begin, size = (1, 2**62) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
    counters = Counters()
    library.tbe_emulator_start_counting(ctypes.c_void_p(begin), ctypes.c_size_t(size))
    try:
        yield counters
    finally:
        library.tbe_emulator_stop_counting(ctypes.byref(counters))
