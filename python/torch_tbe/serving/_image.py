"""The bytes of a file of served tables or of changes, mapped or in memory. See docs/formats.md."""

import json
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native, _ops
from ._schema import Schema
from ._versions import Since, Version

HOST = torch.device("cpu")
METADATA_KEY = "torch_tbe"
NO_IDS = -1

# Without it, Linux refuses a private mapping that is larger than memory. Python 3.13 names it.
_MAP_NORESERVE = 0x4000


class DamagedFileError(ValueError):
    """It keeps a lookup from blaming its batch."""


class Header(NamedTuple):
    schema: Schema
    version: Version
    since: Since | None = None  # Set only in a file of changes.

    def encode(self) -> str:
        since = self.since and self.since._asdict()
        return json.dumps(
            self.schema.encode() | {"version": self.version._asdict(), "since": since}
        )

    @classmethod
    def decode(cls, text: str) -> "Header":
        saved = json.loads(text)
        version, since = saved.pop("version"), saved.pop("since")
        return cls(Schema.decode(saved), Version(**version), since and Since(**since))


class Place(NamedTuple):
    """Where an image has a table's rows, as the op takes it. Offsets count from its first byte."""

    rows_offset: int
    row_count: int
    ids_offset: int = 0
    id_count: int = NO_IDS  # The ids of the rows come first, and then those that are deleted.
    index_offset: int = 0

    @classmethod
    def of(cls, table: int, tensors: dict[str, dict[str, list[int]]], start: int) -> "Place":
        """From the tensors of a safetensors header, whose offsets count from ``start``."""
        found = [tensors.get(f"{table}.{name}") for name in ("rows", "ids", "index")]
        numbers = [n for t in found if t for n in (start + t["data_offsets"][0], t["shape"][0])]
        return cls(*numbers[: len(cls._fields)])


class Image:
    """It never changes. Errors give its ``name``."""

    def __init__(self, data: Tensor, name: str) -> None:
        self.data, self.name = data, name
        flags = bytearray(max(_native.count_blocks(len(data)), 1))  # torch.zeros may start threads
        # A flag for each block that has matched its checksum; None once all have.
        self.checked_blocks: Tensor | None = torch.frombuffer(flags, dtype=torch.uint8)
        with self.naming():
            _native.open_served_file(data.data_ptr(), len(data), self.checked_blocks.data_ptr())
        start = 8 + int(data[:8].view(torch.int64))
        tensors = json.loads(data[8:start].numpy().tobytes())
        self.header = Header.decode(tensors["__metadata__"][METADATA_KEY])
        self.places = [Place.of(t, tensors, start) for t in range(len(self.header.schema.tables))]

    @classmethod
    def map(cls, path: str) -> "Image":
        """The mapping is private, so that a write to a view never reaches the file."""
        with open(_regular_file(path), "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        data = torch.frombuffer(mapping, dtype=torch.uint8)
        _ops.prefer_huge_pages(data)
        return cls(data, path)

    @classmethod
    def copy_of(cls, data: Tensor, name: str) -> "Image":
        """Checked whole."""
        image = cls(allocate(len(data)).copy_(data), name)
        image.verify()
        return image

    @contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise DamagedFileError(f"{self.name}: {error}") from None

    def verify(self) -> None:
        self._verify(0, self.data.shape[0])
        self.checked_blocks = None

    def verify_ids(self, table: int) -> None:
        self._verify(self.places[table].ids_offset, self.places[table].index_offset)

    def _verify(self, begin: int, end: int) -> None:
        if (flags := self.checked_blocks) is not None:
            file = self.data.data_ptr(), self.data.shape[0]
            with self.naming():
                _native.verify_served_file(*file, flags.data_ptr(), begin, end)

    # What these two give must have been verified before it is read.

    def rows(self, table: int) -> Tensor:
        offset, count, *_ = self.places[table]
        stride = self.header.schema.tables[table].stride
        return self.data[offset : offset + count * stride].view(count, stride)

    def ids(self, table: int) -> tuple[Tensor, Tensor] | None:
        """Those of the rows, and the deleted ones; each ascending. ``None`` stands for 0, 1, ..."""
        _, rows, offset, count, _ = self.places[table]
        if count == NO_IDS:
            return None
        ids = self.data[offset : offset + 8 * count].view(torch.int64)
        return ids[:rows], ids[rows:]


def allocate(size: int) -> Tensor:
    with torch.inference_mode(False):
        return _ops.allocate("the served tables", [size], torch.uint8, HOST)


def _regular_file(path: str) -> str:
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        raise ValueError(f"{path} is not a file; served tables are saved as one file")
    if found.st_size == 0:
        raise ValueError(f"{path}: the file is empty")
    return path
