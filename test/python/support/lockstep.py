"""For tests that reach one result in two ways: equal modules, and steps to give to both."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from support.batches import random_batch
from support.harness import assert_same_bits, make_module, run_step, snapshot
from torch_tbe import OptimType, WeightDecayMode

TABLES = [(12, 6), (7, 4)]
ROWS = [rows for rows, _ in TABLES]
GLOBAL_DECAY = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
ADAM_WITH_DECAY = {"optimizer": OptimType.PARTIAL_ROWWISE_ADAM, **GLOBAL_DECAY}


def twins(tables=TABLES, count=2, **options):
    """Modules with the same weights and seed."""
    modules = []
    for _ in range(count):
        torch.manual_seed(1)
        modules.append(make_module(tables, **options))
    return modules


def fixed_gradient(*shape):
    """Differs from element to element, but not from call to call."""
    return torch.arange(torch.Size(shape).numel()).view(shape).add(1).sin()


def train(module, steps, rows=ROWS):
    """Takes the steps with these numbers. A number always gives the same, small batch."""
    for step in steps:
        torch.manual_seed(step)
        run_step(module, random_batch(rows, batch_size=3), fixed_gradient)
    return module


def assert_same_training_state(actual, expected):
    assert actual.get_optimizer_step() == expected.get_optimizer_step()
    assert_same_bits(snapshot(actual), snapshot(expected))


def run_python(*arguments, **environment):
    """Runs a new interpreter that can import `support`."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
