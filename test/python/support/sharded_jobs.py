"""Plans and jobs that the tests of resharding and of checkpoints share."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from support.lockstep import ADAM_WITH_DECAY, GLOBAL_DECAY
from support.ranks import World
from support.sharded_runs import NAMES, TABLES, Twins
from torch_tbe import OptimType
from torch_tbe.distributed import (
    ColumnWise,
    Replicated,
    RowWise,
    TableWise,
    load_checkpoint,
    save_checkpoint,
)
from torch_tbe.optim import CombinedOptimizer, WarmupOptimizer, WarmupStage

METADATA_BYTES = 2048  # what a reshard may send beside the rows
STATEFUL = {
    "Adagrad": {"optimizer": OptimType.EXACT_ADAGRAD},
    "rowwise Adagrad with global decay": {
        "optimizer": OptimType.EXACT_ROWWISE_ADAGRAD,
        **GLOBAL_DECAY,
    },
    "FTRL": {"optimizer": OptimType.FTRL},
    "partial rowwise Adam": {"optimizer": OptimType.PARTIAL_ROWWISE_ADAM},
}


def random_plan(generator, size, kinds=(TableWise, RowWise)):
    def placement():
        ranks = generator.sample(range(size), generator.randint(1, size))
        arguments = {
            TableWise: ranks[:1],
            RowWise: [ranks],
            ColumnWise: [ranks[:3]],
            Replicated: [],
        }
        kind = generator.choice(kinds)
        return kind(*arguments[kind])

    return {name: placement() for name in NAMES}


ALONE = World(0, 1, None)
RAMP = [WarmupStage(max_iters=10, value=0.5)]


class Job:
    """Sharded tables under a warm-up. The single modules stand for the run that never stopped."""

    def __init__(self, world, plan, tables=TABLES):
        self.twins = Twins(world, plan, tables, divide=False, optimizer_key="k", **ADAM_WITH_DECAY)
        self.optimizer = WarmupOptimizer(CombinedOptimizer([self.twins.bags.fused_optimizer]), RAMP)
        self.state = {
            "model": torch.nn.ModuleDict({"bags": self.twins.bags}),
            "optim": self.optimizer,
        }

    def set_single_rates(self, step):
        for single in self.twins.singles.values():
            single.set_learning_rate(0.1 * (0.5 + step / 20))

    def train(self, steps):
        for step in steps:
            self.set_single_rates(step)
            self.twins.step(step)
            self.optimizer.step()
        self.twins.check()

    def replay_singles(self, steps, size):
        self.twins.fill(sharded=False)
        for step in steps:
            self.set_single_rates(step)
            self.twins.step_singles(self.twins.draw(step, size=size))


def saving(world, directory, plain, plan, tables=TABLES):
    job = Job(world, plan, tables)
    job.twins.fill()
    job.train(range(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_tbe.distributed._values.PIECE_BYTES", 200)  # several chunks a shard
        if plain:
            dcp.save(job.state, checkpoint_id=directory, process_group=world.group)
        else:
            save_checkpoint(job.state | {"epoch": 7}, directory, process_group=world.group)
    job.twins.bags.close()


def resuming(world, directory, plain, plan, tables=TABLES):
    job = Job(world, plan, tables)
    if plain:
        dcp.load(job.state, checkpoint_id=directory, process_group=world.group)
    else:
        load_checkpoint(state := job.state | {"epoch": 0}, directory, process_group=world.group)
        assert state["epoch"] == 7
    assert job.optimizer.iteration == 4
    job.replay_singles(range(4), size=4)
    job.train(range(4, 8))
    job.twins.bags.close()
