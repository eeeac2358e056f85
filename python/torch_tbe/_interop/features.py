"""Reads a dict of features, in the forms that data loaders give, as one batch of summed bags.

A feature that is not pooled has a bag for each id, and a mean is a weighted sum. So one lookup
serves any mix of features, and their gradients join in one update.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._config.enums import PoolingMode
from .._config.ids import tensor_of
from .._config.table import Feature
from .._ops import Batch
from .._ops import features as op
from .._torch_internals import jagged_parts
from .jagged import is_keyed_jagged
from .pack_bags import as_ids

AFTER_FIRST_FAULT = (
    ". Bad indices read and train row 0, and bad offsets are clamped; further cases are only "
    "counted, in bounds_check_warning."
)

_MEAN, _NONE = PoolingMode.MEAN, PoolingMode.NONE
_NATIVE_INTEGERS = torch.int64, torch.int32


class Ids(NamedTuple):
    """What was given for one feature. With ``offsets``, the other two are flat."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None

    def bag_shape(self, pooling: PoolingMode) -> Sequence[int]:
        """That of the output, less the dim. Pooling takes the last axis, except of a vector."""
        if pooling is _NONE:
            return self.ids.shape
        if self.offsets is not None:
            return [self.offsets.numel() - 1]
        shape = [*self.ids.shape]
        return shape if len(shape) < 2 else shape[:-1]

    def as_output(self, feature: Feature, rows: Tensor) -> Tensor:
        """``rows`` has the feature's bags, in any shape."""
        output = rows.view(*self.bag_shape(feature.pooling), feature.table.dim)
        if self.offsets is None or feature.pooling is not _NONE:
            return output
        return torch.nested.nested_tensor_from_jagged(output, self.offsets)


Features = list[tuple[Feature, Ids]]


class Packed(NamedTuple):
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    bags: list[int]  # of each feature


def read_features(
    features: Any, weights: Any, known: Mapping[str, Any], device: torch.device
) -> dict[str, Ids]:
    """``known`` has the keys that are allowed. Lists and arrays become tensors on ``device``."""
    if is_keyed_jagged(features):
        if features.inverse_indices_or_none() is not None:
            raise ValueError("inverse_indices is not supported where features go by name")
        features = features.to_dict()
    if not isinstance(features, Mapping):
        raise TypeError(f"features is a {type(features).__name__}; it must be a dict by name")
    result = {}
    for key, value in features.items():
        if key not in known:
            raise ValueError(f"no table has a feature {key!r}; the features are {list(known)}")
        is_plain = type(value) is Tensor and value.dtype in _NATIVE_INTEGERS and not value.is_nested
        result[key] = Ids(value) if is_plain else _read_ids(f"feature {key!r}", value, device)
    if weights is None:
        return result
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a dict by feature")
    for key, value in weights.items():
        if key not in result:
            raise ValueError(f"weights has {key!r}, but the batch has only {list(result)}")
        result[key] = _with_weights(f"the weights of {key!r}", result[key], value, device)
    return result


def _read_ids(name: str, value: Any, device: torch.device) -> Ids:
    ids, offsets, weights = _as_tensors(name, value, device)
    return Ids(ids if ids.dtype in _NATIVE_INTEGERS else as_ids(name, ids), offsets, weights)


def _with_weights(name: str, ids: Ids, value: Any, device: torch.device) -> Ids:
    if ids.weights is not None:
        raise ValueError(f"{name} are given twice: in weights, and in its jagged tensor")
    weights, offsets, _ = _as_tensors(name, value, device, are_weights=True)
    if offsets is None and ids.offsets is not None and weights.dim() == 2:  # bags of one length
        offsets = torch.arange(len(weights) + 1, device=ids.offsets.device) * weights.shape[1]
        weights = weights.flatten()
    is_flat = offsets is None and weights.shape == (ids.ids.numel(),)
    if not (is_flat or weights.shape == ids.ids.shape):
        raise ValueError(
            f"{name} have shape {list(weights.shape)}, but its ids {list(ids.ids.shape)}"
        )
    if offsets is not None and offsets is not ids.offsets and _differ(offsets, ids.offsets):
        raise ValueError(f"{name} are cut into other bags than its ids")
    return ids._replace(weights=weights)


