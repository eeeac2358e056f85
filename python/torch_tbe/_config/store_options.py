"""The arguments that only stored tables have."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from . import checks
from .cache_size import MAX_SIZE, CacheSize
from .enums import BackendType, CacheAlgorithm, as_member
from .options import keyword_names

Path = str | os.PathLike[str]

_DEFAULT_CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class StoreOptions:
    directory: str | None  # None for a store in memory
    cache_size: CacheSize
    cache_algorithm: CacheAlgorithm
    init_lower: float
    init_upper: float
    init_seed: int | None
    needs_cache: bool  # If not, a CPU works on the rows where they lie.


def read_store_options(
    weights_dtype: torch.dtype,
    /,
    *,
    ssd_storage_directory: Path | None = None,
    backend_type: object = BackendType.SSD,
    cache_bytes: int | None = None,
    cache_sets: int | None = None,
    cache_algorithm: object = CacheAlgorithm.LRU,
    ssd_uniform_init_lower: Any = -0.01,
    ssd_uniform_init_upper: Any = 0.01,
    ssd_init_seed: int | None = None,
    **unknown: object,
) -> StoreOptions:
    for name in unknown:
        known = ", ".join(keyword_names(read_store_options))
        raise ValueError(f"unknown option {name!r}; known for stored tables are {known}")
    if ssd_init_seed is not None:
        ssd_init_seed = checks.integer(ssd_init_seed, "ssd_init_seed", -(2**63), 2**64 - 1)
    directory = _read_directory(backend_type, ssd_storage_directory)
    algorithm = as_member(CacheAlgorithm, cache_algorithm, "cache_algorithm")
    asks_for_cache = not (cache_bytes is cache_sets is None and algorithm == CacheAlgorithm.LRU)
    return StoreOptions(
        directory,
        _read_cache_size(cache_bytes, cache_sets),
        algorithm,
        *_read_range(ssd_uniform_init_lower, ssd_uniform_init_upper, weights_dtype),
        ssd_init_seed,
        directory is not None or asks_for_cache,
    )


def _read_cache_size(cache_bytes: Any, cache_sets: Any) -> CacheSize:
    if cache_sets is None:
        size = _DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
        return CacheSize("cache_bytes", checks.integer(size, "cache_bytes", 0, MAX_SIZE))
    if cache_bytes is not None:
        raise ValueError("both cache_bytes and cache_sets are given; give one")
    return CacheSize("cache_sets", checks.integer(cache_sets, "cache_sets", 0, MAX_SIZE))


def _read_directory(backend_type: object, directory: Path | None) -> str | None:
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
    return checks.local_path(directory, "ssd_storage_directory")


def _read_range(lower: Any, upper: Any, dtype: torch.dtype) -> tuple[float, float]:
    largest = torch.finfo(dtype).max / 2
    is_number = hasattr(lower, "__float__") and hasattr(upper, "__float__")
    if not (is_number and -largest <= lower <= upper <= largest):
        raise ValueError(
            f"ssd_uniform_init_lower is {lower!r} and ssd_uniform_init_upper is {upper!r}; "
            f"allowed are numbers in that order, within ±{largest:g}"
        )
    return float(lower), float(upper)
