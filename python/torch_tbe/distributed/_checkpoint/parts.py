"""Reads a checkpoint's parts. Each is a value or a chunk of a tensor, as ``torch.save`` wrote it.

That is a ZIP archive, so it has checksums in every version, although ``torch.load`` ignores them.
"""

import inspect
import io
import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from ..._interrupts import check_for_interrupt
from .. import _values
from . import index

# Equal tensors up to this size are written once, and so are worth keeping once they are read.
SHARED_PART_BYTES = 512

# An attribute in a ZIP archive. Python ignores it, but torch would leave the entry's memory unset.
_FOLDER = 0x10


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a read or a write does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


class Parts:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._index = index.read(directory)
        self.saved: dict[str, Any] = self._index.state_dict_metadata
        self._kept: dict[tuple[str, int], torch.Tensor] = {}  # chunks that need no second read
        self._kept_bytes = 0
        self._trimmer = _values.HeapTrimmer()
        # They stay open, since a save may replace the checkpoint between checking and filling.
        self._files: dict[Path, io.BufferedReader] = {}

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def load(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors, and returns the other values. An error may leave some filled."""
        planner, items = self._plan(entries)
        values = [item for item in items if item.type == LoadItemType.BYTE_IO]
        self._fill(planner, [item for item in items if item.type != LoadItemType.BYTE_IO])
        return {item.dest_index.fqn: self._value(item) for item in values}

    def check(self, tensors: dict[str, Any]) -> Callable[[], None]:
        """Reads all that these tensors need, and returns the function that fills them.

        That reads it again, since a second copy of the tables may not fit in memory.
        """
        planner, items = self._plan(tensors)
        for item in items:
            self._chunk(item, keeps=True)
        return partial(self._fill_checked, planner, items)

    def _fill_checked(self, planner: DefaultLoadPlanner, items: Sequence[ReadItem]) -> None:
        try:
            self._fill(planner, items)
        except OSError as error:
            raise OSError(
                f"{error}; it was whole a moment before, so the tensors are now partly loaded"
            ) from error

    def _plan(self, entries: dict[str, Any]) -> tuple[DefaultLoadPlanner, list[ReadItem]]:
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(entries, self._index)
        return planner, planner.create_local_plan().items

    def _fill(self, planner: DefaultLoadPlanner, items: Sequence[ReadItem]) -> None:
        for item in items:
            chunk = self._chunk(item, keeps=False)
            for axis, span in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                chunk = chunk.narrow(axis, *span)
            planner.resolve_tensor(item).detach().copy_(chunk)

    def _chunk(self, item: ReadItem, keeps: bool) -> torch.Tensor:
        place = self._index.storage_data[item.storage_index]
        key = place.relative_path, place.offset
        if key in self._kept:
            return self._kept[key]
        try:
            chunk: torch.Tensor = torch.load(self._read(item), "cpu", weights_only=True)
        except (RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise self._damage(item, error) from error
        is_shared = chunk.nbytes <= SHARED_PART_BYTES
        if is_shared or (keeps and self._kept_bytes + place.length <= _values.PIECE_BYTES):
            self._kept[key] = chunk
            self._kept_bytes += place.length
        return chunk

    def _value(self, item: ReadItem) -> Any:
        name, part = item.dest_index.fqn, self._read(item)
        try:
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(part)
            part.seek(0)
            # On the host, since the GPU that a tensor was saved from may not exist here.
            with torch.serialization.safe_globals(_moved_classes(classes)):
                return torch.load(part, "cpu", weights_only=True)
        except (RuntimeError, ValueError) as error:
            raise self._damage(item, error) from error
        except pickle.UnpicklingError as error:
            raise RuntimeError(
                f"{name} holds objects whose loading would run code: {', '.join(classes)}; if you "
                "trust the checkpoint, load it within torch.serialization.safe_globals([...])"
            ) from error

    def _read(self, item: ReadItem) -> io.BytesIO:
        check_for_interrupt()
        place = self._index.storage_data[item.storage_index]
        self._trimmer.count(place.length)
        with naming(path := self._directory / place.relative_path):
            if path not in self._files:
                self._files[path] = path.open("rb")
            self._files[path].seek(place.offset)
            part = io.BytesIO(self._files[path].read(place.length))
        try:
            archive = zipfile.ZipFile(part)
            if any(each.external_attr & _FOLDER for each in archive.infolist()):
                raise zipfile.BadZipFile("an entry is marked as a folder")
            has_checksums = any(each.CRC for each in archive.infolist())  # torch can omit them
            if has_checksums and archive.testzip() is not None:
                raise zipfile.BadZipFile("it does not match its checksum")
        except Exception as error:  # A damaged archive can raise nearly anything.
            raise self._damage(item, error) from error
        part.seek(0)
        return part

    def _damage(self, item: ReadItem, cause: Exception) -> OSError:
        path = self._directory / self._index.storage_data[item.storage_index].relative_path
        return OSError(f"{path} is damaged, in {item.storage_index.fqn}: {cause}")


def _moved_classes(paths: Sequence[str]) -> list[Any]:
    """Those of our classes that the user allows, under the paths that an earlier release saved."""
    classes = filter(inspect.isclass, torch.serialization.get_safe_globals())
    allowed = {each.__name__: each for each in classes if each.__module__.startswith("torch_tbe.")}
    ours = [(path.rpartition(".")[2], path) for path in paths if path.startswith("torch_tbe.")]
    return [(allowed[name], path) for name, path in ours if name in allowed]
