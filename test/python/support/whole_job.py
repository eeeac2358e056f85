"""A job with everything that is saved: two SSD groups, a table in memory, a dense layer."""

import torch
from torch import nn

from torch_tbe import OptimType, pack_bags
from torch_tbe.distributed import RowWise, ShardedEmbeddingBags, Table, TableWise
from torch_tbe.optim import CombinedOptimizer

ROWS, DIM = 40, 4
RATES = {"user": 0.05, "url": 0.1, "item": 0.2}
ON_SSD = ["user", "url"]
EPS = 0.1
FIRST_WEIGHT = 0.5


def plan(number, size):
    """Each differs from the one before it for every table, if there are several ranks."""
    placements = [RowWise(), TableWise(0), TableWise(size - 1)]
    return {name: placements[(number + n) % 3] for n, name in enumerate(RATES)}


def ids_of(step, rank):
    return [(7 * step + rank) % ROWS, (3 * step + 11 * rank) % ROWS, step % 2]


def loss_of(output, step):
    """Its gradient never dies down, so no two steps look alike."""
    return (output - (-1) ** (step // 3)).square().sum()


def make_top():
    top = nn.Linear(1, 1, bias=False)
    nn.init.ones_(top.weight)
    return top, torch.optim.SGD(top.parameters(), 0.01, momentum=0.5)


class Job:
    def __init__(self, folder, world, plan_number=0):
        store = {"ssd_storage_directory": folder, "cache_sets": 1}
        first = {"weight_init_min": FIRST_WEIGHT, "weight_init_max": FIRST_WEIGHT}
        tables = [
            Table(name, ROWS, DIM, fused_params=own, **first)
            for name, rate in RATES.items()
            for own in [{"learning_rate": rate} | (store if name in ON_SSD else {})]
        ]
        self.world = world
        self.bags = ShardedEmbeddingBags(
            tables,
            {"optimizer": OptimType.EXACT_ADAGRAD, "eps": EPS},
            plan(plan_number, world.size),
            process_group=world.group,
            gradient_division=False,
        )
        self.top, dense = make_top()
        self.optimizer = CombinedOptimizer([self.bags.fused_optimizer, dense])
        model = nn.ModuleDict({"bags": self.bags, "top": self.top})
        self.state = {"model": model, "optimizer": self.optimizer, "step": 0}

    def train(self, steps):
        for step in steps:
            output = self.bags(*pack_bags([ids_of(step, self.world.rank)] * len(RATES)))
            (loss_of(output, step) + loss_of(self.top.weight, step)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.state["step"] = step + 1
        return self

    def steps(self):
        entries = self.bags.state_dict()
        return {name: int(entries[f"embedding_bags.{name}.step"]) for name in RATES}

    def check(self, step, tables=None):
        """That these tables or, by default, all parts are those of a run that never stopped."""
        expected, names = unbroken_run(step, self.world.size), tables or list(RATES)
        steps = self.steps()
        assert [steps[name] for name in names] == [step] * len(names), steps
        with torch.no_grad():
            rows = self.bags(*pack_bags([torch.arange(ROWS)] * len(RATES)))
        for name in names:
            weights, squares = expected[name]
            torch.testing.assert_close(rows.split(DIM, 1)[list(RATES).index(name)], weights)
            if (shard := self.bags.local_shard(name)) is not None:
                state = shard.states["momentum1"]
                for ids, own in state.items() if name in ON_SSD else [(shard.rows, state)]:
                    torch.testing.assert_close(own, squares[ids])
        if tables is None:
            momentum = self.optimizer.state.get(self.top.weight, {}).get("momentum_buffer")
            torch.testing.assert_close((self.top.weight.detach(), momentum), expected["top"])
            assert self.state["step"] == step


def unbroken_run(steps, size):
    """The same training in plain torch, on the batches of all ranks."""
    tables = {name: torch.full((ROWS, DIM), FIRST_WEIGHT, requires_grad=True) for name in RATES}
    sparse = torch.optim.Adagrad([{"params": tables[n], "lr": RATES[n]} for n in RATES], eps=EPS)
    top, dense = make_top()
    for step in range(steps):
        ids = [id for rank in range(size) for id in ids_of(step, rank)]
        outputs = [top.weight, *(table[ids] for table in tables.values())]
        sum(loss_of(each, step) for each in outputs).backward()
        for optimizer in sparse, dense:
            optimizer.step()
            optimizer.zero_grad()
    result = {name: (table.detach(), sparse.state[table]["sum"]) for name, table in tables.items()}
    return result | {"top": (top.weight.detach(), dense.state[top.weight].get("momentum_buffer"))}
