"""Conversion from and to ``torch.nn.EmbeddingBag``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._config.enums import PoolingMode

_MODES = {"sum": PoolingMode.SUM, "mean": PoolingMode.MEAN}
_UNMATCHED = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}


def read_bags(bags: Sequence[nn.EmbeddingBag]) -> tuple[list[Tensor], dict[str, Any]]:
    """The distinct weights, and the arguments of a module with a feature for each bag."""
    if len(bags) == 0:
        raise ValueError("bags is empty; it needs at least one nn.EmbeddingBag")
    for position, bag in enumerate(bags):
        _require_convertible(f"bags[{position}]", bag, bags[0])
    weights: list[Tensor] = list({id(bag.weight): bag.weight for bag in bags}.values())
    tables = {id(weight): table for table, weight in enumerate(weights)}
    return weights, {
        "embedding_specs": [tuple(weight.shape) for weight in weights],
        "feature_table_map": [tables[id(bag.weight)] for bag in bags],
        "pooling_mode": _MODES[bags[0].mode],
        "weights_precision": weights[0].dtype,
        "output_dtype": weights[0].dtype,
        "device": weights[0].device,
    }


def _require_convertible(name: str, bag: nn.EmbeddingBag, first: nn.EmbeddingBag) -> None:
    if not isinstance(bag, nn.EmbeddingBag):
        raise ValueError(f"{name} is a {type(bag).__name__}, not an nn.EmbeddingBag")
    for option, default in _UNMATCHED.items():
        if getattr(bag, option) is not default:
            raise ValueError(f"{name} has {option}={getattr(bag, option)}, which is not supported")
    if bag.mode not in _MODES:
        raise ValueError(f'{name} has mode="{bag.mode}"; allowed are "sum" and "mean"')
    for option, own, wanted in [
        ("mode", bag.mode, first.mode),
        ("dtype", bag.weight.dtype, first.weight.dtype),
        ("device", bag.weight.device, first.weight.device),
    ]:
        if own != wanted:
            raise ValueError(f"{name} has {option} {own}, but bags[0] has {wanted}; all must agree")


def make_bags(
    weights: Sequence[Tensor], feature_table_map: Sequence[int], pooling_mode: PoolingMode
) -> nn.ModuleList:
    """A frozen bag for each feature, over the given weights themselves."""
    if pooling_mode == PoolingMode.NONE:
        raise ValueError("nn.EmbeddingBag cannot match pooling_mode NONE; allowed are SUM and MEAN")
    mode = pooling_mode.name.lower()
    bags = [nn.EmbeddingBag.from_pretrained(weight, mode=mode) for weight in weights]
    return nn.ModuleList(bags[table] for table in feature_table_map)
