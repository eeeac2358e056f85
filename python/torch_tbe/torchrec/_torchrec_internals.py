"""Every use of a private name of TorchRec, with the reason for it.

TorchRec has no hook for another kernel. ``install()`` refuses any release but the one that these
were checked against.
"""

from typing import Any

from torch import nn
from torchrec.distributed import batched_embedding_kernel

# It makes a fused table's parameter, which must learn to freeze that table.
NAMED_PARAMETERS = "_gen_named_parameters_by_table_fused"
named_parameters_by_table = getattr(batched_embedding_kernel, NAMED_PARAMETERS)


def lookups_of(module: nn.Module) -> list[nn.Module]:
    """A sharded collection keeps them in a plain list, where ``modules()`` does not look."""
    return getattr(module, "_lookups", [])


def kernel_of(holder: object) -> Any:
    """The tables' module inside one of TorchRec's kernels or fused optimizers, if there is one."""
    return getattr(holder, "_emb_module", None)


def reorder_features_again(collection: Any) -> None:
    """Once a plan's features were in the input's order, TorchRec would never again reorder them."""
    collection._has_features_permute = True
