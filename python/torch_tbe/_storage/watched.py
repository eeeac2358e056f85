"""Tensors over rows that lie behind a cache. They are current whenever they are used."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._torch_internals import (
    TensorMeta,
    as_plain_tensors,
    make_subclass,
    tree_leaves,
    tree_map_only,
    uncompiled,
)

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


class HasCache(Protocol):
    def empty_cache(self) -> None:
        """On a GPU, in order with the current stream's work."""

    def empty_cache_for_host(self) -> None:
        """It also waits until that is done."""


class _LikeParameters(TensorMeta):
    def __instancecheck__(cls, value: object) -> bool:
        """``torch.testing`` compares tensors only if one is an instance of the other's class."""
        return type(value) is nn.Parameter or super().__instancecheck__(value)


class Watched(Tensor, metaclass=_LikeParameters):
    """Before its elements are read or written, ``owner`` writes its cache back and empties it.

    Views of it are of this class too. All other results, and its copies, are plain tensors.
    """

    owner: "weakref.ref[HasCache] | None" = None

    @classmethod
    def of(cls, tensor: Tensor, owner: "weakref.ref[HasCache] | None") -> Tensor:
        """A tensor that the compiler is tracing stays as it is."""
        if torch.compiler.is_compiling() or type(tensor) is not Tensor:
            return tensor
        watched = make_subclass(cls, tensor)
        watched.owner = owner
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, types, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        return self._for_copies().__deepcopy__({})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._for_copies().__reduce_ex__(protocol)

    def _for_copies(self) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(current(self), self.requires_grad) if is_parameter else current(self)


def owner_of(tensor: Tensor) -> "weakref.ref[HasCache] | None":
    return tensor.owner if _is_watched(tensor) else None  # type: ignore[attr-defined]


def plain(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor."""
    return make_subclass(Tensor, tensor) if _is_watched(tensor) else tensor


def current(tensor: Tensor) -> Tensor:
    """The same as ``plain``, once it holds all updates."""
    if (reference := owner_of(tensor)) is not None and (owner := reference()) is not None:
        owner.empty_cache_for_host() if plain(tensor).is_cpu else owner.empty_cache()
    return plain(tensor)


def _is_watched(value: object) -> bool:
    return issubclass(type(value), Watched)  # isinstance would take any parameter too


@uncompiled  # a graph would read the rows without emptying the cache
def _call(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if func in _GIVE_OTHER_TENSORS:
        with as_plain_tensors():
            return func(*args, **kwargs)
    if not all(issubclass(each, Watched) or each is Tensor for each in types):
        args, kwargs = tree_map_only(_is_watched, current, (args, kwargs))
        return func(*args, **kwargs)  # the other class has its own rules
    watched = list(filter(_is_watched, tree_leaves((args, kwargs))))
    for each in [] if func.__name__ in _READ_NO_ELEMENT else watched:
        current(each)

    def watch_if_view(result: Tensor) -> Tensor:
        for each in watched if type(result) is Tensor and result.layout == torch.strided else []:
            if result.untyped_storage() is each.untyped_storage():
                view: Tensor = result.as_subclass(type(each))
                vars(view).update(vars(each), _is_param=False)
                return view
        return result

    with as_plain_tensors():
        result = func(*args, **kwargs)
        if isinstance(result, torch.Size):  # which the mapping would turn into a plain tuple
            return result
        return tree_map_only(Tensor, watch_if_view, result)
