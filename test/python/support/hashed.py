"""A hashed table as a plain dict, and a random run that compares a real one with it.

First weights are 1, the rule is SGD at a rate of 1 and gradients are small integers, so all values
are exact however they are summed.
"""

import random
from collections import Counter

import torch

from support.harness import need_rocksdb
from torch_tbe import EmbeddingTables, OptimType, Table, pack_bags
from torch_tbe.distributed import (
    RowWise,
    ShardedEmbeddingBags,
    TableWise,
    load_checkpoint,
    save_checkpoint,
)
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

DIM = 3
EXTREMES = [0, -2, 2**63 - 1, -(2**63), -(2**63) + 3, 2**32]
RULES = {
    "no rule": {},
    "admission": {"admit_after": 3},
    "expiry": {"expire_after": 3},
    "cap": {"max_rows": 25},
    "tiny cap": {"max_rows": 2},
    "all": {"admit_after": 2, "expire_after": 7, "max_rows": 12, "max_counters": 20},
}
STORES = {
    "in memory": {"backend_type": BackendType.DRAM},
    "one set": {"backend_type": BackendType.DRAM, "cache_sets": 1},
    "many sets": {"backend_type": BackendType.DRAM, "cache_sets": 100},
    "on SSD": {"cache_sets": 1},
}


class DictTable:
    def __init__(self, admit_after=0, expire_after=None, max_rows=None, max_counters=None):
        self.admit_after, self.expire_after = admit_after, expire_after
        self.max_rows, self.max_counters = max_rows, max_counters
        self.step, self.rows, self.counts, self.last_seen = 0, {}, Counter(), {}

    def is_admitted(self, id):
        return id in self.rows or self.counts[id] >= self.admit_after

    def read(self, id):
        return self.rows.get(id, 1.0) if self.is_admitted(id) else 0.0

    def train(self, gradients):
        """Takes an id and a gradient for each time that an id was looked up."""
        self.step += 1
        for id, gradient in [pair for pair in gradients if self.is_admitted(pair[0])]:
            self.rows[id] = self.rows.get(id, 1.0) - gradient
        for id, _ in gradients:
            self.counts[id] += 1
            self.last_seen[id] = self.step
        if self.expire_after:
            self.delete(
                i for i, at in self.last_seen.items() if self.step - at >= self.expire_after
            )

    def follow_caps(self, survivors):
        """A cap leaves a choice. This checks the one that was made, and takes it over."""
        waiting = self.last_seen.keys() - self.rows.keys()
        for ids, cap in (set(self.rows), self.max_rows), (waiting, self.max_counters):
            if cap is not None and len(ids) > cap:
                kept, gone = ids & survivors, ids - survivors
                assert 0.9 * cap <= len(kept) <= cap
                assert max(map(self.last_seen.get, gone)) <= min(map(self.last_seen.get, kept))
                self.delete(gone)

    def delete(self, ids):
        for id in list(ids):
            for each in self.rows, self.counts, self.last_seen:
                each.pop(id, None)

    def hottest(self, k):
        return sorted(self.rows, key=lambda id: (-self.counts[id], id))[:k]


def store_arguments(store, folder):
    if store != "on SSD":
        return STORES[store]
    need_rocksdb()
    return STORES[store] | {"ssd_storage_directory": folder / "store"}


class Flat:
    """The SSD module, with a table that is not hashed before the hashed one."""

    rank, size = 0, 1

    def __init__(self, rules, arguments):
        ones = {"ssd_uniform_init_lower": 1, "ssd_uniform_init_upper": 1}
        self.module = SSDTableBatchedEmbeddingBags(
            [(5, DIM), (None, DIM)],
            optimizer=OptimType.EXACT_SGD,
            learning_rate=1,
            **ones | rules | arguments,
        )

    def look_up(self, bags):
        return self.module(*pack_bags([[4] * len(bags), bags]))[:, DIM:]

    def prefetch(self, bags):
        self.module.prefetch(*pack_bags([[4] * len(bags), bags]))

    def checkpoint(self, function, path):
        function({"tables": self.module}, path)

    def reshard(self, generator):
        pass