def _differ(offsets: Tensor, others: Tensor | None) -> bool:
    """Their values are compared only where that needs no wait."""
    if others is None or offsets.shape != others.shape:
        return True
    can_read = offsets.is_cpu and others.is_cpu and not torch.compiler.is_compiling()
    return can_read and bool((offsets != others).any())


def _as_tensors(name: str, value: Any, device: torch.device, are_weights: bool = False) -> Ids:
    if isinstance(value, Tensor):
        if (parts := jagged_parts(value)) is not None:
            return Ids(*parts)
        if not value.is_nested:
            if value.layout != torch.strided:
                raise ValueError(f"{name} is {value.layout}; it must be dense or nested")
            return Ids(value)
        if value.dim() != 2:
            raise ValueError(f"{name} is nested with {value.dim()} dimensions; allowed are 2")
        return (_join_tensors if value.requires_grad else _from_bags)(name, value.unbind(), device)
    if hasattr(value, "weights_or_none") and not is_keyed_jagged(value):  # TorchRec's JaggedTensor
        return Ids(value.values(), value.offsets(), value.weights_or_none())
    if isinstance(value, Sequence) and not isinstance(value, str):
        if are_weights and _needs_gradient(value):
            return _join_tensors(name, value, device)
        bags = [each.tolist() if hasattr(each, "tolist") else each for each in value]
        lengths = {len(bag) if isinstance(bag, Sequence) else None for bag in bags}
        if len(lengths) > 1:
            return _from_bags(name, bags, device)
        value = bags
    return Ids(_tensor(name, value, device))


def _from_bags(name: str, bags: Sequence[Any], device: torch.device) -> Ids:
    plain = [bag.tolist() if isinstance(bag, Tensor) else bag for bag in bags]
    lists = [bag if isinstance(bag, Sequence) else [bag] for bag in plain]
    values = _tensor(name, list(itertools.chain.from_iterable(lists)), device)
    if values.dim() != 1:
        raise ValueError(f"{name} is nested too deeply; bags of unequal length must be flat lists")
    return Ids(values, _tensor(name, [*itertools.accumulate(map(len, lists), initial=0)], device))


