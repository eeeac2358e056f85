"""Lightning and Accelerate train and resume with torch_tbe.optimizer as with a torch optimizer."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.testing import assert_close

import torch_tbe
from support.lockstep import run_python
from support.twins import (
    ADAGRAD,
    ShopTwin,
    rows_of,
    shop_batch,
    shop_loss,
    shop_tables,
    with_first_rows,
)
from torch_tbe import EmbeddingTables


def test_lightnings_checkpoint_has_every_ranks_rows_and_states(tmp_path):
    from support.lightning_job import BATCHES, batch_of

    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    result = run_python(*torchrun, "-m", "support.lightning_job", str(tmp_path))
    assert result.returncode == 0, result.stderr

    twin, gain = ShopTwin(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adagrad([*twin.parameters(), gain], lr=0.1, eps=0.01)
    for epoch in range(2):
        for first in range(0, BATCHES, 2):
            batches = [batch_of(epoch, first + n, rank) for n in range(2) for rank in range(2)]
            (gain * sum(shop_loss(twin(batch)) for batch in batches) / 4).backward()
            nn.utils.clip_grad_norm_([*twin.parameters(), gain], 2.0)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] /= 2

    model = nn.ModuleDict({"tables": EmbeddingTables(shop_tables())})
    saved = torch.load(tmp_path / "second.ckpt", weights_only=True)["state_dict"]
    assert_close(saved.pop("gain"), gain.detach())
    model.load_state_dict(saved)
    assert_close(rows_of(model["tables"]), [twin.user.detach(), twin.item.detach()])


class Gained(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.gain = tables, nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.gain * shop_loss(self.tables(batch))


def accelerated(tables, seeds, resume_from=None, save_to=None):
    model = Gained(tables)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.01)
    if isinstance(tables, EmbeddingTables):
        optimizer = torch_tbe.optimizer(model, optimizer)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if resume_from:
        accelerator.load_state(resume_from)
    for seed in seeds:
        with accelerator.accumulate(model):
            accelerator.backward(model(shop_batch(seed)))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    if save_to:
        accelerator.save_state(save_to)
    return tables


def test_accelerate_accumulates_clips_and_resumes(tmp_path):
    first, second = (EmbeddingTables(shop_tables(), **ADAGRAD) for _ in range(2))
    accelerated(with_first_rows(first), range(4), save_to=tmp_path)
    accelerated(second, range(4, 8), resume_from=tmp_path)
    twin = accelerated(ShopTwin(), range(8))
    assert_close(rows_of(second), [twin.user.detach(), twin.item.detach()])
