"""Tables in a key-value store, behind a row cache. docs/large-tables.md describes them."""

from .._config.enums import BackendType
from .._modules.ssd import SSDTableBatchedEmbeddingBags
from .._storage.rows_view import RowsView

__all__ = ["BackendType", "RowsView", "SSDTableBatchedEmbeddingBags"]