def _needs_gradient(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_needs_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad


def _join_tensors(name: str, bags: Sequence[Any], device: torch.device) -> Ids:
    """Keeps their gradient, which a list of numbers would lose."""

    def as_tensor(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(device)
        if _needs_gradient(value):
            return _join_tensors(name, value, device).ids
        return _tensor(name, value, device)

    parts = list(map(as_tensor, bags))
    if len({part.shape for part in parts}) == 1:
        return Ids(torch.stack(parts))
    if any(part.dim() > 1 for part in parts):
        raise ValueError(f"{name} is nested too deeply; bags of unequal length must be flat lists")
    offsets = [*itertools.accumulate(map(Tensor.numel, parts), initial=0)]
    return Ids(torch.cat([part.flatten() for part in parts]), _tensor(name, offsets, device))


def _tensor(name: str, value: Any, device: torch.device) -> Tensor:
    try:
        return tensor_of(value, device)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"{name} is a {type(value).__name__} that makes no tensor of numbers: {error}"
        ) from None


def pack(features: Sequence[tuple[Feature, Ids]], weighs_all_means: bool = True) -> Packed:
    """Unless ``weighs_all_means``, a mean without padding is left for the caller to divide."""
    tensors, bags, padding, flags = [], [], [], []
    has_means = is_weighted = False
    for (_, _, table, pooling), given in features:
        ids, own_offsets, own_weights = given
        tensors.append(ids)
        bags.append(math.prod(given.bag_shape(pooling)))
        padding.append(table.padding_idx or 0)
        flags.append(0 if table.padding_idx is None else op.HAS_PADDING)
        if own_offsets is not None and pooling is not _NONE:
            tensors.append(own_offsets)
            flags[-1] += op.HAS_OFFSETS
        if pooling is _MEAN and (weighs_all_means or table.padding_idx is not None):
            has_means = True
            flags[-1] += op.IS_MEAN
        is_weighted = is_weighted or own_weights is not None
    indices, offsets, scales = op.pack_features(tensors, bags=bags, padding=padding, flags=flags)
    weights = scales if has_means else None
    if is_weighted:
        own = torch.cat([_flat_weights(given) for _, given in features])
        weights = own if weights is None else own * weights
    return Packed(indices, offsets, weights, bags)


def _flat_weights(given: Ids) -> Tensor:
    if given.weights is None:
        return given.ids.new_ones(given.ids.numel(), dtype=torch.float32)
    return given.weights.flatten().float()


def has_one_batch_size(features: Features) -> bool:
    """Whether their outputs are matrices with equally many rows."""
    first = None
    for feature, ids in features:
        shape = ids.bag_shape(feature.pooling)
        is_nested = ids.offsets is not None and feature.pooling is _NONE
        if len(shape) != 1 or is_nested or (first is not None and shape[0] != first):
            return False
        first = shape[0]
    return True


def as_matrix_batch(features: Features, total_dim: int) -> Batch:
    """For all features of a lookup, if they have one batch size. Their outputs lie side by side."""
    packed = pack(features)
    return Batch(*packed[:3], [], output_shape=[packed.bags[0], total_dim])


def as_flat_batch(features: Features, positions: Mapping[str, int], count: int) -> Batch:
    """For some of the ``count`` features of a lookup. Their outputs follow each other."""
    packed, sizes, elements = pack(features), [0] * count, 0
    for (feature, _), bags in zip(features, packed.bags, strict=True):
        sizes[positions[feature.name]] = bags
        elements += bags * feature.table.dim
    return Batch(*packed[:3], sizes, output_shape=[elements])


def concatenated(outputs: Mapping[str, Tensor]) -> Tensor:
    if not outputs:
        raise ValueError("concatenate=True needs at least one feature")
    first: Any = next(iter(outputs.values()))
    nested: list[Any] = [each for each in outputs.values() if each.is_nested]
    others = [each.offsets() for each in nested if each.offsets() is not nested[0].offsets()]
    if len(nested) == len(outputs) and all(torch.equal(each, first.offsets()) for each in others):
        values = torch.cat([each.values() for each in nested], -1)
        return torch.nested.nested_tensor_from_jagged(values, first.offsets())
    if any(each.shape[:-1] != first.shape[:-1] for each in outputs.values()):
        shapes = {name: list(each.shape) for name, each in outputs.items()}
        raise ValueError(f"concatenate=True needs outputs that differ only in dim, not {shapes}")
    return torch.cat(list(outputs.values()), -1)


def split_output(flat: Tensor, features: Sequence[tuple[Feature, Ids]]) -> dict[str, Tensor]:
    """Each feature's part of a flat output. Like ``nn.Embedding``'s, it may be changed in place."""
    sizes = [math.prod(ids.bag_shape(each.pooling)) * each.table.dim for each, ids in features]
    # It is unsafe only if ``flat`` itself is changed, which nobody else has.
    parts = [flat] * len(sizes) if len(sizes) < 2 else flat.unsafe_split_with_sizes(sizes)
    return {feature.name: part for (feature, _), part in zip(features, parts, strict=True)}


def name_features_in(fault: str, features: Sequence[Feature]) -> str:
    """The ops know features and tables by number only."""

    def with_names(numbers: re.Match[str]) -> str:
        name, _, table, _ = features[int(numbers[1])]
        return f"(feature {name!r}, table {table.name!r})"

    return re.sub(r"\(feature (\d+), table \d+\)", with_names, fault)


def explain_fault(features: Iterable[tuple[Feature, Ids]], device: torch.device) -> str | None:
    """What is wrong with a batch that was refused, in the caller's terms and not the ops'."""
    for feature, (ids, offsets, weights) in features:
        name, table = f"feature {feature.key!r}", feature.table
        for tensor in ids, offsets, weights:
            if tensor is not None and tensor.device != device:
                return f"{name} is on {tensor.device}, but the tables are on {device}"
        if offsets is not None:
            bounds = offsets.tolist()
            if bounds[:1] != [0] or bounds[-1] != ids.numel() or bounds != sorted(bounds):
                return f"the offsets of {name} must rise from 0 to {ids.numel()}, its number of ids"
        if table.rows is None:
            continue
        for position in ((ids < 0) | (ids.long() >= table.rows)).nonzero()[:1].tolist():
            return (
                f"id {int(ids[tuple(position)])} at position {position} of {name} is outside the "
                f"valid range [0, {table.rows}) of table {table.name!r}"
            )
    return None
