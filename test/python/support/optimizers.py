"""Helpers for the tests of optimizer objects."""

import io

import torch

from support.harness import DEVICE
from torch_tbe import pack_bags


def rate_of_next_update(module):
    """With SGD and a gradient of ones, a row moves by the learning rate."""
    before = module.split_embedding_weights()[0][0, 0].item()
    module(*pack_bags([[0], [0]], DEVICE)).sum().backward()
    return before - module.split_embedding_weights()[0][0, 0].item()


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def dense(steps=0):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight], lr=0.1)
    for _ in range(steps):
        weight.grad = torch.arange(3.0)
        optimizer.step()
    return optimizer
