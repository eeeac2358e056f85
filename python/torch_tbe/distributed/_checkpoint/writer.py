"""Writes a checkpoint in the format of ``torch.distributed.checkpoint``, whole or not at all.

Torch's own writer keeps every tensor until its file is complete, hides the reason for a failed
write, and overwrites the checkpoint before it as it goes.
"""

import contextlib
import io
import os
import warnings
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ... import _native
from ..._interrupts import check_for_interrupt
from ..._ranks import DeferredErrors, Ranks
from ..._torch_internals import place_in_checkpoint
from .. import _values
from . import index
from .parts import SHARED_PART_BYTES, naming
from .per_rank import is_sharded


def write_checkpoint(entries: dict[str, Any], directory: Path, ranks: Ranks) -> None:
    """All ranks call it. Each writes a file of a new name, and then rank 0 replaces the index."""
    tag = ranks.draw_tag()
    with ranks.together():
        _native.create_durably(os.fsencode(directory))
        if ranks.rank == 0:
            _remove_unfinished_files(directory)
    writer = _Writer(directory, f"__{ranks.rank}_{tag}.distcp", DeferredErrors(ranks))
    with contextlib.ExitStack() as unless_written:
        unless_written.callback(writer.file.unlink, missing_ok=True)
        _save({name: _in_chunks(value) for name, value in entries.items()}, writer, ranks)
        writer.errors.raise_any()
        unless_written.pop_all()
    with ranks.together():
        if ranks.rank == 0:
            index.write(directory, writer.index)
            _remove_files_but(_files_of(writer.index), directory)


def _save(entries: dict[str, Any], writer: "_Writer", ranks: Ranks) -> None:
    try:
        with warnings.catch_warnings(), _with_checksums():
            warnings.filterwarnings("ignore", "torch.distributed is")  # about a world of one
            save(entries, storage_writer=writer, process_group=ranks.group)
    except CheckpointException as error:  # which is no Exception
        cause, _ = error.failures[min(error.failures)]
        raise RuntimeError(f"the checkpoint in {writer.path} failed: {cause!r}") from error


@contextlib.contextmanager
def _with_checksums() -> Iterator[None]:
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def _in_chunks(value: Any) -> Any:
    """Torch would save a tensor as one part, and loading it would take its size again."""
    if not isinstance(value, Tensor) or is_sharded(value) or value.layout != torch.strided:
        return value
    if value.nbytes <= _values.PIECE_BYTES:
        return value
    return _values.ShardedValues(value.shape, value.detach(), [0] * value.dim())


def _files_of(checkpoint: Any) -> set[str]:
    return {place.relative_path for place in checkpoint.storage_data.values()}


def _remove_unfinished_files(directory: Path) -> None:
    with contextlib.suppress(OSError, ValueError):  # Beside a damaged index, they stay for now.
        used = _files_of(index.read(directory)) if index.exists(directory) else ()
        _remove_files_but(used, directory)


def _remove_files_but(names: Collection[str], directory: Path) -> None:
    for path in list(directory.glob("__*_*.distcp")):
        if path.name not in names:
            with contextlib.suppress(OSError):  # It only takes room.
                path.unlink()


class _Writer(FileSystemWriter):
    """It leaves the index to its caller, and errors to ``errors``."""

    def __init__(self, directory: Path, name: str, errors: DeferredErrors) -> None:
        super().__init__(directory)
        self.file = directory / name
        self.errors = errors
        self.index: Any = None  # on rank 0

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results: list[WriteResult] = []
        with self.errors, naming(self.file):
            with self.file.open("xb") as file:
                results += self._write_parts(plan, planner, file)
            _native.sync(os.fsencode(self.file))
            _native.sync(os.fsencode(self.file.parent))
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def _write_parts(
        self, plan: SavePlan, planner: SavePlanner, file: io.BufferedWriter
    ) -> Iterator[WriteResult]:
        shared: dict[Hashable, Any] = {}
        trimmer = _values.HeapTrimmer()
        for item in plan.items:
            check_for_interrupt()
            value = planner.resolve_data(item)
            key = _key_if_small(value)
            if (place := shared.get(key)) is None:
                start = file.tell()
                _write_part(value, file)
                place = place_in_checkpoint(self.file.name, start, file.tell() - start)
                if key is not None:
                    shared[key] = place
            del value
            trimmer.count(place.length)
            yield WriteResult(item.index, place.length, place)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {each.index: each.storage_data for own in results for each in own}
        self.index = metadata


def _key_if_small(value: Tensor | io.BytesIO) -> Hashable:
    """Every table of a group has the same step, rate and seed, and those are written once."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
        return None
    if value.nbytes > SHARED_PART_BYTES:
        return None
    copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
    return value.dtype, value.shape, bytes(copy.view(-1).view(torch.uint8).tolist())


def _write_part(value: Tensor | io.BytesIO, file: io.BufferedWriter) -> None:
    if isinstance(value, io.BytesIO):
        file.write(value.getbuffer())
        return
    tensor = value.detach().cpu()
    if tensor.layout == torch.strided and tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone()  # or all of its storage would be saved
    output: Any = _KeepsItsError(file)
    torch.save(tensor, output)
    if output.errors:
        raise output.errors.pop()


class _KeepsItsError:
    """A file for ``torch.save``, which would answer a failed write with an error of its own."""

    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file
        self.errors: list[OSError] = []

    def write(self, data: memoryview) -> None:
        try:
            if not self.errors:
                self._file.write(data)
        except OSError as error:
            self.errors.append(error)

    def flush(self) -> None:
        pass
