"""FBGEMM's arguments that have no meaning here. docs/migrating.md lists them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple


class FbgemmArguments(NamedTuple):
    hints: frozenset[str]  # They only tune FBGEMM, and change no result.
    refused: Mapping[str, Any]  # Each names a missing feature, unless it has this default.

    def remove_from(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The other arguments. Raises if one of these asks for a feature."""
        for name, default in self.refused.items():
            value = arguments.get(name, default)
            if not _is_unset(value) and (default is None or value != default):
                raise ValueError(f"{name} is not supported; leave it at its default, {default}")
        return {k: v for k, v in arguments.items() if k not in self.hints and k not in self.refused}


OF_FORWARD = FbgemmArguments(frozenset(), {"vbe_output": None, "vbe_output_offsets": None})

OF_MAIN_MODULE = FbgemmArguments(
    frozenset(
        {
            "cache_precision",
            "cache_reserved_memory",
            "embedding_shard_info",
            "embedding_table_index_type",
            "embedding_table_offset_type",
            "enforce_hbm",
            "multipass_prefetch_config",
            "prefetch_pipeline",
            "res_params",
            "use_experimental_tbe",
            "uvm_host_mapped",
        }
    ),
    {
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
    },
)

OF_SSD_MODULE = FbgemmArguments(
    frozenset(
        {
            "bulk_init_chunk_size",
            "enable_async_update",
            "flushing_block_size",
            "gather_ssd_cache_stats",
            "l2_cache_size",
            "lazy_bulk_init_enabled",
            "prefetch_pipeline",
            "res_params",
            "ssd_block_cache_size_per_tbe",
            "ssd_cache_location",
            "ssd_compaction_trigger",
            "ssd_l0_files_per_compact",
            "ssd_max_write_buffer_num",
            "ssd_memtable_flush_offset",
            "ssd_memtable_flush_period",
            "ssd_rocksdb_shards",
            "ssd_rocksdb_write_buffer_size",
            "ssd_size_ratio",
            "tbe_unique_id",
            "uvm_host_mapped",
        }
    ),
    {
        "counter_based_regularization": None,
        "cowclip_regularization": None,
        "enable_raw_embedding_streaming": False,
        "kv_zch_params": None,
        "pg": None,
        "ps_client_thread_num": None,
        "ps_hosts": None,
        "ps_max_key_per_request": None,
        "ps_max_local_index_length": None,
        "ssd_rate_limit_mbps": 0,
        "stats_reporter_config": None,
        "use_passed_in_path": True,
        "use_rowwise_bias_correction": False,
    },
)


def _is_unset(value: Any) -> bool:
    """None, or one of FBGEMM's configuration objects that has all its defaults."""
    if not dataclasses.is_dataclass(value):
        return value is None
    return all(
        getattr(value, field.name)
        == (field.default_factory() if callable(field.default_factory) else field.default)
        for field in dataclasses.fields(value)
    )
