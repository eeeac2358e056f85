"""Named tables beside plain torch modules with the same first rows, and a loop for both."""

import torch
from torch import nn

from torch_tbe import EmbeddingLocation, OptimType, Table
from torch_tbe.ssd import BackendType

ADAGRAD = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 0.01}
SHAPES = {"user": (40, 8), "item": (90, 12)}
STORAGES = {
    "in memory": {},
    "cached": {"storage": EmbeddingLocation.MANAGED_CACHING, "fused_params": {"cache_sets": 1}},
    "stored": {"storage": BackendType.DRAM, "fused_params": {"cache_sets": 1}},
}


def first_rows(name, padding=None):
    generator = torch.Generator().manual_seed(len(name) + SHAPES[name][0])
    rows = torch.rand(SHAPES[name], generator=generator) - 0.5
    if padding is not None:
        rows[padding] = 0
    return rows


def shop_tables(**fields):
    """``tags`` reads both tables."""
    item_features = {"liked": "mean", "seen": "none", "bought": "sum", "tags": "mean"}
    return [
        Table("user", *SHAPES["user"], {"user": "sum", "tags": "mean"}, **fields),
        Table("item", *SHAPES["item"], item_features, padding_idx=3, **fields),
    ]


def with_first_rows(module):
    module.load_pretrained("user", first_rows("user"))
    module.load_pretrained("item", first_rows("item", 3))
    return module


class ShopTwin(nn.Module):
    """What ``shop_tables`` compute, in plain torch."""

    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Parameter(first_rows("user")), nn.Parameter(first_rows("item", 3))

    def forward(self, ids):
        def bag(key, weights, mode, padding=None):
            matrix = ids[key] if ids[key].dim() == 2 else ids[key][:, None]
            return nn.functional.embedding_bag(matrix, weights, mode=mode, padding_idx=padding)

        outputs = {
            ("user", "user"): lambda: bag("user", self.user, "sum"),
            ("tags", "tags@user"): lambda: bag("tags", self.user, "mean"),
            ("liked", "liked"): lambda: bag("liked", self.item, "mean", 3),
            ("seen", "seen"): lambda: nn.functional.embedding(ids["seen"], self.item, 3),
            ("bought", "bought"): lambda: bag("bought", self.item, "sum", 3),
            ("tags", "tags@item"): lambda: bag("tags", self.item, "mean", 3),
        }
        return {name: look_up() for (key, name), look_up in outputs.items() if key in ids}


def shop_batch(seed, size=6, keys=("user", "liked", "seen", "bought", "tags")):
    generator = torch.Generator().manual_seed(seed)

    def ids(rows, *shape):
        drawn = torch.randint(rows, [size, *shape], generator=generator)
        return drawn.masked_fill(torch.rand(drawn.shape, generator=generator) < 0.3, 3)

    batch = {"user": ids(40), "liked": ids(90, 4), "seen": ids(90, 5), "bought": ids(90, 2)}
    batch["tags"] = ids(40, 3)
    return {key: batch[key] for key in keys}


def shop_loss(outputs):
    return sum((each + 0.1 * n).square().sum() for n, each in enumerate(outputs.values()))


def rows_of(tables):
    with torch.no_grad():
        return [tables.lookup(name, range(rows)) for name, (rows, _) in SHAPES.items()]


def train_with_scaler(model, optimizer, loss_of, steps=4, overflow_at=1):
    """Two accumulated batches a step, clipped. Returns each step's norm and the last scale.

    ``loss_of(seed, overflows)`` gives the loss of one batch.
    """
    device = next(model.parameters()).device
    scaler, norms = torch.amp.GradScaler(device.type, init_scale=1024.0), []
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(2):
            scaler.scale(loss_of(2 * step + part, (step, part) == (overflow_at, 0))).backward()
        scaler.unscale_(optimizer)
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 2.0)))
        scaler.step(optimizer)
        scaler.update()
    return norms, scaler.get_scale()


def assert_same_run(ours, theirs):
    """For results of ``train_with_scaler``. One step must overflow, and the others be clipped."""
    (norms, scale), (expected_norms, expected_scale) = ours, theirs
    assert scale == expected_scale == 512
    finite = [[n if n < float("inf") else 0 for n in each] for each in (norms, expected_norms)]
    assert [norm > 2 for norm in finite[1]] == [True, False, True, True]
    torch.testing.assert_close(*finite, rtol=1e-5, atol=0)
