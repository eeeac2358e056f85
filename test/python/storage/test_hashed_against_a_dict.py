"""Random runs of hashed tables follow a plain dict, and forget the same ids wherever rows lie."""

from functools import partial

import pytest

from support.hashed import RULES, STORES, Flat, Named, Sharded, run_against_a_dict, store_arguments
from support.ranks import on_ranks
from torch_tbe.distributed import ShardedEmbeddingBags, Table, TableWise


def run(kind, store, rules, update_on, folder):
    folder.mkdir(exist_ok=True)
    make = partial(kind, RULES[rules], store_arguments(store, folder) | {"update_on": update_on})
    modes = {"in_step_mode": update_on == "step", "is_on_disk": store == "on SSD"}
    return run_against_a_dict(make, RULES[rules], folder, list(RULES).index(rules), **modes)


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize(("kind", "update_on"), [(Flat, "backward"), (Named, "step")])
def test_in_every_store(kind, update_on, rules, tmp_path):
    first, *others = (run(kind, store, rules, update_on, tmp_path / store) for store in STORES)
    assert others == [first] * len(others)


def run_on_rank(world, *arguments):
    return run(partial(Sharded, world), *arguments)


@pytest.mark.parametrize(
    ("size", "store", "rules", "update_on"),
    [
        (2, "in memory", "all", "step"),
        (2, "on SSD", "all", "backward"),
        (2, "one set", "tiny cap", "backward"),
        (2, "many sets", "expiry", "step"),
        (2, "in memory", "admission", "backward"),
        (3, "in memory", "cap", "step"),
    ],
)
def test_on_several_ranks_under_changing_plans(size, store, rules, update_on, tmp_path):
    alone = run(Flat, "in memory", rules, update_on, tmp_path / "alone")
    assert on_ranks(size, run_on_rank, store, rules, update_on, tmp_path) == [alone] * size


def dropping_what_follows_a_reshard(world, folder):
    make = partial(Sharded, world, {}, store_arguments("on SSD", folder))
    tables = make()
    tables.look_up([list(range(50))]).sum().backward()
    tables.module.reshard({"ids": TableWise(1)})
    tables.module.close(flush=False)
    return make({"ids": TableWise(1)}).module.num_rows()


def test_the_copies_that_a_reshard_leaves_in_its_commit_do_not_count(tmp_path):
    assert on_ranks(2, dropping_what_follows_a_reshard, tmp_path) == [50, 50]


def deleting_from_different_tables(world):
    tables = [Table(name, None, 2) for name in "ab"]
    bags = ShardedEmbeddingBags(tables, process_group=world.group)
    bags.lookup("b", list(range(6))).sum().backward()
    with pytest.raises(ValueError, match="the ranks differ in their call"):
        bags.delete(list(range(6)), "ab"[world.rank])
    return bags.num_rows("b")


def test_all_ranks_must_name_the_same_table():
    assert on_ranks(2, deleting_from_different_tables) == [6, 6]
