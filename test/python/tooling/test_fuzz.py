"""A short run of the fuzzer; `make fuzz` is the long one."""

import pytest

from support import fuzz
from support.fuzz.verdicts import REFUSED, RIGHT
from support.harness import DEVICE

CALLS = 1000


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the fuzzer makes its tensors on the CPU")
@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_every_call_is_right_or_refused(target):
    verdicts = fuzz.run(target, seed=100, calls=CALLS)
    # A fuzzer whose calls nearly all end one way tests little.
    assert min(verdicts[RIGHT], verdicts[REFUSED]) > CALLS / 10
