"""Inputs for a lookup, written out or drawn from torch's generator."""

from dataclasses import dataclass, fields
from itertools import accumulate, chain

import torch


@dataclass
class Batch:
    """The arguments of one forward call, on the CPU."""

    indices: torch.Tensor
    offsets: torch.Tensor
    per_sample_weights: torch.Tensor | None = None
    feature_requires_grad: torch.Tensor | None = None
    batch_size_per_feature_per_rank: list[list[int]] | None = None

    def arguments(self, device="cpu"):
        """Keyword arguments with fresh tensors; the per-sample weights ask for a gradient."""
        arguments = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, torch.Tensor):
                value = copy_with_layout(value, device).requires_grad_(value.is_floating_point())
            arguments[field.name] = value
        return arguments


def copy_with_layout(tensor, device):
    """Keeps strides and storage offset, which `Tensor.to` would tidy up."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.as_strided([count], [1], 0).to(device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def uniform(*shape):
    return torch.empty(shape).uniform_(-1, 1)


def small_integers(*shape):
    """Values whose FP32 sums are exact in any order, so that one lost term always shows."""
    return torch.randint(1, 8, shape).float()


def batch_of(bags, **arguments):
    """A batch from a feature-major list of bags, each a list of ids."""
    indices = torch.tensor(list(chain.from_iterable(bags)), dtype=torch.int64)
    offsets = torch.tensor([0, *accumulate(map(len, bags))])
    return Batch(indices, offsets, **arguments)


def random_batch(feature_rows, batch_size=5, max_length=4, weighted=False, padding=0.0):
    """Bags of 0 to `max_length` ids for features whose tables have `feature_rows` rows.

    `batch_size` is a number, or per feature a list with a number for each rank. `padding` is
    the share of ids that are -1.
    """
    variable = isinstance(batch_size, list)
    bag_counts = map(sum, batch_size) if variable else [batch_size] * len(feature_rows)
    lengths, ids = [torch.zeros(1, dtype=torch.int64)], []
    for rows, bags in zip(feature_rows, bag_counts, strict=True):
        lengths.append(torch.randint(max_length + 1 if rows else 1, [bags]))
        ids.append(torch.randint(max(rows, 1), [int(lengths[-1].sum())]))
    indices = torch.cat(ids)
    return Batch(
        indices.masked_fill(torch.rand(len(indices)) < padding, -1),
        torch.cat(lengths).cumsum(0),
        per_sample_weights=uniform(len(indices)) if weighted else None,
        batch_size_per_feature_per_rank=batch_size if variable else None,
    )
