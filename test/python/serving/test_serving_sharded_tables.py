"""Every rank gets the whole of sharded tables, which then need no other rank."""

import pytest
import torch
from torch.testing import assert_close
from torchrec import KeyedJaggedTensor

from support.ranks import on_ranks
from support.serving import MIXED, assert_same, batch_of, train, trainer
from torch_tbe import BoundsCheckMode, Table, pack_bags, serving
from torch_tbe.distributed import ColumnWise, Replicated, RowWise, ShardedEmbeddingBags, TableWise

PLANS = [
    {"user": RowWise(), "item": ColumnWise(), "url": RowWise()},
    {"user": ColumnWise([1, 0]), "item": Replicated(), "url": TableWise(1)},
    {"user": TableWise(1), "item": RowWise([1, 0]), "url": RowWise()},
]


def _follows_through_reshards(world, folder):
    bags = trainer(ShardedEmbeddingBags, plan=PLANS[0], process_group=world.group)
    served = train(bags, range(2)).for_inference(MIXED, path=folder / "tables")
    for turn, plan in enumerate([PLANS[0], *PLANS, PLANS[0]]):
        step = 2 + 2 * turn
        train(bags, [step]).reshard(plan)
        train(bags, [step + 1])
        bags.save_changes(folder / str(turn), served if turn == 2 else served.version, MIXED)
        served.apply_changes(folder / str(turn))
        assert_same(served, bags.for_inference(MIXED))
        assert len(served.row_ids()["url"]) == bags.num_rows()
        batch = batch_of(step + 1)
        assert_close(bags.for_inference()(batch), bags(batch))
    return served.version, {name: rows.tolist() for name, rows in served.packed_rows().items()}


@pytest.mark.parametrize("size", [2, 3])
def test_a_server_follows_through_reshards(size, tmp_path):
    first, *others = on_ranks(size, _follows_through_reshards, tmp_path)
    assert others == [first] * (size - 1)
    assert serving.load(tmp_path / "tables")({"user": [299]})["user"].shape == (1, 12)


def _fail_together(world, folder):
    bags = trainer(ShardedEmbeddingBags, plan=PLANS[0], process_group=world.group)
    with pytest.raises(ValueError, match="the ranks differ"):
        bags.for_inference(["int8", "int4"][world.rank])
    with pytest.raises(ValueError, match="not a file"):
        bags.for_inference(path=folder)
    bags.load_pretrained("user", torch.full((1, 12), torch.nan), torch.tensor([299]))
    with pytest.raises(ValueError, match="table 'user' has nan in column 0 of id 299"):
        bags.for_inference("int8", path=folder / "tables")
    return bags.for_inference().version


def test_all_ranks_raise_what_one_does(tmp_path):
    first, second = on_ranks(2, _fail_together, tmp_path)
    assert (first, list(tmp_path.iterdir())) == (second, [])


@pytest.mark.parametrize(
    "modes", [["sum"] * 3, ["mean"] * 3, ["sum", "none", "mean"], ["none"] * 3]
)
def test_indices_and_offsets_give_what_the_source_does(modes):
    tables = [
        Table(name, 9, 4 + i, pooling=mode)
        for i, (name, mode) in enumerate(zip("abc", modes, strict=True))
    ]
    bags = ShardedEmbeddingBags(tables)
    served, batch = (
        bags.for_inference(),
        (torch.tensor([1, -1, 2, 3, 4, 5, -1, 6, 7]), torch.tensor([0, 2, 2, 3, 5, 8, 9])),
    )
    keyed = KeyedJaggedTensor(["a", "b", "c"], batch[0], offsets=batch[1])
    for arguments, keywords in [
        (batch, {}),
        ([*batch, torch.rand(9)], {}),
        (batch, {"batch_size_per_feature": [1, 0, 5]}),
        ([keyed], {}),
        ([{"a": [1]}, {"a": [0.5]}], {}),
        ([{"a": [1], "c": [2]}], {"concatenate": True}),
    ]:
        expected = bags(*arguments, **keywords)
        assert_close(served(*arguments, **keywords), expected)
        assert_close(served(*arguments, **keywords, async_op=True).wait(), expected)
    bad = pack_bags([[1], [2], [9]])
    with pytest.raises(ValueError, match=r"index 9 at position 2 .*table 'c'"):
        served(*bad)
    served.bounds_check_mode = BoundsCheckMode.WARNING
    with pytest.warns(UserWarning, match="index 9 at position 2"):
        assert_close(served(*bad), served(*pack_bags([[1], [2], [0]])))
    assert served.bounds_check_warning == 1
