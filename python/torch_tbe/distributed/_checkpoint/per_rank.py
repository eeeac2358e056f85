"""Entries of a checkpoint that differ by rank. Each rank saves its own, under a name of its own."""

import ctypes
import hashlib
import io
import pickle
import re
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..._ranks import Ranks
from ..._torch_internals import as_plain_tensors, is_sharded_tensor

_NAME = re.compile(r"(.*) \[rank (\d+) of (\d+)\]", re.DOTALL)


def own_name(name: str, ranks: Ranks) -> str:
    return name if ranks.size == 1 else f"{name} [rank {ranks.rank} of {ranks.size}]"


def parse(stored_name: str) -> tuple[str, int, int] | None:
    """The entry's own name, the rank and the world size."""
    match = _NAME.fullmatch(stored_name)
    return match and (match[1], int(match[2]), int(match[3]))


def is_sharded(value: object) -> bool:
    """Whether torch's checkpoints save each rank's part of it."""
    return hasattr(value, "__create_write_items__") or is_sharded_tensor(value)


def rename(entries: dict[str, Any], of_modules: Collection[str], ranks: Ranks) -> dict[str, Any]:
    """Torch would keep one rank's value of each entry. All ranks call this, to keep each one's.

    For another world size, a module's entries are also saved as rank 0 has them, as DDP would copy.
    """
    if ranks.size == 1:
        return entries
    with ranks.together():
        own = {name: _digest(value) for name, value in entries.items() if not is_sharded(value)}
    digests = ranks.gather_values(own)
    result = dict(entries)
    for name, digest in own.items():
        if any(other.get(name) != digest for other in digests):
            result[own_name(name, ranks)] = entries[name]
            if ranks.rank > 0 or name not in of_modules:
                del result[name]
    return result


class _Digester(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """A tensor goes by its values, on whichever GPU it lies."""
        if not isinstance(value, Tensor):
            return None
        dense = value.detach().to_dense().to("cpu").resolve_conj().resolve_neg().contiguous()
        with as_plain_tensors():
            data = (ctypes.c_char * dense.nbytes).from_address(Tensor.data_ptr(dense))
        return str(dense.dtype), list(dense.shape), hashlib.sha256(data).digest()


def _digest(value: object) -> str:
    digester = _Digester(file := io.BytesIO())
    digester.fast = True  # or equal values would differ in which of their parts are one object
    digester.dump(value)
    return hashlib.sha256(file.getvalue()).hexdigest()
