"""Images as layers: one of whole tables, and above it those of changes, the newest last.

These functions serve saving and merging, and need images that have been verified. Lookups find
their rows in native code.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ._image import Image
from ._writer import Contents, image_in_memory

# A layer of changes is merged into the one below, unless that is so many times as large. Lookups
# then probe few layers, and a row is copied only a few times.
_GROWTH_OF_LAYERS = 4


def positions_in(ascending: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Which of the ids are there, and the positions of those."""
    if len(ascending) == 0:
        return torch.zeros_like(ids, dtype=torch.bool), ids[:0]
    positions = torch.searchsorted(ascending, ids).clamp_(max=len(ascending) - 1)
    is_there = ascending[positions] == ids
    return is_there, positions[is_there]


def without(ids: Tensor, ascending: Tensor) -> Tensor:
    return ids[~positions_in(ascending, ids)[0]]


def union(parts: Sequence[Tensor]) -> Tensor:
    ids: Tensor = torch.cat(list(parts)).unique()
    return ids


def find_rows(image: Image, table: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """``positions_in`` the rows of one image."""
    if (listed := image.ids(table)) is not None:
        return positions_in(listed[0], ids)
    is_there = ids < image.places[table].row_count
    return is_there, ids[is_there]


def read_rows(images: Sequence[Image], table: int, ids: Tensor) -> Tensor:
    """The newest packed row of each id that has not been deleted."""
    rows = images[0].rows(table).new_zeros(len(ids), images[0].rows(table).shape[1])
    for image in images:
        is_there, positions = find_rows(image, table, ids)
        if len(positions) == len(ids):
            rows = image.rows(table).index_select(0, positions)
        else:
            rows[is_there] = image.rows(table).index_select(0, positions)
    return rows


def contents_of(images: Sequence[Image], table: int) -> Contents:
    """The rows that a lookup finds in these layers."""
    if (first := images[0].ids(table)) is None:
        rows = images[-1].header.schema.tables[table].rows
        assert rows is not None
        return Contents(rows)
    ids = first[0]
    for changed, deleted in filter(None, (image.ids(table) for image in images[1:])):
        ids = union([without(ids, deleted), changed])
    return Contents(ids)


def with_changes(images: Sequence[Image], changes: Image) -> list[Image]:
    below, top, top_bytes = list(images), [changes], len(changes.data)
    while len(below) > 1 and len(below[-1].data) < _GROWTH_OF_LAYERS * top_bytes:
        top.insert(0, below.pop())
        top_bytes += len(top[0].data)
    if len(top) == 1:
        return [*below, changes]
    contents = [_merge(top, table, below) for table in range(len(changes.places))]
    return [*below, image_in_memory(changes.header, contents, partial(read_rows, top))]


def _merge(images: Sequence[Image], table: int, below: Sequence[Image]) -> Contents:
    """It forgets ids that were added and deleted again, or a stream would fill memory with them."""
    ids = contents_of(images, table).ids
    assert isinstance(ids, Tensor)
    deleted = without(union([each[1] for i in images if (each := i.ids(table))]), ids)
    if len(deleted) > 0:
        below[0].verify_ids(table)
        deleted = deleted[torch.stack([find_rows(i, table, deleted)[0] for i in below]).any(0)]
    return Contents(ids, deleted)
