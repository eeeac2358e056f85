"""Changes to stored rows outside a training step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _checks, _native

_ELEMENTS_AT_ONCE = 1 << 22


class Decay(NamedTuple):
    """The hyper-parameters of global weight decay."""

    weight_decay: float
    start_iter: int
    lower_bound: float


def apply_pending_decay(
    weights: Tensor,
    prev_iter: Tensor,
    updates: int,
    learning_rate: float,
    rule: Decay,
    seed: int | None,
    ids: Tensor | None = None,
) -> None:
    """Gives one table's rows the global weight decay that a lookup would read them with.

    With a ``seed``, 16-bit rows are rounded stochastically, or a small decay would be lost. The
    random bits go by the rows' ``ids``, which are by default their positions.
    """
    if updates + 1 < rule.start_iter:
        return
    base = 1 - learning_rate * rule.weight_decay
    rows_at_once = max(_ELEMENTS_AT_ONCE // weights.shape[1], 1)
    for first in range(0, len(weights), rows_at_once):
        block = slice(first, first + rows_at_once)
        rows, steps = weights[block], prev_iter[block]
        is_behind = (steps > 0) & (steps < updates)
        factor = (base ** (updates - steps).double()).clamp(min=rule.lower_bound)
        decayed = rows * torch.where(is_behind, factor, 1).float()[:, None]
        if seed is not None and rows.dtype != torch.float32:
            own = torch.arange(first, first + len(rows)) if ids is None else ids[block]
            decayed = _round(decayed, rows.dtype, _draws(seed, own.to(rows.device), rows.shape[1]))
        rows.copy_(decayed)
        steps.masked_fill_(is_behind, updates)


def _draws(seed: int, ids: Tensor, dim: int) -> Tensor:
    """A number in [0, 1) for each element of the rows, a function of seed, id and column."""

    def scramble(bits: Tensor) -> Tensor:
        for multiplier in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
            bits = (bits ^ (bits >> 32 & 0xFFFFFFFF)) * multiplier
        return bits

    bits = scramble(scramble(ids ^ seed)[:, None] + torch.arange(dim, device=ids.device))
    return (bits >> 40 & 0xFFFFFF) / 2**24


def _round(values: Tensor, dtype: torch.dtype, draws: Tensor) -> Tensor:
    """To one of each value's two neighbours in ``dtype``, so that the mean is the value."""
    nearest = values.to(dtype)
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    return torch.where(draws < error / (other.float() - nearest), other, nearest)


def _require_integers(values: Tensor, name: str) -> None:
    _checks.dense_tensor(values, name)
    if values.dim() != 1 or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be a 1-D tensor of int32 or int64")
    _checks.integer(len(values), f"the length of {name}", 0, _native.MAX_IDS)


def pruned_rows(
    indices: Tensor,
    offsets: Tensor,
    features: Tensor,
    groups: Tensor,
    feature_table_map: Sequence[int],
    table_rows: Sequence[int],
) -> Iterator[tuple[int, Tensor]]:
    """The tables and rows that the arguments of ``reset_embedding_weight_momentum`` name."""
    _require_integers(indices, "pruned_indices")
    _require_integers(offsets, "pruned_indices_offsets")
    _require_integers(features, "logical_table_ids")
    _require_integers(groups, "buffer_ids")
    if features.shape != groups.shape:
        raise ValueError("logical_table_ids and buffer_ids must be of the same length")
    bounds = offsets.tolist()
    for i, (feature, group) in enumerate(zip(features.tolist(), groups.tolist(), strict=True)):
        _checks.integer(feature, f"logical_table_ids[{i}]", 0, len(feature_table_map) - 1)
        _checks.integer(group, f"buffer_ids[{i}]", 0, len(bounds) - 2)
        begin = _checks.integer(bounds[group], f"pruned_indices_offsets[{group}]", 0, len(indices))
        name = f"pruned_indices_offsets[{group + 1}]"
        rows = indices[begin : _checks.integer(bounds[group + 1], name, begin, len(indices))]
        table = feature_table_map[feature]
        for position in ((rows < 0) | (rows >= table_rows[table])).nonzero()[:1, 0].tolist():
            name = f"pruned_indices[{begin + position}], for table {table},"
            _checks.integer(int(rows[position]), name, 0, table_rows[table] - 1)
        yield table, rows
