"""``EmbeddingTables``, and one optimizer for a whole model."""
