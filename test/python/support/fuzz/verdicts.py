"""What may become of a fuzzed call."""

import re

from support.harness import assert_same_bits

REFUSED = "refused"
RIGHT = "right"
SURVIVED = "survived"  # accepted as it should be, but with no result that the reference defines

# What torch and Python say of a fault that the library has not explained.
_OBSCURE = re.compile(
    r"API call failed|INTERNAL ASSERT|object has no attribute|object of type|not iterable"
    r"|unsupported operand|not supported between|not subscriptable|enforce fail"
)


class Refusal:
    """The result of a call that raised."""

    def __init__(self, error):
        self.error = error


def attempt(call, observe, also=ValueError):
    """`call()`'s result or a `Refusal`, which must be clear and leave `observe()` as it was."""
    before = [tensor.clone() for tensor in observe()]
    try:
        return call()
    except (ValueError, TypeError, RuntimeError, also) as error:
        if _OBSCURE.search(str(error)):
            raise
        assert_same_bits(observe(), before)
        return Refusal(error)


def refused(result, is_valid):
    """Whether the call was refused, which a valid one may not be."""
    if isinstance(result, Refusal) and is_valid:
        raise result.error
    return isinstance(result, Refusal)
