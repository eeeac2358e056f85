"""A seeded fuzzer of the ops and the module: `python -m support.fuzz --help`, or `make fuzz`.

It makes valid calls and spoils some of their arguments. A call must then give the reference's
result, or raise a clear error and change nothing.
"""

import random
import warnings
from collections import Counter

import torch

from .module import fuzz_module
from .ops import fuzz_op

TARGETS = {"ops": fuzz_op, "module": fuzz_module}


def run_case(target, case):
    """The verdicts on the calls of one case, which depends on nothing but its number."""
    random.seed(case)
    torch.manual_seed(case)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return Counter(TARGETS[target]())
        except Exception as error:
            raise AssertionError(
                f"python -m support.fuzz --targets {target} --case {case}"
            ) from error


def run(target, seed, calls, before_case=lambda case: None):
    """Runs cases until at least `calls` calls are made, and counts the verdicts."""
    verdicts, case = Counter(), seed << 32
    while verdicts.total() < calls:
        before_case(case)
        verdicts += run_case(target, case)
        case += 1
    return verdicts
