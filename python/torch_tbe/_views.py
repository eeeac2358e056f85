"""Tensors over a module's own memory that are safe to keep and to save."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ._uncompiled import uncompiled

_READ_NO_ELEMENT = {
    "__get__",
    "__hash__",
    "__len__",
    "detach",
    "dim",
    "element_size",
    "is_contiguous",
    "is_floating_point",
    "is_shared",
    "numel",
    "size",
    "stride",
}
_GIVE_OTHER_TENSORS = torch.overrides.get_default_nowrap_functions()  # such as ``_base``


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
    if not is_shared and hasattr(storage, "owner"):
        storage = storage.owner()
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
    if not (owner.is_shared() or hasattr(owner, "owner")):
        borrowed = owner[:]  # a slice keeps its source alive
        borrowed.owner = weakref.ref(owner)
        place = buffer.storage_offset(), buffer.shape, buffer.stride()
        with torch.inference_mode(buffer.is_inference()):
            buffer.data = buffer.new_empty(0).set_(borrowed, *place)


class _LikeParameters(torch._C._TensorMeta):
    def __instancecheck__(cls, value: object) -> bool:
        """``torch.testing`` compares tensors only if one is an instance of the other's class."""
        return type(value) is nn.Parameter or super().__instancecheck__(value)


class Watched(Tensor, metaclass=_LikeParameters):
    """Rows behind a cache: ``before_use`` writes the cache back whenever they are read or written.

    Views of it are of this class too. All other results, and its copies, are plain tensors.
    """

    before_use: Callable[[], None] | None = None

    @classmethod
    def of(cls, tensor: Tensor, before_use: Callable[[], None] | None) -> Tensor:
        """A tensor that the compiler is tracing stays as it is."""
        if torch.compiler.is_compiling() or type(tensor) is not Tensor:
            return tensor
        watched = Tensor._make_subclass(cls, tensor)
        watched.before_use = before_use
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls._call(func, types, args, kwargs or {})

    @staticmethod
    @uncompiled  # a graph would read the rows without the call of before_use
    def _call(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in _GIVE_OTHER_TENSORS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if not all(issubclass(each, Watched) or each is Tensor for each in types):
            args, kwargs = tree_map_only(_is_watched, Watched._current, (args, kwargs))
            return func(*args, **kwargs)  # the other class has its own rules

        watched = list(filter(_is_watched, tree_leaves((args, kwargs))))
        for each in [] if func.__name__ in _READ_NO_ELEMENT else watched:
            if each.before_use is not None:
                each.before_use()

        def watch_if_view(result: Tensor) -> Tensor:
            for each in (
                watched if type(result) is Tensor and result.layout == torch.strided else []
            ):
                if result.untyped_storage() is each.untyped_storage():
                    view: Tensor = result.as_subclass(type(each))
                    vars(view).update(vars(each), _is_param=False)
                    return view
            return result

        with torch._C.DisableTorchFunctionSubclass():
            return tree_map_only(Tensor, watch_if_view, func(*args, **kwargs))

    def _current(self) -> Tensor:
        if self.before_use is not None:
            self.before_use()
        return plain(self)

    def _for_copies(self) -> Tensor:
        current = self._current()
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(current, self.requires_grad) if is_parameter else current

    def __deepcopy__(self, memo: Any) -> Any:
        return self._for_copies().__deepcopy__({})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._for_copies().__reduce_ex__(protocol)


def _is_watched(value: object) -> bool:
    return issubclass(type(value), Watched)


def plain(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor."""
    return Tensor._make_subclass(Tensor, tensor) if _is_watched(tensor) else tensor
