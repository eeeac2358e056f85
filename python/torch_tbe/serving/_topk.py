"""Retrieval by dot product. Only a small piece of the table is ever in FP32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _ops
from .._config.enums import BoundsCheckMode, PoolingMode
from .._config.ids import ids_of, keys_of
from ._image import HOST, Place
from ._layers import positions_in, union
from ._snapshot import Snapshot
from ._writer import Contents

_PIECE_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}  # On the CPU, a piece stays in the cache.
_QUERIES_AT_ONCE = 256  # which bounds the memory of their scores


def find_best(snapshot: Snapshot, table: int, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``queries`` is an FP32 matrix. Returns the scores and the ids."""
    groups = queries.split(_QUERIES_AT_ONCE)
    best = [_Best(len(group), k, queries) for group in groups]
    for ids, rows in _pieces(snapshot, table):
        for group, own in zip(groups, best, strict=True):
            own.add(group @ rows.T, ids)
    scores, ids = map(torch.cat, zip(*(each.reduce() for each in best), strict=True))
    return scores, ids_of(ids)


class _Best:
    """The best scores so far of some queries, and their ids."""

    def __init__(self, queries: int, k: int, like: Tensor) -> None:
        self._k, self._columns = k, 0
        self._scores = [like.new_empty(queries, 0)]
        self._ids = [like.new_empty(queries, 0, dtype=torch.int64)]

    def add(self, scores: Tensor, ids: Tensor) -> None:
        scores, positions = scores.topk(min(self._k, len(ids)), sorted=False)
        self._scores.append(scores)
        self._ids.append(ids[positions])
        self._columns += scores.shape[1]
        if self._columns > 2 * self._k + 1024:  # so that a large k is not sorted for each piece
            self.reduce()

    def reduce(self) -> tuple[Tensor, Tensor]:
        self._columns = min(self._k, self._columns)
        scores, positions = torch.cat(self._scores, 1).topk(self._columns)
        self._scores, self._ids = [scores], [torch.cat(self._ids, 1).gather(1, positions)]
        return scores, self._ids[0]


def _pieces(snapshot: Snapshot, table: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The ids and the FP32 rows of all but the padding. Each layer is read as a plain array."""
    snapshot.verify()
    snapshot.keep_for_stream()
    served, device = snapshot.schema.tables[table], snapshot.device
    padding = [] if served.padding_idx is None else [served.padding_idx]
    hidden = keys_of(torch.tensor(padding, dtype=torch.int64, device=HOST))
    only_table = torch.zeros(1, dtype=torch.int64, device=HOST)
    for image, buffer in reversed(list(zip(snapshot.images, snapshot.buffers, strict=True))):
        (offset, count, *_), listed = image.places[table], image.ids(table)
        array = served._replace(rows=count, first_rows=None)
        columns = torch.tensor([[*array.columns(), *Place(offset, count)]], device=HOST)
        for positions in Contents(count).pieces(served.dim, _PIECE_BYTES[device.type]):
            ids = positions if listed is None else listed[0][positions]
            if len(hidden) > 0 or len(snapshot.images) > 1:
                is_shown = ~positions_in(hidden, ids)[0]
                if served.rows is not None:  # A table shrinks if its growth is rolled back.
                    is_shown &= ids < served.rows
                ids, positions = ids[is_shown], positions[is_shown]
            offsets = torch.tensor([0, len(ids)], device=device)
            shape = [len(ids), served.dim]
            rows = _ops.lookup_packed(
                [buffer],
                _ops.TableLayout(columns, only_table),
                _ops.Batch(positions.to(device), offsets, None, [], PoolingMode.NONE.value, shape),
                output_dtype=torch.float32,
                bounds_check_mode=BoundsCheckMode.IGNORE.value,
            )
            yield ids.to(device), rows
        if listed is not None and image is not snapshot.images[0]:
            hidden = union([hidden, *listed])
