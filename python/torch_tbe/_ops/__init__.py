"""One typed function for each native op, and the description of tables that they take."""

from .batch import Batch, RowGradients, split_by_feature
from .layout import Place, TableLayout, TablePlace, places_in_flat_buffers, places_in_own_tensors
from .library import build_info, emulates_cuda, runs_cuda_source
from .memory import allocate, is_real, prefer_huge_pages
from .repair import RepairedBatch, repair_batch
from .rows import PendingDecay, apply_decay, device_view, raise_late_error
from .step import (
    lookup,
    lookup_and_group,
    lookup_packed,
    per_sample_weights_gradient,
    row_gradients,
    row_gradients_of_size,
    sparse_gradient,
    update,
)

__all__ = [
    "Batch",
    "PendingDecay",
    "Place",
    "RepairedBatch",
    "RowGradients",
    "TableLayout",
    "TablePlace",
    "allocate",
    "apply_decay",
    "build_info",
    "device_view",
    "emulates_cuda",
    "is_real",
    "lookup",
    "lookup_and_group",
    "lookup_packed",
    "per_sample_weights_gradient",
    "places_in_flat_buffers",
    "places_in_own_tensors",
    "prefer_huge_pages",
    "raise_late_error",
    "repair_batch",
    "row_gradients",
    "row_gradients_of_size",
    "runs_cuda_source",
    "sparse_gradient",
    "split_by_feature",
    "update",
]
