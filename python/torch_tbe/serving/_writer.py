"""Writes an image piece by piece, into memory or to a file. docs/formats.md describes it."""

import contextlib
import json
import os
import secrets
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._interrupts import interruptible_at_checks
from .._ranks import Ranks
from .._storage.protocol import BYTES_AT_ONCE
from ._image import HOST, METADATA_KEY, Header, Image, Place, allocate

_ALIGNMENT = 64  # a cache line
_FLOAT_NAMES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}  # as safetensors has them


class Contents(NamedTuple):
    """Which rows an image has of one table. Ids ascend."""

    ids: Tensor | int  # or the number of rows, if they are all those from 0 on
    deleted: Tensor | None = None

    @property
    def row_count(self) -> int:
        return self.ids if isinstance(self.ids, int) else len(self.ids)

    def row_ids(self) -> Tensor:
        return torch.arange(self.ids, device=HOST) if isinstance(self.ids, int) else self.ids

    def listed_ids(self) -> Tensor | None:
        if isinstance(self.ids, int):
            return None
        return self.ids if self.deleted is None else torch.cat([self.ids, self.deleted])

    def pieces(self, dim: int, piece_bytes: int = BYTES_AT_ONCE) -> Iterator[Tensor]:
        """The ids of the rows, as many at a time as have so many bytes in FP32."""
        size = max(piece_bytes // (4 * max(dim, 8)), 1)
        for first in range(0, self.row_count, size):
            if isinstance(self.ids, int):
                yield torch.arange(first, min(first + size, self.ids), device=HOST)
            else:
                yield self.ids[first : first + size]


def write_image(
    header: Header,
    contents: Sequence[Contents],
    read: Callable[[int, Tensor], Tensor],
    path: str | None = None,
    ranks: Ranks | None = None,
) -> Tensor | None:
    """Returns the image's bytes, unless it has a ``path``. A file appears whole, or not at all.

    ``read(table, ids)`` gives packed rows. All ranks call it, but only one writes a file.
    """
    ranks = ranks or Ranks(HOST)
    target: _InMemory | _InFile | None = None
    with interruptible_at_checks(), contextlib.ExitStack() as stack:
        with ranks.together():
            plan = _Plan(header, contents)
            if path is None:
                target = _InMemory(plan.size)
            elif ranks.rank == 0:
                target = stack.enter_context(contextlib.closing(_InFile(path)))
        for table, (own, place) in enumerate(zip(contents, plan.places, strict=True)):
            offset = place.rows_offset
            for ids in own.pieces(header.schema.tables[table].dim):
                rows = read(table, ids)
                with ranks.together():
                    offset += 0 if target is None else _put(target, offset, rows)
        with ranks.together():
            return None if target is None else _finish(target, plan, contents)


def image_in_memory(
    header: Header,
    contents: Sequence[Contents],
    read: Callable[[int, Tensor], Tensor],
    ranks: Ranks | None = None,
) -> Image:
    data = write_image(header, contents, read, None, ranks)
    assert data is not None
    image = Image(data, "the served tables")
    image.checked_blocks = None  # Its checksums were taken from this very memory.
    return image


def checksum_pieces(data: Tensor, piece_bytes: int, first_word: int | None = None) -> Tensor:
    """``data`` is contiguous, and on the host."""
    sums = data.new_empty(-(-data.nbytes // piece_bytes), dtype=torch.int64)
    _native.checksum_pieces(data.data_ptr(), data.nbytes, piece_bytes, first_word, sums.data_ptr())
    return sums


class _Plan:
    """Where everything lies, and the bytes of the header and the directory."""

    def __init__(self, header: Header, contents: Sequence[Contents]) -> None:
        self._tensors: dict[str, Any] = {"__metadata__": {METADATA_KEY: header.encode()}}
        self._end = 0
        size = len(_directory(header, [Place(0, 0)] * len(contents), 0))
        self._add("directory", "U8", [size], size)
        for table, (served, own) in enumerate(zip(header.schema.tables, contents, strict=True)):
            rows, kind = own.row_count, _FLOAT_NAMES.get(served.dtype, "U8")
            shape = [rows, served.stride if served.code_bits else served.dim]
            self._add(f"{table}.rows", kind, shape, rows * served.stride)
            if (ids := own.listed_ids()) is None:
                continue
            if len(ids) > _native.MAX_INDEXED_IDS:
                raise ValueError(
                    f"{header.schema.label(table)} has {len(ids)} ids to list; allowed are at most "
                    f"{_native.MAX_INDEXED_IDS}"
                )
            self._add(f"{table}.ids", "I64", [len(ids)], ids.nbytes)
            self._add(f"{table}.index", "I32", [2 * len(ids) + 1], 4 * (2 * len(ids) + 1))
        self._add("end", "U8", [_ALIGNMENT], _ALIGNMENT)  # since kernels read past the last row

        # The header lists the checksums, which cover the header too. So it gets ample room first.
        start = _aligned(8 + len(json.dumps(self._tensors)) + 160)
        self.covered = start + self._end
        blocks = -(-self.covered // _native.CHECKED_BLOCK_BYTES)
        self._list("checksums", "I64", [blocks], 8 * blocks)
        self.size = start + self._end
        self.places = [Place.of(table, self._tensors, start) for table in range(len(contents))]
        text = json.dumps(self._tensors).encode().ljust(start - 8)
        self.front = _words(start - 8) + text + _directory(header, self.places, self.size)

    def _add(self, name: str, dtype: str, shape: list[int], size: int) -> None:
        """The format allows no gap, so what aligns the next tensor is a tensor too."""
        self._list(name, dtype, shape, size)
        if gap := _aligned(self._end) - self._end:
            self._list(f"{name}.padding", "U8", [gap], gap)

    def _list(self, name: str, dtype: str, shape: list[int], size: int) -> None:
        offsets = [self._end, self._end + size]
        self._tensors[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        self._end += size


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _text(text: str) -> bytes:
    encoded = text.encode()
    return _words(len(encoded)) + encoded + bytes(-len(encoded) % 8)


def _directory(header: Header, places: Sequence[Place], size: int) -> bytes:
    """What src/serving/file.cpp reads."""
    schema = header.schema
    kind = header.since is not None, schema.call == "flat"
    parts = [_native.SERVED_MAGIC, _words(_native.SERVED_FORMAT_VERSION, size, *kind, len(places))]
    for table, named, place in zip(schema.tables, schema.named_tables(), places, strict=True):
        padding = table.padding_idx is not None, table.padding_idx or 0
        parts += _words(*table.columns(), *place, *padding), _text(named.name)
    parts.append(_words(len(schema.features)))
    for feature in schema.features:
        parts += _words(feature.table, feature.pooling_mode.value), _text(feature.name)
    return b"".join(parts)


class _InMemory:
    def __init__(self, size: int) -> None:
        self._data = allocate(size).zero_()

    def write(self, offset: int, data: Tensor) -> None:
        self._data[offset : offset + len(data)] = data

    def read(self, offset: int, size: int) -> Tensor:
        return self._data[offset : offset + size]

    def finish(self) -> Tensor | None:
        return self._data


class _InFile:
    """A draft beside the path. Processes that have mapped an earlier file there keep theirs."""

    def __init__(self, path: str) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} is there already, and is not a file")
        self._path, self._directory = path, os.path.dirname(path)
        _native.create_durably(os.fsencode(self._directory))
        self._draft = os.path.join(self._directory, f".tbe-{secrets.token_hex(8)}.draft")
        self._file = open(self._draft, "x+b")  # noqa: SIM115

    def write(self, offset: int, data: Tensor) -> None:
        self._file.seek(offset)
        self._file.write(data.numpy().data)

    def read(self, offset: int, size: int) -> Tensor:
        data = torch.zeros(size, dtype=torch.uint8, device=HOST)  # for gaps at the file's end
        self._file.seek(offset)
        self._file.readinto(data.numpy().data)
        return data

    def finish(self) -> Tensor | None:
        self._file.close()
        _native.sync(os.fsencode(self._draft))
        os.replace(self._draft, self._path)
        _native.sync(os.fsencode(self._directory))
        return None

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._draft)
        self._file.close()


def _put(target: _InMemory | _InFile, offset: int, values: Tensor) -> int:
    if values.numel() > 0:
        target.write(offset, values.contiguous().view(-1).view(torch.uint8))
    return values.nbytes


def _finish(
    target: _InMemory | _InFile, plan: _Plan, contents: Sequence[Contents]
) -> Tensor | None:
    _put(target, 0, torch.frombuffer(bytearray(plan.front), dtype=torch.uint8))
    for own, place in zip(contents, plan.places, strict=True):
        if (ids := own.listed_ids()) is not None:
            ids, index = ids.contiguous(), ids.new_empty(2 * len(ids) + 1, dtype=torch.int32)
            _native.build_index(ids.data_ptr(), len(ids), index.data_ptr())
            _put(target, place.ids_offset, ids)
            _put(target, place.index_offset, index)
    sums = []
    for offset in range(0, plan.covered, BYTES_AT_ONCE):
        piece = target.read(offset, min(BYTES_AT_ONCE, plan.covered - offset))
        sums.append(checksum_pieces(piece, _native.CHECKED_BLOCK_BYTES, offset // 8))
    _put(target, plan.covered, torch.cat(sums))
    return target.finish()
