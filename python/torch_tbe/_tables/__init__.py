"""How tables are looked up and trained, wherever their rows lie. See ``table_set.TableSet``."""
