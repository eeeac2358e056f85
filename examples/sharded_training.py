"""Trains sharded tables beside a dense part under DDP, on made-up clicks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py runs --steps 30
    torchrun --standalone --nproc-per-node 3 examples/sharded_training.py runs --steps 60

Users and items warm up differently, the tables are resharded mid-run, and the second command goes
on from the first one's checkpoint with another number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torch_tbe import OptimType, PoolingMode, pack_bags
from torch_tbe.distributed import (
    RowWise,
    ShardedEmbeddingBags,
    Table,
    TableWise,
    load_checkpoint,
    save_checkpoint,
)
from torch_tbe.optim import CombinedOptimizer, WarmupOptimizer, WarmupPolicy, WarmupStage

USERS, ITEMS, DIM = 2000, 500, 16
GLOBAL_BATCH = 1200
RESHARD_AT = 20

TABLES = [
    Table("user", USERS, DIM, fused_params={"optimizer_key": "users"}),
    Table(
        "item",
        ITEMS,
        DIM,
        features=["item", "history"],
        pooling=PoolingMode.MEAN,
        fused_params={"optimizer_key": "items"},
    ),
]
SCHEDULES = {
    "users": [WarmupStage(WarmupPolicy.LINEAR, max_iters=40, value=0.1)],
    "items": [
        WarmupStage(WarmupPolicy.CONSTANT, max_iters=10, value=0.5),
        WarmupStage(WarmupPolicy.INVSQRT, max_iters=10**9, lr_scale=3),
    ],
}


class Model(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.bags = ShardedEmbeddingBags(
            TABLES,
            fused_params={"optimizer": OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05},
            plan={"user": RowWise(), "item": TableWise(rank=0)},
            device=device,
        )
        self.top = nn.Sequential(nn.Linear(3 * DIM, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        return self.top(self.bags(indices, offsets)).squeeze(1)


def own_batch(step: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's share of the step's samples, which are the same for any number of ranks."""
    generator = torch.Generator().manual_seed(step)
    features = [
        torch.randint(rows, [GLOBAL_BATCH, length], generator=generator)
        for rows, length in [(USERS, 1), (ITEMS, 1), (ITEMS, 5)]
    ]
    own = [ids.tensor_split(dist.get_world_size())[dist.get_rank()] for ids in features]
    clicks = (own[0][:, 0] % 3 == 0) | (own[1][:, 0] % 4 == 0)
    return *pack_bags(own, device), clicks.float().to(device)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(directory: Path, steps: int, device: torch.device) -> None:
    torch.manual_seed(0)
    model = Model(device)
    dense = torch.optim.Adam(model.top.parameters(), lr=0.01)
    combined = CombinedOptimizer([model.bags.fused_optimizer, ("dense", dense)])
    optimizer = WarmupOptimizer(combined, SCHEDULES)
    state = {"model": model, "optimizer": optimizer}
    if finished := sorted(directory.glob("step_*/.metadata")):
        load_checkpoint(state, finished[-1].parent)
        say(f"resumed at step {optimizer.iteration}")
    say(f"{model.bags.plan}\n")

    parallel, first_step = DistributedDataParallel(model), optimizer.iteration
    for step in range(first_step, steps):
        if step == RESHARD_AT:
            model.bags.reshard({"user": TableWise(rank=0), "item": RowWise()})
            say(f"\nresharded:\n{model.bags.plan}\n")
        indices, offsets, clicks = own_batch(step, device)
        loss = nn.functional.binary_cross_entropy_with_logits(parallel(indices, offsets), clicks)
        loss.backward()  # updates the tables
        if step % 5 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            rates = [f"{k} {optimizer.by_key(k).param_groups[0]['lr']:.4f}" for k in SCHEDULES]
            say(f"step {step:3}  loss {mean:.4f}  rates: {', '.join(rates)}")
        optimizer.step()
        optimizer.zero_grad()
    if optimizer.iteration > first_step:
        save_checkpoint(state, directory / f"step_{optimizer.iteration:09}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="where the checkpoints lie")
    parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
    parser.add_argument("--cuda", action="store_true", help="a GPU for each rank, with NCCL")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")

    device = torch.device("cpu")
    if arguments.cuda:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if arguments.cuda else "gloo")
    train(arguments.directory, arguments.steps, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
