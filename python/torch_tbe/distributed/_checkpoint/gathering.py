"""Brings the rows of a sharded state dict to one rank, for tools that save only that rank's."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._values import ShardedValues

_Dict = TypeVar("_Dict")


def gather_state_dict(state_dict: _Dict) -> _Dict:
    """A copy that has, on rank 0, whole tables as plain tensors. All ranks call it alike.

    The other ranks get their own parts back. Rank 0 needs room for the tables on the host.

    Args:
        state_dict: Of a model or an optimizer with sharded tables, or a dict that holds several.

    Example:
        >>> from torch_tbe import EmbeddingTables, Table
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, gather_state_dict
        >>> tables = [Table("user", 1000, 16)]
        >>> whole = gather_state_dict(ShardedEmbeddingBags(tables).state_dict())
        >>> EmbeddingTables(tables).load_state_dict(whole)
        <All keys matched successfully>
    """
    done: dict[object, Tensor] = {}  # a module and its optimizer list the same states

    def gathered(value: Any) -> Any:
        if isinstance(value, ShardedValues) and value.shards is not None:
            if value.origin not in done:
                done[value.origin] = _whole(value)
            return done[value.origin]
        if not isinstance(value, MutableMapping | list):
            return value
        result = copy.copy(value)
        for key in range(len(value)) if isinstance(value, list) else value:
            if (new := gathered(value[key])) is not value[key]:
                result[key] = new
        return result

    copied: _Dict = gathered(state_dict)
    return copied


def _whole(entry: ShardedValues) -> Tensor:
    ranks = entry.shards.ranks
    places = ranks.gather_values([entry.corner, list(entry.local.shape)])
    with ranks.together():
        is_first = ranks.rank == 0
        whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu") if is_first else entry
    for sender, (corner, shape) in enumerate(places):
        if places.index([corner, shape]) < sender:  # a replica
            continue
        size = entry.rows_per_chunk(shape)
        for first in range(0, shape[0], size):
            piece = [min(size, shape[0] - first), *shape[1:]]
            sent, received = [0] * ranks.size, [0] * ranks.size
            sent[0] = torch.Size(piece).numel() * (ranks.rank == sender)
            received[sender] = torch.Size(piece).numel() * is_first
            own = entry.local[first : first + size].reshape(-1)[: sent[0]]
            values = ranks.exchange(own, sent, received)
            if is_first:
                starts = [corner[0] + first, *corner[1:]]
                box = tuple(slice(at, at + n) for at, n in zip(starts, piece, strict=True))
                whole[box] = values.view(piece)
    return whole


class _GatheringHook:
    """A ``LightningModule``'s ``on_save_checkpoint``, which all ranks call before rank 0 saves."""

    def __init__(self, own: Callable[[dict[str, Any]], None]) -> None:
        self._own = own

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        saved = {k: v for k, v in checkpoint.items() if k in ("state_dict", "optimizer_states")}
        checkpoint.update(gather_state_dict(saved))
        self._own(checkpoint)


def gather_for_lightning(model: nn.Module) -> None:
    """Lightning would keep rank 0's shards alone. Any other model stays as it is."""
    hook = getattr(model, "on_save_checkpoint", None)
    if callable(hook) and not isinstance(hook, _GatheringHook):
        vars(model)["on_save_checkpoint"] = _GatheringHook(hook)
