"""The snapshot that lookups read now, and how a compiled or an exported graph reaches it."""

import itertools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _ops
from .._ops.library import fake_of, find_op
from .._torch_internals import is_exporting, never_compile, runs_while_tracing, static_integers
from ._snapshot import Snapshot

_by_number: "weakref.WeakValueDictionary[int, Current]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Current:
    """Readers take ``snapshot`` once, and never wait. Whoever replaces it holds the ``lock``."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.device = snapshot.device  # so that a compiled graph need not refer to the snapshot
        self.lock = threading.Lock()
        self._number = next(_numbers)
        self._key = static_integers([self._number])  # stands for this object in a compiled graph
        _by_number[self._number] = self

    def look_up(
        self,
        feature_tables: Tensor,
        batch: _ops.Batch,
        dtype: torch.dtype,
        mode: int,
        counter: Tensor,
    ) -> Tensor:
        """A compiled graph follows later changes. An exported one has the rows as they are now."""
        if not torch.compiler.is_compiling():
            return self.snapshot.look_up(feature_tables, batch, dtype, mode, counter)
        if not is_exporting():
            output: Tensor = _LOOKUP_CURRENT(
                self._key, feature_tables, *batch, dtype, mode, counter
            )
            return output
        snapshot = self.snapshot
        _verify(self._number)
        return _ops.lookup_packed(
            snapshot.buffers,
            _ops.TableLayout(snapshot.tables, feature_tables),
            batch,
            output_dtype=dtype,
            bounds_check_mode=mode,
            bounds_check_warning=counter,
        )


@runs_while_tracing
def _verify(number: int) -> None:
    _by_number[number].snapshot.verify()


# With the snapshot's tensors as its inputs, a graph would gather them one by one, perhaps from two
# versions, and would be compiled again whenever their sizes change.
_library = torch.library.Library("_tbe", "FRAGMENT")
_library.define(
    "lookup_current(Tensor key, Tensor feature_tables, Tensor indices, Tensor offsets, "
    "Tensor? sample_weights, SymInt[] batch_sizes, int pooling_mode, SymInt[] output_shape, "
    "ScalarType output_dtype, int bounds_check_mode, Tensor(a!) bounds_check_warning) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)


@never_compile
def _lookup_current(key: Tensor, feature_tables: Tensor, *rest: Any) -> Tensor:
    *batch, dtype, mode, counter = rest
    snapshot = _by_number[int(key)].snapshot
    return snapshot.look_up(feature_tables, _ops.Batch(*batch), dtype, mode, counter)


_library.impl("lookup_current", _lookup_current, "CompositeExplicitAutograd")
_LOOKUP_CURRENT = find_op("_tbe::lookup_current")


@fake_of(_LOOKUP_CURRENT)
def _(key: Tensor, feature_tables: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    *_, output_shape, output_dtype, _, _ = rest
    return indices.new_empty(output_shape, dtype=output_dtype)
