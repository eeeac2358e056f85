"""Conversion from and to ``nn.Embedding`` and ``nn.EmbeddingBag``."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._config.enums import PoolingMode
from .._config.table import Feature, Table

_UNMATCHED = {"max_norm": None, "scale_grad_by_freq": False}


def read_modules(
    modules: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[list[Table], list[Tensor], dict[str, Any]]:
    """A table for each distinct weight, those weights, and the options that they imply."""
    if not isinstance(modules, Mapping | nn.ModuleDict) or len(modules) == 0:
        raise ValueError(f"modules is {modules!r}; it needs a dict of at least one module by name")
    sharing: dict[int, dict[str, Any]] = {}
    for name, module in modules.items():
        _require_convertible(f"module {name!r}", module)
        sharing.setdefault(id(module.weight), {})[name] = module
    tables, weights = [], []
    for own in sharing.values():
        name, first = next(iter(own.items()))
        if len({each.padding_idx for each in own.values()}) > 1:
            raise ValueError(f"the modules {list(own)} share weights, but differ in padding_idx")
        features = {key: getattr(each, "mode", "none") for key, each in own.items()}
        precision = {"weights_precision": options.get("weights_precision", first.weight.dtype)}
        rows, dim = first.weight.shape
        table = Table(name, rows, dim, features, padding_idx=first.padding_idx)
        # Rows that are added later start with the spread of these.
        bound = math.sqrt(3) * float(first.weight.detach().std(correction=0).nan_to_num(0, 0, 0))
        tables.append(
            replace(table, fused_params=precision, weight_init_min=-bound, weight_init_max=bound)
        )
        weights.append(first.weight)
    implied = {"device": {w.device for w in weights}, "output_dtype": {w.dtype for w in weights}}
    for option, found in implied.items():
        if len(found) > 1 and option not in options:
            raise ValueError(f"the modules have {sorted(map(str, found))}; choose one as {option}")
    return tables, weights, {option: found.pop() for option, found in implied.items()}


def _require_convertible(name: str, module: Any) -> None:
    kind = nn.EmbeddingBag if isinstance(module, nn.EmbeddingBag) else nn.Embedding
    if not isinstance(module, kind) or type(module).forward is not kind.forward:
        raise ValueError(
            f"{name} is a {type(module).__name__}; allowed are nn.Embedding and nn.EmbeddingBag"
        )
    for option, default in _UNMATCHED.items():
        if (value := getattr(module, option)) is not default:
            raise ValueError(f"{name} has {option}={value}, which is not supported")
    padding = module.padding_idx
    if kind is nn.Embedding and padding is not None and module.weight[padding].any():
        raise ValueError(f"{name} has values in the row of its padding_idx, which here reads zeros")


def make_modules(
    features: Sequence[Feature], weights: Mapping[str, nn.Parameter]
) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    """The features of one table share its weights."""
    modules: dict[str, nn.Embedding | nn.EmbeddingBag] = {}
    for name, _, table, pooling in features:
        weight = weights[table.name]
        options: dict[str, Any] = {"padding_idx": table.padding_idx}
        if table.padding_idx is not None:
            with torch.no_grad():
                weight[table.padding_idx] = 0
        if pooling == PoolingMode.NONE:
            modules[name] = nn.Embedding.from_pretrained(weight.detach(), **options)
        else:
            mode = pooling.name.lower()
            modules[name] = nn.EmbeddingBag.from_pretrained(weight.detach(), mode=mode, **options)
        modules[name].weight = weight
    return modules
