"""Tensors over a module's own memory that are safe to keep and to save."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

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


class TableView(Tensor):
    """Part of a buffer. Views of it are of this class too; all other results are plain tensors.

    It is saved and copied as a plain tensor of its own elements, where torch would write the whole
    buffer, with every other table. ``before_use`` writes back the buffer's cache, if it has one.
    """

    before_use: Callable[[], None] | None = None

    @classmethod
    def of(cls, tensor: Tensor, before_use: Callable[[], None] | None = None) -> Tensor:
        """A tensor that the compiler is tracing stays as it is."""
        if torch.compiler.is_compiling() or type(tensor) is not Tensor:
            return tensor
        view = Tensor._make_subclass(cls, tensor)
        view.before_use = before_use
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func in _GIVE_OTHER_TENSORS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if not all(issubclass(each, TableView) or each is Tensor for each in types):
            args, kwargs = tree_map_only(TableView, TableView._current, (args, kwargs))
            return func(*args, **kwargs)  # the other class has its own rules

        views = [each for each in tree_leaves((args, kwargs)) if isinstance(each, TableView)]
        for view in [] if func.__name__ in _READ_NO_ELEMENT else views:
            if view.before_use is not None:
                view.before_use()

        def keep_if_view(result: Tensor) -> Tensor:
            for view in views if type(result) is Tensor and result.layout == torch.strided else []:
                if result.untyped_storage() is view.untyped_storage():
                    alias = result.as_subclass(type(view))
                    vars(alias).update(vars(view))
                    return alias
            return result

        with torch._C.DisableTorchFunctionSubclass():
            return tree_map_only(Tensor, keep_if_view, func(*args, **kwargs))

    def _current(self) -> Tensor:
        if self.before_use is not None:
            self.before_use()
        return plain(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._current().detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        tensor = self._current().detach()
        if tensor.is_meta or tensor.numel() == 0 or not tensor.is_contiguous():
            return tensor.clone().__reduce_ex__(protocol)
        begin = int(tensor.storage_offset()) * tensor.itemsize
        own_bytes = tensor.untyped_storage()[begin : begin + tensor.nbytes]  # no copy
        return tensor.new_empty(0).set_(own_bytes).view(tensor.shape).__reduce_ex__(protocol)


def plain(tensor: Tensor) -> Tensor:
    """The same memory as an ordinary tensor."""
    return Tensor._make_subclass(Tensor, tensor) if isinstance(tensor, TableView) else tensor
