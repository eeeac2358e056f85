"""Tables that live in a key-value store, behind a row cache."""

from ._arguments import BackendType
from ._module import SSDTableBatchedEmbeddingBags
from ._views import RowsView

__all__ = ["BackendType", "RowsView", "SSDTableBatchedEmbeddingBags"]
