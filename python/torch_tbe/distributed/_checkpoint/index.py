"""A checkpoint's index, which lists its parts. A checkpoint exists once its index does."""

import hashlib
import io
import os
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ..._config.entries import require_version

FORMAT_VERSION = 3
FILE_NAME = ".metadata"

# It follows the pickle, where torch does not look. Versions 1 and 2 have none.
_LAST_LINE = re.compile(rb"\ntorch-tbe checkpoint (\d+), SHA-256 ([0-9a-f]{64})\n")

_IN_AN_INDEX = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, each in vars(torch).items() if type(each) is torch.dtype)},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _IndexUnpickler(pickle.Unpickler):
    """Torch would unpickle anything; this reads only data."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_AN_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def exists(directory: Path) -> bool:
    return (directory / FILE_NAME).exists()


def write(directory: Path, index: Any) -> None:
    """Replaces the one that is there, all at once."""
    data = pickle.dumps(index)
    line = f"\ntorch-tbe checkpoint {FORMAT_VERSION}, SHA-256 {hashlib.sha256(data).hexdigest()}\n"
    _native.replace_durably(os.fsencode(directory / FILE_NAME), data + line.encode())


def read(directory: Path) -> Any:
    path = directory / FILE_NAME
    if not path.exists():
        raise FileNotFoundError(f"there is no complete checkpoint in {directory}")
    data = path.read_bytes()
    start = data.rfind(b"\n", 0, -1)
    if line := _LAST_LINE.fullmatch(data, start):
        require_version(f"the checkpoint in {directory}", int(line[1]), FORMAT_VERSION)
        if hashlib.sha256(data[:start]).hexdigest().encode() != line[2]:
            raise OSError(f"{path} is damaged: it does not match its checksum")
    try:
        index = _IndexUnpickler(io.BytesIO(data)).load()
        iter(index.state_dict_metadata), iter(index.storage_data)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"{path} is damaged, or is no checkpoint's index: {error}") from error
    return index
