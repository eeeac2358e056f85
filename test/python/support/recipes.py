"""A one-table module of every kind beside an nn.EmbeddingBag, for recipes that both must pass."""

import pytest
import torch
from torch import nn

from support.kinds import KINDS, make_kind
from torch_tbe import OptimType, pack_bags
from torch_tbe.distributed import ShardedEmbeddingBags, Table

ROWS, DIM = 20, 4
ADAGRAD = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}
EVERY_KIND = [*KINDS, "sharded", "sharded on SSD", "compiled"]

for_every_kind = pytest.mark.parametrize("kind", EVERY_KIND)


def make(kind, folder=None, *, plan=None, group=None, **options):
    """All kinds have the same first weights. `options` go on top of ADAGRAD."""
    options = {name: value for name, value in (ADAGRAD | options).items() if value is not None}
    if kind.startswith("sharded"):
        store = {"ssd_storage_directory": folder, "cache_sets": 2} if "SSD" in kind else {}
        tables = [Table("item", ROWS, DIM)]
        bags = ShardedEmbeddingBags(
            tables, options | store, plan and {"item": plan}, process_group=group
        )
        bags.load_pretrained("item", first_weights())
        return bags
    if kind == "compiled":
        torch.compiler.reset()
        return torch.compile(make("in memory", **options), fullgraph=True, backend="aot_eager")
    return make_kind(kind, [(ROWS, DIM)], folder, table_names=["item"], **options)


def make_unfused(kind, **options):
    return make(kind, optimizer=OptimType.NONE, learning_rate=None, eps=None, **options)


def first_weights():
    return torch.rand(ROWS, DIM, generator=torch.Generator().manual_seed(0))


def torch_twin():
    return nn.EmbeddingBag.from_pretrained(
        first_weights(), freeze=False, mode="sum", include_last_offset=True
    )


def torch_adagrad(twin):
    return torch.optim.Adagrad(twin.parameters(), ADAGRAD["learning_rate"], eps=ADAGRAD["eps"])


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags, self.top = bags, nn.Linear(DIM, 1)
        nn.init.constant_(self.top.weight, 0.5)
        nn.init.zeros_(self.top.bias)

    def forward(self, *inputs):
        return (self.top(self.bags(*inputs)).float() - 1).square().sum()


def batch(step):
    """All batches share row 3."""
    return pack_bags([[[step % ROWS, 3], [(7 * step + 1) % ROWS], []]])


def train(model, steps, *optimizers):
    for step in steps:
        model(*batch(step)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


@torch.no_grad()
def rows_of(bags):
    return bags(*pack_bags([torch.arange(ROWS)]))
