"""Trains sharded tables under Lightning for an epoch, and resumes for another. Run by torchrun."""

import sys
from pathlib import Path

import pytorch_lightning as lightning
import torch
import torch.distributed as dist

import torch_tbe
from support.twins import ADAGRAD, shop_batch, shop_loss, shop_tables, with_first_rows
from torch_tbe.distributed import RowWise, ShardedEmbeddingBags, TableWise

BATCHES = 4  # of each rank in an epoch; two make a step


def batch_of(epoch, number, rank):
    return shop_batch(100 * epoch + 10 * number + rank)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        plan = {"user": TableWise(1), "item": RowWise()}
        self.tables = ShardedEmbeddingBags(shop_tables(), ADAGRAD, plan, update_on="step")
        with_first_rows(self.tables)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def training_step(self, _, number):
        batch = batch_of(self.current_epoch, number, self.global_rank)
        return self.gain * shop_loss(self.tables(batch))

    def configure_optimizers(self):
        dense = torch.optim.Adagrad(self.parameters(), lr=0.1, eps=0.01)
        optimizer = torch_tbe.optimizer(self, dense)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(epochs, resume_from=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=2.0,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(range(BATCHES)), ckpt_path=resume_from)
    return trainer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    fit(1).save_checkpoint(folder / "first.ckpt")
    fit(2, folder / "first.ckpt").save_checkpoint(folder / "second.ckpt", weights_only=True)
    dist.destroy_process_group()
