"""Tables for inference: quantised, mapped from a file, and kept up to date by the trainer."""

from ._calls import load
from ._module import ServedTables, TopK
from ._versions import Version

__all__ = ["ServedTables", "TopK", "Version", "load"]
