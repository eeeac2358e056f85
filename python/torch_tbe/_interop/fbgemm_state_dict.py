"""Reads a state dict that FBGEMM's module saved."""

from .._config import checks
from .._config.entries import Entries
from .._config.optimizer import MAX_STEP
from .._storage.clock import Progress
from .saved_buffers import (
    Expectation,
    Saved,
    read_location,
    refuse_further_states,
    require_shapes,
    table_views,
)


def read_fbgemm(entries: Entries, module: Expectation) -> Saved:
    """FBGEMM describes tables per feature, and saves neither learning rate nor seed."""
    features = list(module.options.feature_table_map)
    first_features = {table: feature for feature, table in reversed(list(enumerate(features)))}
    if len(first_features) < len(module.specs):
        raise ValueError("FBGEMM's state dict has only tables that a feature uses")

    def per_table(key: str) -> list[int]:
        values = entries.integers(key, [len(features)])
        for feature, table in enumerate(features):
            if values[feature] != values[first_features[table]]:
                raise ValueError(f"the state dict's features do not share {module.labels[table]}")
        return [values[first_features[table]] for table in range(len(module.specs))]

    require_shapes(
        list(zip(per_table("rows_per_table"), per_table("feature_dims"), strict=True)), module
    )
    views = {}
    for quantity in module.options.quantities:
        locations = [read_location(value) for value in per_table(f"{quantity.name}_placements")]
        offsets = per_table(f"{quantity.name}_offsets")
        views[quantity] = table_views(entries, module, quantity, locations, offsets)
    refuse_further_states(entries, module, "_placements")
    step = checks.integer(entries.scalar("iter"), "iter", 0, MAX_STEP) if "iter" in entries else 0
    return Saved(views, Progress(step, None, None, None), [])
