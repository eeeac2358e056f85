import enum
import os
import random

import pytest
import torch

pytest.register_assert_rewrite("support.harness")


@pytest.fixture(autouse=True)
def _seed_torch():
    """Gives a test the same random data whichever tests ran before it."""
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """Shuffles the files, and the tests within each, so that none can rely on an earlier one."""
    shuffler = random.Random(int(os.environ.get("TBE_TEST_ORDER", "0")))
    places = {path: shuffler.random() for path in dict.fromkeys(item.path for item in items)}
    items.sort(key=lambda item: (places[item.path], shuffler.random()))


def pytest_make_parametrize_id(val):
    if isinstance(val, enum.Enum):
        return val.name
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    return None
