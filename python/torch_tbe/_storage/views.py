"""Tensors over a module's own memory that are safe to keep and to save."""

import weakref

import torch
from torch import Tensor, nn


def _has_memory(tensor: Tensor) -> bool:
    is_real = not torch.compiler.is_compiling() and type(tensor) in (Tensor, nn.Parameter)
    return is_real and not tensor.is_meta and tensor.numel() > 0


def with_own_storage(part: Tensor) -> Tensor:
    """The same memory, for a contiguous part of a buffer that ``keep_memory_for_views`` has seen.

    ``torch.save`` writes a tensor's whole storage, which would hold every other table too.
    """
    if not _has_memory(part):
        return part
    storage = part.untyped_storage()
    is_shared = part.is_cpu and storage.is_shared()
    if not is_shared and "owner" in vars(storage):
        storage = vars(storage)["owner"]()
    begin = int(part.storage_offset()) * part.itemsize
    own = part.new_empty(0).set_(storage[begin : begin + part.nbytes], 0, part.shape, part.stride())
    if not is_shared:
        return own
    # Other processes can reach only the whole storage, so `own` serves just for saving.
    vars(part)["__reduce_ex__"] = own.__reduce_ex__
    return part


def keep_memory_for_views(buffer: Tensor) -> None:
    """Sharing a tensor with other processes frees its old memory, which views may still use.

    So the buffer gets a storage that only refers to that memory, as those of the views do.
    """
    if not _has_memory(buffer):
        return
    owner = buffer.untyped_storage()
    if not (owner.is_shared() or "owner" in vars(owner)):
        borrowed = owner[:]  # a slice keeps its source alive
        borrowed.owner = weakref.ref(owner)
        place = buffer.storage_offset(), buffer.shape, buffer.stride()
        with torch.inference_mode(buffer.is_inference()):
            buffer.data = buffer.new_empty(0).set_(borrowed, *place)
