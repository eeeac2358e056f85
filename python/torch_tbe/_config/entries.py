"""Reads the entries of any of our state dicts, with messages that name a bad one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import checks

# The name of a module's empty parameter; _tables/parameters.py says what it is for.
ANCHOR_NAME = "placeholder_autograd_tensor"
VERSION_KEY = "_format_version"


class _LoadedApart(Tensor):
    """In place of a module's format version, it says that a checkpoint loads the tables itself."""


def mark_loaded_apart(state_dict: dict[str, Any], prefix: str) -> None:
    state_dict[prefix + VERSION_KEY] = state_dict[prefix + VERSION_KEY].as_subclass(_LoadedApart)


def is_loaded_apart(state_dict: Mapping[str, Any], prefix: str) -> bool:
    return isinstance(state_dict.get(prefix + VERSION_KEY), _LoadedApart)


def encode_text(text: str, size: int) -> Tensor:
    """Filled up to ``size``, since a checkpoint that loads in place first compares shapes."""
    return torch.tensor(list(text.encode().ljust(size)), dtype=torch.uint8, device="cpu")


def decode_text(encoded: Sequence[int]) -> str:
    return bytes(encoded).decode(errors="replace").strip()


def require_version(what: str, found: object, own: int) -> None:
    if found not in range(1, own + 1):
        raise ValueError(f"{what} has format version {found}; this release reads up to {own}")


def entries_under(prefix: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}


class Entries:
    """The entries of a state dict, remembering which were asked for."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self.unread = dict.fromkeys(entries)
        self.unread.pop(ANCHOR_NAME, None)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def tensor(self, key: str) -> Tensor:
        if key not in self._entries:
            raise ValueError(f"the state dict has no {key!r}")
        self.unread.pop(key, None)
        return checks.dense_tensor(self._entries[key], repr(key))

    def skip(self, prefix: str) -> None:
        """Counts the entries that begin so as read."""
        for key in [key for key in self.unread if key.startswith(prefix)]:
            del self.unread[key]

    def scalar(self, key: str) -> Any:
        tensor = self.tensor(key)
        if tensor.numel() != 1:
            raise ValueError(f"{key!r} has shape {list(tensor.shape)}, not one element")
        return tensor.item()

    def integers(self, key: str, shape: Sequence[int | None]) -> Any:
        """The values as nested lists. ``None`` in ``shape`` allows any size up to the limit."""
        tensor = self.tensor(key)
        fits = tensor.dim() == len(shape) and all(
            size <= _native.MAX_TABLES if wanted is None else size == wanted
            for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(
                f"{key!r} is {tensor.dtype} of shape {list(tensor.shape)}, but the module needs "
                f"integers of shape {['any' if size is None else size for size in shape]}"
            )
        return tensor.tolist()
