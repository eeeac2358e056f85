"""NVIDIA's cuEmbed as a peer. It has no tables and no optimizer, so only its forward is used."""

import ctypes
import subprocess
from pathlib import Path

import torch
from torch import Tensor

from .engines import UnavailableError, initialise
from .workloads import Batch, Workload

_SOURCE = Path(__file__).parents[1] / "cuembed.cu"


def build(checkout: Path, library: Path, *flags: str) -> None:
    """Compiles the wrapper against a checkout of cuEmbed, unless ``library`` is there."""
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        command = ["nvcc", "-O3", "-std=c++17", "-shared", "-Xcompiler=-fPIC", *flags]
        subprocess.run([*command, "-I", checkout, _SOURCE, "-o", library], check=True)


class CuEmbed:
    """Its best case: all tables as one, ids that are shifted to match, and no bounds check."""

    def __init__(self, library: Path, workload: Workload, device: torch.device) -> None:
        rows, dims = zip(*workload.tables, strict=True)
        if len(set(dims)) > 1 or workload.batch_sizes or workload.dtype == torch.bfloat16:
            raise UnavailableError("it takes one dim, one batch size, and FP32 or FP16")
        self._forward = ctypes.CDLL(str(library)).cuembed_forward
        self._workload = workload
        self._table = torch.empty(sum(rows), dims[0], dtype=workload.dtype, device=device)
        initialise(self._table.split(rows))

    def shifted_ids(self, batch: Batch) -> Tensor:
        shifted, first_row = [], 0
        for ids, (rows, _) in zip(batch.table_ids, self._workload.tables, strict=True):
            shifted.append(ids + first_row)
            first_row += rows
        return torch.cat(shifted)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        """A row of output for each bag, in the table's type."""
        pools = not self._workload.is_sequence
        output = self._table.new_empty(len(offsets) - 1 if pools else len(ids), self._table.size(1))
        self._forward(
            ctypes.c_void_p(self._table.data_ptr()),
            self._table.dtype == torch.float16,
            output.size(1),
            ctypes.c_void_p(ids.data_ptr()),
            ctypes.c_void_p(offsets.data_ptr() if pools else None),
            len(output),
            ctypes.c_void_p(output.data_ptr()),
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if ids.is_cuda else None),
        )
        return output

    def in_our_layout(self, output: Tensor) -> Tensor:
        if self._workload.is_sequence:
            return output.float()
        return torch.cat(output.chunk(len(self._workload.tables)), 1).float()
