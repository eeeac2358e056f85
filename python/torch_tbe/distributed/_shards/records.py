"""Rows of SSD tables as they travel and are saved: the bytes of an id, and then its packed row."""

import torch
from torch import Tensor

from ..._storage.store import CachedStore, DraftRows

ID_BYTES = 8


def record_bytes(store: CachedStore | DraftRows, table: int) -> int:
    return ID_BYTES + store.row_bytes[table]


def read_records(store: CachedStore, table: int, ids: Tensor) -> Tensor:
    return torch.cat([ids[:, None].view(torch.uint8), store.read(table, ids)], 1)


def record_ids(records: Tensor) -> Tensor:
    ids = records.new_empty((len(records), 1), dtype=torch.int64)
    ids.view(torch.uint8).copy_(records[:, :ID_BYTES])
    return ids[:, 0]


def write_records(store: CachedStore | DraftRows, table: int, records: Tensor) -> None:
    store.write(table, record_ids(records), records[:, ID_BYTES:])
