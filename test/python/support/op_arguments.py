"""Valid arguments for each public op, for a test to spoil."""

import torch

from support.batches import uniform
from support.harness import DEVICE

OPS = ["lookup", "update", "sparse_gradient", "per_sample_weights_gradient"]
PACKED_LOOKUP = "lookup_packed"  # whose buffers and tables are of another kind


def on_device(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def layout(rows=5, dim=4, buffer=0, offset=12, stride=4):
    """Two tables with weights, a row state and prev_iter; the arguments describe the second."""
    return torch.tensor(
        [
            [3, 4, 1, 0, 0, 4, 1, 0, 1, 2, 0, 1],
            [rows, dim, 1, buffer, offset, stride, 1, 3, 1, 2, 3, 1],
        ]
    )


def takes(op):
    return [argument.name for argument in getattr(torch.ops.tbe, op).default._schema.arguments]


def arguments_of(op, variable=False):
    shape = [16] if variable else [2, 8]
    values = {
        "buffers": [uniform(32).to(DEVICE), on_device([0.5] * 8), on_device([1] * 8)],
        "tables": layout(),
        "feature_tables": torch.tensor([0, 1]),
        "indices": on_device([2, 0, 2, 4, 1]),
        "offsets": on_device([0, 2, 3, 3, 5]),
        "per_sample_weights": uniform(5).to(DEVICE),
        "batch_sizes": [1, 0, 2, 1] if variable else [],
        "pooling_mode": 0,
        "output_shape": shape,
        "output_dtype": torch.float32,
        "output_gradient": uniform(*shape).to(DEVICE),
        "max_gradient": 0.5,
        "bounds_check_mode": 1,
        "bounds_check_warning": on_device([0]),
        "optimizer": "exact_row_wise_adagrad",
        "parameters": [0.1],
        "learning_rate": on_device([0.1], torch.float64),
        "step": on_device([4]),
        "seed": on_device([7]),
        "weight_decay_mode": 5,
        "weight_decay": 0.5,
        "width": 4,
        "row_ids": torch.tensor([[-1, 0, 0], [2, 3, 1]]),
    }
    if op == PACKED_LOOKUP:  # the same two tables, with 8 and with 4 bits
        values["buffers"] = [torch.randint(64, [128], dtype=torch.uint8, device=DEVICE)]
        values["tables"] = torch.tensor(
            [[3, 4, 3, -1, 0, 0, 0, 0, 3, 0, -1, 0], [5, 4, 4, -1, 0, 0, 0, 24, 5, 0, -1, 0]]
        )
    return {name: values[name] for name in takes(op) if name in values}
