"""FBGEMM's arguments for features that do not exist here. docs/migrating.md lists them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

# Each is refused unless it has its default. FBGEMM's remaining arguments only tune it.
_UNSUPPORTED: dict[str, Any] = {
    "record_cache_metrics": None,
    "gather_uvm_cache_stats": False,
    "ar_alpha": 0.0,
    "ema_beta": 0.99,
    "min_shrinkage": 0.1,
    "ensemble_mode": None,
    "emainplace_mode": None,
    "counter_based_regularization": None,
    "cowclip_regularization": None,
    "uvm_non_rowwise_momentum": False,
    "stats_reporter_config": None,
    "extra_optimizer_config": None,
    "tbe_input_multiplexer_config": None,
    "enable_raw_embedding_streaming": False,
    "is_qr_tbe": False,
    "preallocated_host_buffers": None,
    "vbe_output": None,
    "vbe_output_offsets": None,
}


def refuse_unsupported(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any] = _UNSUPPORTED
) -> None:
    for name, default in defaults.items():
        value = arguments.get(name, default)
        if not _is_unset(value) and (default is None or value != default):
            raise ValueError(f"{name} is not supported; leave it at its default, {default}")


def _is_unset(value: Any) -> bool:
    """None, or one of FBGEMM's configuration objects that has all its defaults."""
    if not dataclasses.is_dataclass(value):
        return value is None
    return all(
        getattr(value, field.name)
        == (field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(value)
    )
