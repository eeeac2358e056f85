"""Valid configurations and batches, drawn at random."""

import random

import torch

from support.batches import random_batch
from torch_tbe._config.optim_type import rule_of

FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def chance(probability):
    return random.random() < probability


def table_shapes(equal_dims):
    """`(rows, dim)` of some tables, and the table of each feature."""
    dims = [random.choice([1, 2, 3, 4, 8, 9, 16, 31, 33, 70]) for _ in range(random.randint(1, 3))]
    shapes = [(random.choice([0, 1, 2, 9, 40, 300]), dims[0] if equal_dims else d) for d in dims]
    return shapes, random.choices(range(len(shapes)), k=random.randint(1, 4))


def decay_mode(optimizer):
    return random.choice(rule_of(optimizer).decay_modes)


def batch(feature_rows, pooled, most_bags=4):
    sizes = random.randint(0, most_bags)
    if pooled and chance(0.25):
        ranks = random.randint(1, 3)
        sizes = [[random.randint(0, most_bags // 2) for _ in range(ranks)] for _ in feature_rows]
    result = random_batch(feature_rows, sizes, 3, pooled and chance(0.4), padding=0.1)
    result.indices = result.indices.to(random.choice([torch.int32, torch.int64]))
    result.offsets = result.offsets.to(random.choice([torch.int32, torch.int64]))
    if result.per_sample_weights is not None:
        result.per_sample_weights = result.per_sample_weights.to(random.choice(FLOAT_DTYPES))
        if chance(0.3):
            result.feature_requires_grad = torch.rand(len(feature_rows)) < 0.5
    return result
