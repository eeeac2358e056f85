"""Reads packed rows without the code under test, and makes trainers for served copies."""

import numpy as np
import torch

from torch_tbe import EmbeddingTables, OptimType, Table

BITS = {"int8": 8, "int4": 4, "int2": 2}
FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DTYPES = [*FLOATS, *BITS]
MIXED = {"user": "int4", "item": "fp16", "url": "int8"}


def scales_of(packed):
    return torch.from_numpy(packed[:, :2].numpy().copy().view("<f2").astype(np.float64))


def unpack(packed, dtype, dim):
    """In float64, by the layout that docs/formats.md gives."""
    if dtype in FLOATS:
        return packed.clone().view(FLOATS[dtype]).double()
    bits = np.unpackbits(packed[:, 4:].numpy(), axis=1, bitorder="little")
    digits = bits[:, : dim * BITS[dtype]].reshape(len(packed), dim, BITS[dtype])
    codes = torch.from_numpy(digits @ 2 ** np.arange(BITS[dtype]))
    return scales_of(packed) * codes + scales_of(packed[:, 2:])


def model_tables(**of_url):
    return [
        Table("user", 300, 12),
        Table("item", 200, 7, {"liked": "mean", "seen": "none"}, padding_idx=0),
        Table("url", None, 20, **{"expire_after": 3} | of_url),
    ]


def trainer(kind=EmbeddingTables, tables=None, **options):
    defaults = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "update_on": "step"}
    return kind(tables or model_tables(), **defaults | {"track_changes": True} | options)


def batch_of(step, bags=6):
    """The ids of "url" drift, so that some stay, some are new and some expire."""
    generator = torch.Generator().manual_seed(step)

    def ids(high, *shape):
        return torch.randint(high, shape, generator=generator)

    urls = (ids(12, bags, 2) + 3 * step - 4) * 0x3779B97F4A7C15
    return {
        "user": ids(300, bags),
        "liked": ids(200, bags, 3) * ids(2, bags, 3),
        "seen": ids(200, bags, 2),
        "url": torch.cat([urls, torch.full((bags, 1), -1)], 1),
    }


def train(tables, steps):
    for step in steps:
        sum((rows - 1).square().sum() for rows in tables(batch_of(step)).values()).backward()
        tables.fused_optimizer.step()
    return tables


def assert_same(served, expected, steps=range(12)):
    """Bit for bit: the rows, their ids, and what lookups read."""
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(served.row_ids(), expected.row_ids(), **exact)
    torch.testing.assert_close(served.packed_rows(), expected.packed_rows(), **exact)
    for step in steps:
        torch.testing.assert_close(served(batch_of(step)), expected(batch_of(step)), **exact)