class Named(Flat):
    def __init__(self, rules, arguments):
        self.module = EmbeddingTables(self.tables(rules), OptimType.EXACT_SGD, 1, **arguments)

    def tables(self, rules):
        ones = {"weight_init_min": 1, "weight_init_max": 1}
        return [Table("other", 5, DIM, **ones), Table("ids", None, DIM, **ones, **rules)]

    def look_up(self, bags):
        lengths = torch.tensor(list(map(len, bags)))
        ids = torch.tensor([id for bag in bags for id in bag], dtype=torch.int64)
        jagged = torch.nested.nested_tensor_from_jagged(ids, torch.tensor([0, *lengths.cumsum(0)]))
        return self.module({"other": [4], "ids": jagged})["ids"]

    def prefetch(self, bags):
        pass


class Sharded(Named):
    def __init__(self, world, rules, arguments, plan=None):
        self.rank, self.size, self.group = world
        self.module = ShardedEmbeddingBags(
            self.tables(rules),
            {"optimizer": OptimType.EXACT_SGD, "learning_rate": 1} | arguments,
            plan or {"ids": RowWise()},
            process_group=self.group,
            gradient_division=False,
        )

    def checkpoint(self, function, path):
        function({"tables": self.module}, path, process_group=self.group)

    def reshard(self, generator):
        ranks = generator.sample(range(self.size), generator.randint(1, self.size))
        self.module.reshard({"ids": RowWise(tuple(ranks)) if ranks[1:] else TableWise(*ranks)})


def run_against_a_dict(make, rules, folder, seed, *, in_step_mode, is_on_disk, steps=40):
    """Returns the ids that had a row or a counter after each step. `make` opens the tables."""
    generator, plans = random.Random(seed), random.Random(seed)
    universe = EXTREMES + [generator.getrandbits(64) - 2**63 for _ in range(120)]
    tables, expected, history = make(), DictTable(**rules), []

    def draw_bags():
        near = expected.step * 2
        ids = EXTREMES[:3] + (universe * 2)[near : near + generator.choice([8, 30, 120])]
        return [generator.choices(ids, k=generator.randint(0, 5)) for _ in range(12)]

    def look_up(bags):
        own = bags[tables.rank :: tables.size]
        output = tables.look_up(own)
        assert output.tolist() == [[sum(map(expected.read, bag))] * DIM for bag in own]
        return output

    def loss_of(bags, gradients):
        factors = [float(generator.randint(-2, 2)) for _ in bags]
        gradients += [(id, factor) for bag, factor in zip(bags, factors, strict=True) for id in bag]
        return (look_up(bags).T * torch.tensor(factors[tables.rank :: tables.size])).sum()

    for step in range(steps):
        gradients = []
        tables.prefetch(first := draw_bags())
        loss = loss_of(first, gradients)
        if generator.random() < 0.3:  # in the middle of a step, and never trained
            with torch.set_grad_enabled(generator.random() < 0.5):
                look_up(draw_bags())
        if generator.random() < 0.5:
            if generator.random() < 0.5 and in_step_mode:
                loss.backward()
                loss = 0
            loss = loss + loss_of(draw_bags(), gradients)
        loss.backward()
        tables.module.fused_optimizer.step()
        expected.train(gradients)
        is_known = (tables.module.last_seen(universe) >= 0).tolist()
        expected.follow_caps({id for id, flag in zip(universe, is_known, strict=True) if flag})

        event = generator.randrange(12)
        if event == 0:
            doomed = generator.choices(universe, k=20)
            tables.module.delete(doomed[tables.rank :: tables.size])
            expected.delete(doomed)
        elif event == 1:
            tables.checkpoint(save_checkpoint, folder / f"checkpoint{step}")
            tables.look_up([universe[:40]]).sum().backward()
            tables.module.fused_optimizer.step()
            tables.checkpoint(load_checkpoint, folder / f"checkpoint{step}")
        elif event == 2 and is_on_disk:
            tables.module.close()
            tables = make()
        elif event in (3, 4):
            tables.reshard(plans)
        assert_agrees(tables.module, expected, universe[tables.rank :])
        history.append(sorted(expected.last_seen))
    tables.module.close()
    return history


def assert_agrees(module, expected, ids):
    assert module.num_rows() == len(expected.rows)
    assert module.counts(ids).tolist() == [expected.counts[id] for id in ids]
    assert module.last_seen(ids).tolist() == [expected.last_seen.get(id, -1) for id in ids]
    for k in 3, 1000:
        assert module.hottest(k).tolist() == expected.hottest(k)
