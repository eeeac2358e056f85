"""With default settings, a bad id or offset raises for every kind of table and on every rank."""

import pytest
import torch

from support.harness import OP_ERRORS
from support.ranks import on_ranks
from support.recipes import ROWS, batch, first_weights, for_every_kind, make, rows_of
from torch_tbe import BoundsCheckMode, TableBatchedEmbeddingBags, pack_bags

BAD = {
    f"index {ROWS} at position 1": pack_bags([[1, ROWS]]),
    f"index {-(2**40)} at position 1": pack_bags([[1, -(2**40)]]),
    "offset 2 at position 2": (torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2])),
}


@for_every_kind
def test_it_raises_and_trains_nothing(kind, tmp_path):
    bags = make(kind, tmp_path)
    for message, bad in BAD.items():
        with pytest.raises(OP_ERRORS, match=message):
            bags(*bad).sum().backward()
    assert torch.equal(rows_of(bags), first_weights())


def bad_on_one_rank(world):
    bags = make("sharded", group=world.group)
    for message, bad in BAD.items():
        with pytest.raises(ValueError, match=message):
            bags(*(bad if world.rank == 1 else batch(1))).sum().backward()
    assert torch.equal(rows_of(bags), first_weights())


def test_all_ranks_raise():
    on_ranks(2, bad_on_one_rank)


def test_the_warning_of_a_lookup_without_a_backward_is_one_of_python():
    module = TableBatchedEmbeddingBags([(4, 4)], bounds_check_mode=BoundsCheckMode.WARNING)
    with torch.no_grad(), pytest.warns(UserWarning, match="index 9 at position 0"):
        module(*pack_bags([[9]]))
