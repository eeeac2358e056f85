"""Runs TorchRec's sharded collections on these kernels. docs/torchrec.md describes it.

TorchRec itself is imported by ``install()``, not before.
"""

from typing import Any

__all__ = ["install", "uninstall"]

# The adapter relies on TorchRec's internals, which any other release may change.
_KNOWN_SERIES = "1.9"

_originals: list[tuple[object, str, Any]] = []


def install() -> None:
    """From now on, TorchRec builds its fused tables from our module, not from FBGEMM's.

    Call it on every rank, before ``DistributedModelParallel``. A second call does nothing.

    Example:
        >>> import torch_tbe.torchrec
        >>> torch_tbe.torchrec.install()
        >>> torch_tbe.torchrec.uninstall()
    """
    if _originals:
        return
    _require_known_torchrec()
    from ._replacements import REPLACEMENTS

    for owner, name, replacement in REPLACEMENTS:
        _originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)


def uninstall() -> None:
    """Undoes ``install()``. Models that exist already keep the kernels that they have.

    Example:
        >>> import torch_tbe.torchrec
        >>> torch_tbe.torchrec.uninstall()  # does nothing here, since nothing is installed
    """
    while _originals:
        setattr(*_originals.pop())


def _require_known_torchrec() -> None:
    try:
        import torchrec
    except ImportError as error:
        raise ImportError(
            f"torch_tbe.torchrec needs TorchRec {_KNOWN_SERIES}, which did not import: {error}"
        ) from error
    version = getattr(torchrec, "__version__", "of an unknown version")
    if not version.startswith(f"{_KNOWN_SERIES}."):
        raise RuntimeError(
            f"TorchRec {version} is installed, but torch_tbe.torchrec knows only "
            f"{_KNOWN_SERIES}.x; install 'torchrec=={_KNOWN_SERIES}.*'"
        )
