"""``EmbeddingTables``, and one optimizer for a whole model."""

from .module import EmbeddingTables
from .one_optimizer import optimizer

__all__ = ["EmbeddingTables", "optimizer"]
