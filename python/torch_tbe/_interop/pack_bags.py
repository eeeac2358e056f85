"""Builds ``indices`` and ``offsets`` from what a data loader has at hand."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._config.ids import tensor_of

Bags = Tensor | Sequence[Sequence[int] | Tensor | int]


def pack_bags(
    features: Sequence[Bags],
    device: torch.device | str | None = None,
    *,
    variable_batch_size: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the int64 ``indices`` and ``offsets`` of a batch that is given feature by feature.

    Args:
        features: For each feature, a tensor of single ids, a matrix with a row for each bag, or a
            list with an id, or a list or tensor of ids, for each bag. In a row or a bag's list,
            -1 fills up a short bag and is dropped, so that it does not count in a mean.
        device: Where the results lie. By default, where the given tensors do.
        variable_batch_size: Allows the features to differ in their number of bags.

    Shape:
        - A feature: ``[bags]`` or ``[bags, length]``.
        - ``indices``: ``[ids]``, feature after feature and bag after bag.
        - ``offsets``: ``[features * bags + 1]``.

    Example:
        >>> from torch_tbe import pack_bags
        >>> users, histories = [7, 42], [[3, 11, 5], [8]]
        >>> pack_bags([users, histories])
        (tensor([ 7, 42,  3, 11,  5,  8]), tensor([0, 1, 2, 5, 6]))
    """
    if len(features) == 0:
        raise ValueError("features is empty; it needs the bags of at least one feature")
    parts = [_ids_and_lengths(f"feature {f}", bags) for f, bags in enumerate(features)]
    sizes = [len(lengths) for _, lengths in parts]
    if min(sizes) != max(sizes) and not variable_batch_size:
        # The lookup could not tell, and would give bags to the wrong features.
        raise ValueError(f"the features have {sizes} bags, but variable_batch_size is not set")
    if device is None:
        device = next((ids.device for ids, _ in parts if not ids.is_cpu), "cpu")
    indices = torch.cat([ids.to(device) for ids, _ in parts])
    lengths = torch.cat([indices.new_zeros(1), *(lengths.to(device) for _, lengths in parts)])
    return indices, lengths.cumsum(0)


def _ids_and_lengths(name: str, bags: Bags) -> tuple[Tensor, Tensor]:
    if isinstance(bags, Tensor) or getattr(bags, "ndim", None) == 2:  # or a NumPy matrix
        ids = as_ids(name, bags if isinstance(bags, Tensor) else torch.tensor(bags, device="cpu"))
        if ids.dim() == 1:
            return ids, torch.ones_like(ids)
        if ids.dim() == 2:
            return ids[ids != -1], (ids != -1).sum(1)
        raise ValueError(f"{name} has shape {list(ids.shape)}; allowed are 1 and 2 dimensions")
    plain = [bag.tolist() if hasattr(bag, "tolist") else bag for bag in bags]
    lists = [bag if isinstance(bag, Sequence) else [bag] for bag in plain]
    try:
        ids = tensor_of(list(itertools.chain.from_iterable(lists)), "cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} has a bag that is no flat list of integers") from error
    if ids.dim() != 1:
        raise ValueError(f"{name} is nested too deeply; each bag must be a flat list of ids")
    lengths = torch.tensor([len(bag) for bag in lists], dtype=torch.int64, device="cpu")
    ids = as_ids(name, ids)
    if not (ids == -1).any():
        return ids, lengths
    is_list = torch.tensor([isinstance(bag, Sequence) for bag in plain], device="cpu")
    bags_of_ids = torch.repeat_interleave(lengths)
    stays = (ids != -1) | ~is_list[bags_of_ids]
    return ids[stays], bags_of_ids[stays].bincount(minlength=len(lengths))


def as_ids(name: str, ids: Tensor) -> Tensor:
    """As int64. An empty tensor may have any type, since an empty list makes one of floats."""
    if ids.numel() > 0 and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise ValueError(f"{name} has ids of type {ids.dtype}; they must be integers")
    return ids.to(torch.int64)
