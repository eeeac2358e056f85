"""Trains on an endless stream of hashed ids, and plots how many rows that takes and what it learns.

The stream is synthetic. Items appear, are popular for a while and vanish, each with a click rate of
its own. A third of all ids come only once. One table keeps every id; the other has admission,
expiry and a cap.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from torch_tbe import EmbeddingTables, OptimType, Table

BATCH = 2048
DIM = 8
NEW_ITEMS_PER_STEP = 20
MEAN_AGE = 2000  # of the item that is shown, in items that have appeared since
WINDOW = 20  # steps in each point of the plot

TABLES = {
    "keeps every id": Table("item", None, DIM),
    "admission, expiry and a cap": Table(
        "item", None, DIM, admit_after=2, expire_after=100, max_rows=10_000
    ),
}


def stream(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The ids of each batch, and whether each was clicked."""
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        ages = torch.empty(BATCH).exponential_(1 / MEAN_AGE, generator=generator).long()
        items = step * NEW_ITEMS_PER_STEP - ages
        items[: BATCH // 3] = torch.randint(2**40, 2**62, [BATCH // 3], generator=generator)
        ids = items * 0x2545F4914F6CDD1D  # stands for a hash, and wraps around
        logits = 3 * (ids % 1009).float().sin()
        yield ids, torch.bernoulli(logits.sigmoid(), generator=generator)


def train(table: Table, steps: int) -> tuple[list[int], list[float]]:
    """The rows after each step, and the loss of each batch before it was trained on."""
    tables = EmbeddingTables([table], OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1)
    rows, losses = [], []
    for ids, clicks in stream(steps):
        logits = tables({"item": ids})["item"].sum(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        loss.backward()
        tables.fused_optimizer.step()
        rows.append(tables.num_rows("item"))
        losses.append(loss.item())
    return rows, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help=f"at least {WINDOW}")
    parser.add_argument("--plot", type=Path, default="drifting_ids.png", help="the file to write")
    arguments = parser.parse_args()
    if arguments.steps < WINDOW:
        parser.error(f"--steps is {arguments.steps}; allowed are {WINDOW} and more")

    figure = Figure(figsize=(10, 4), layout="constrained")
    rows_plot, loss_plot = figure.subplots(1, 2)
    for name, table in TABLES.items():
        rows, losses = train(table, arguments.steps)
        means = torch.tensor(losses).unfold(0, WINDOW, 1).mean(1)
        rows_plot.plot(rows, label=name)
        loss_plot.plot(range(WINDOW - 1, len(losses)), means)
        print(f"{name}: {rows[-1]:,} rows, loss {means[-1]:.4f}")
    rows_plot.set(xlabel="step", ylabel="rows", yscale="log")
    loss_plot.set(xlabel="step", ylabel=f"log loss, mean of {WINDOW} steps")
    rows_plot.legend()
    figure.savefig(arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
