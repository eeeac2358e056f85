"""The ops on rows outside a step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layout import Place, TableLayout, places_in_own_tensors
from .library import fake_of, find_op

_APPLY_DECAY = find_op("_tbe::apply_decay")
_DEVICE_VIEW = find_op("_tbe::device_view")
_RAISE_LATE_ERROR = find_op("_tbe::raise_late_error")


class PendingDecay(NamedTuple):
    """What gives, with a row's ``prev_iter``, the global weight decay that the row is owed."""

    learning_rate: Tensor
    step: Tensor
    weight_decay: float
    start_iter: int
    lower_bound: float


def apply_decay(
    weights: Tensor,
    prev_iter: Tensor,
    decay: PendingDecay,
    *,
    seed: Tensor | None = None,
    table: int = 0,
    ids: Tensor | None = None,
) -> None:
    """Changes rows in place to what a lookup would read, so that they are owed nothing.

    With a ``seed``, 16-bit rows are rounded stochastically, by bits that go by ``table`` and the
    rows' ``ids``. All tensors are contiguous, and on one device.
    """
    (place,) = places_in_own_tensors([[weights, prev_iter]])
    buffers = [weights, prev_iter]
    if ids is not None:
        place = place._replace(row_ids=Place(len(buffers), 0, 1))
        buffers.append(ids)
    layout = TableLayout.of([place], [0])
    _APPLY_DECAY(buffers, layout.tables, layout.row_ids, table, *decay[:2], seed, *decay[2:])


@fake_of(_APPLY_DECAY)
def _(*_: Any) -> None:
    pass


def device_view(pinned: Tensor, device: torch.device) -> Tensor:
    """A tensor of ``device`` over the same host memory, which it keeps alive."""
    view: Tensor = _DEVICE_VIEW(pinned, torch.empty(0, device=device))
    return view


def raise_late_error(tensor: Tensor) -> None:
    """Waits for the GPU, and raises if a bad batch has left its error at this tensor's address."""
    _RAISE_LATE_ERROR(tensor)
