"""Counts where Python would wait for a GPU, on a machine without one.

Tensors that a GPU would hold are marked, and so is whatever an op makes from them. Bringing a
marked tensor's values to the host is a wait.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_tbe._ops.exchange import ReceivedBatch

WAITING_OPS = {"_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select", "_unique2"}


def _is_marked(value):
    return getattr(value, "is_as_on_gpu", False)


def _results_on_gpu(name, result):
    if name != "unpack_ids":
        return tree_leaves(result)
    fields = len(ReceivedBatch._fields)
    return [each for i, each in enumerate(result[0]) if i % fields < 3]  # the rest is on the host


class _Marking(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op._opname
        if any(map(_is_marked, tree_leaves([args, kwargs]))):
            self._waits += [name] * (name in WAITING_OPS)
            for each in _results_on_gpu(name, result):
                if isinstance(each, torch.Tensor):
                    each.is_as_on_gpu = True
        return result


@contextmanager
def counting_host_waits(*on_gpu):
    """Yields a list with the name of each wait for these tensors, or for what comes of them."""
    waits, tolist = [], torch.Tensor.tolist
    for tensor in on_gpu:
        tensor.is_as_on_gpu = True

    def counted_tolist(tensor):
        waits.extend(["tolist"] * _is_marked(tensor))
        return tolist(tensor)

    def counted_cpu(tensor):
        waits.extend(["cpu"] * _is_marked(tensor))
        copy = tensor.clone()
        copy.is_as_on_gpu = False
        return copy

    with pytest.MonkeyPatch.context() as patch, _Marking(waits):
        patch.setattr(torch.Tensor, "tolist", counted_tolist)
        patch.setattr(torch.Tensor, "cpu", counted_cpu)
        yield waits
