"""The arguments that only stored tables have."""

import enum
import hashlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import _checks, _native
from .._cache import CacheOptions
from .._cache_size import MAX_SIZE, CacheSize
from .._enums import SPARSE_TYPES, as_member
from .._fbgemm_arguments import refuse_unsupported
from .._row_layout import RowLayout

Path = str | os.PathLike[str]

_DEFAULT_CACHE_BYTES = 1 << 30

# FBGEMM's, which tune its own stores and change no result. docs/migrating.md lists them.
_HINTS = {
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
_UNSUPPORTED: dict[str, Any] = {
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
}


class BackendType(enum.IntEnum):
    SSD = 0
    DRAM = 1
    # Refused when used.
    PS = 2
    DRAM_SSD = 3


def without_fbgemm_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unsupported(arguments, _UNSUPPORTED)
    return {k: v for k, v in arguments.items() if k not in _HINTS and k not in _UNSUPPORTED}


def read_cache_size(cache_bytes: Any, cache_sets: Any) -> CacheSize:
    if cache_sets is None:
        size = _DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
        return CacheSize("cache_bytes", _checks.integer(size, "cache_bytes", 0, MAX_SIZE))
    if cache_bytes is not None:
        raise ValueError("both cache_bytes and cache_sets are given; give one")
    return CacheSize("cache_sets", _checks.integer(cache_sets, "cache_sets", 0, MAX_SIZE))


def read_directory(backend_type: object, directory: Path | None) -> str | None:
    """The store's directory; none for a store in memory."""
    backend = as_member(BackendType, backend_type, "backend_type")
    if backend == BackendType.DRAM:
        if directory is not None:
            raise ValueError(
                "ssd_storage_directory is given, but backend_type DRAM keeps nothing on disk; "
                "use BackendType.SSD, or leave the directory out and save with snapshot()"
            )
        return None
    if backend != BackendType.SSD:
        raise ValueError(f"backend_type {backend.name} is not supported; allowed are SSD and DRAM")
    if isinstance(directory, str) and "," in directory:
        raise ValueError(
            f"ssd_storage_directory is {directory!r}, but a list of directories is not supported; "
            "give a name with a comma as a pathlib.Path"
        )
    return _checks.local_path(directory, "ssd_storage_directory")


class Initializer(NamedTuple):
    seed: int
    lower: float
    upper: float

    def for_tables(self, cache: CacheOptions, names: list[str] | None) -> list[_native.Initializer]:
        """A table goes by its name or, if it has none, by its position."""
        dims = [spec.dim for spec in cache.specs]
        blanks = {dim: RowLayout(dim, cache.quantities).blank() for dim in set(dims)}
        precision = SPARSE_TYPES[cache.quantities[0].dtype].value
        return [
            _native.Initializer(
                self._key(table), dim, precision, self.lower, self.upper, blanks[dim]
            )
            for table, dim in zip(names or map(str, range(len(dims))), dims, strict=True)
        ]

    def _key(self, table: str) -> int:
        return int.from_bytes(
            hashlib.sha256(f"{self.seed}/{table}".encode()).digest()[:8], "little"
        )


def read_initializer(seed: Any, lower: Any, upper: Any, dtype: torch.dtype) -> Initializer:
    largest = torch.finfo(dtype).max / 2
    is_number = hasattr(lower, "__float__") and hasattr(upper, "__float__")
    if not (is_number and -largest <= lower <= upper <= largest):
        raise ValueError(
            f"ssd_uniform_init_lower is {lower!r} and ssd_uniform_init_upper is {upper!r}; "
            f"allowed are numbers in that order, within ±{largest:g}"
        )
    seed = _checks.integer(seed, "ssd_init_seed", -(2**63), 2**64 - 1)
    return Initializer(seed, float(lower), float(upper))
