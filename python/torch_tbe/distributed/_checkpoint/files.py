"""A checkpoint's files. Torch would unpickle anything in them; this reads only data."""

import inspect
import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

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
    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_AN_INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _moved_classes(value: io.BytesIO) -> list[Any]:
    """Those of our classes that the user allows, under the paths that an earlier release saved."""
    classes = filter(inspect.isclass, torch.serialization.get_safe_globals())
    allowed = {each.__name__: each for each in classes if each.__module__.startswith("torch_tbe.")}
    paths = torch.serialization.get_unsafe_globals_in_checkpoint(value)
    value.seek(0)
    ours = [(path.rpartition(".")[2], path) for path in paths if path.startswith("torch_tbe.")]
    return [(allowed[name], path) for name, path in ours if name in allowed]


class _DataPlanner(DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        try:
            # On the host, since the GPU that a tensor was saved from may not exist here.
            with torch.serialization.safe_globals(_moved_classes(value)):
                self.values[name] = torch.load(value, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            value.seek(0)
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(value)
            raise ValueError(
                f"{name} holds objects whose loading would run code: {', '.join(classes)}; if you "
                "trust the checkpoint, load it within torch.serialization.safe_globals([...])"
            ) from error


class Files(FileSystemReader):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        try:
            with (directory / ".metadata").open("rb") as file:
                self.index = _IndexUnpickler(file).load()
            self.saved: dict[str, Any] = self.index.state_dict_metadata
        except (pickle.UnpicklingError, EOFError, AttributeError) as error:
            raise ValueError(
                f"{directory / '.metadata'} is no checkpoint's index: {error}"
            ) from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index

    def load(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Fills the tensors, and returns the other values."""
        planner = _DataPlanner()
        load(entries, storage_reader=self, planner=planner, no_dist=True)
        return planner.values
