"""Fuzzes torch.ops.tbe."""

import itertools
import math
import random

import torch

from support.batches import uniform
from support.harness import FUSED_OPTIMIZERS, HYPER_PARAMETERS, POOLING_MODES, assert_same_bits
from support.reference import STATES
from torch_tbe import PoolingMode, WeightDecayMode

from . import choices
from .choices import FLOAT_DTYPES, chance
from .op_oracle import PARAMETERS, OpOracle
from .spoil import has_memory, rearrange, spoil, tensors_in
from .verdicts import REFUSED, RIGHT, SURVIVED, attempt, refused

OPS = ["lookup", "update", "update", "sparse_gradient", "per_sample_weights_gradient"]


def fuzz_op():
    name = random.choice(OPS)
    op = getattr(torch.ops.tbe, name).default
    valid = _valid_arguments(name)
    unspoilt = {key: _copy(value) for key, value in valid.items()}
    arguments = {each.name: valid[each.name] for each in op._schema.arguments}
    spoilt = random.sample(sorted(arguments), random.choice([0, 1, 1, 1, 1, 2]))
    spoilt += ["tables"] * chance(0.1) + [random.choice(["indices", "offsets"])] * chance(0.2)
    for key in dict.fromkeys(spoilt):
        others = list(tensors_in(valid.values()))
        is_mixed_up = has_memory(valid[key]) and chance(0.1)
        arguments[key] = random.choice(others) if is_mixed_up else spoil(valid[key])

    before = {key: _copy(value) for key, value in arguments.items()}
    result = attempt(lambda: op(**arguments), lambda: list(tensors_in(arguments.values())))
    if refused(result, is_valid=not spoilt):
        return [REFUSED]

    written = {each.name for each in op._schema.arguments if each.is_write}
    for key in arguments.keys() - written if _are_distinct(arguments.values()) else []:
        assert_same_bits(list(tensors_in([arguments[key]])), list(tensors_in([before[key]])))
    oracle = OpOracle(name, before)
    if not (oracle.is_defined(unspoilt) and _are_distinct(arguments.values())):
        return [SURVIVED]
    oracle.check(result, arguments)
    return [RIGHT]


def _copy(value):
    if isinstance(value, list):
        return [_copy(each) for each in value]
    return value.clone(memory_format=torch.contiguous_format) if has_memory(value) else value


def _are_distinct(values):
    tensors = list(tensors_in(values))
    return len(set(map(id, tensors))) == len(tensors)


def _valid_arguments(op):
    """A value for each argument of any op, that suits this one."""
    pooled_only = op == "per_sample_weights_gradient"
    pooling = random.choice(POOLING_MODES[:2] if pooled_only else POOLING_MODES)
    shapes, features = choices.table_shapes(equal_dims=pooling == PoolingMode.NONE)
    optimizer = random.choice(FUSED_OPTIMIZERS)
    decay_mode = choices.decay_mode(optimizer)
    decays_globally = decay_mode == WeightDecayMode.DECOUPLE_GLOBAL
    has_clock = op == "update" or decays_globally
    width = math.gcd(*(dim for _, dim in shapes)) if op == "sparse_gradient" else 1
    buffers, tables = _lay_out(shapes, optimizer, decays_globally, width)

    row_ids = None
    if chance(0.3):  # they only choose the bits of stochastic rounding
        row_ids = torch.tensor([[random.choice([-1, len(buffers)]), 0, 1] for _ in shapes])
        buffers.append(torch.randint(2**62, [max(rows for rows, _ in shapes)]))

    # Now and then a batch that is shared between threads, with long runs of one row.
    most_bags = 3000 if chance(0.01) else 4
    batch = choices.batch([shapes[t][0] for t in features], pooling != PoolingMode.NONE, most_bags)
    dims = [shapes[table][1] for table in features]
    if sizes := batch.batch_size_per_feature_per_rank:
        shape = [sum(sum(each) * dim for each, dim in zip(sizes, dims, strict=True))]
    elif pooling == PoolingMode.NONE:
        shape = [len(batch.indices), dims[0]]
    else:
        shape = [(len(batch.offsets) - 1) // len(features), sum(dims)]

    strided = {
        "tables": tables,
        "feature_tables": torch.tensor(features),
        "indices": batch.indices,
        "offsets": batch.offsets,
        "per_sample_weights": batch.per_sample_weights,
        "feature_requires_grad": batch.feature_requires_grad,
        "output_gradient": uniform(*shape).to(random.choice(FLOAT_DTYPES)),
    }
    constants = HYPER_PARAMETERS[optimizer]
    return {k: rearrange(v) if v is not None and chance(0.2) else v for k, v in strided.items()} | {
        "buffers": buffers,
        "batch_sizes": list(itertools.chain.from_iterable(sizes or [])),
        "pooling_mode": int(pooling),
        "output_shape": shape,
        "output_dtype": random.choice(FLOAT_DTYPES),
        "bounds_check_mode": random.randrange(8),
        "bounds_check_warning": torch.tensor([3]),
        "max_gradient": random.choice([None, 0.5]),
        "optimizer": optimizer.value,
        "parameters": [constants[each] for each in PARAMETERS[optimizer.name]],
        "learning_rate": torch.tensor([0.1], dtype=torch.float64) if has_clock else None,
        "step": torch.tensor([6]) if has_clock else None,
        "seed": random.choice([None, torch.tensor([5])]),
        "max_norm": random.choice([0.0, 1.5]),
        "weight_decay_mode": int(decay_mode),
        "weight_decay": 0.25 if has_clock else 0.0,
        "start_iter": random.choice([0, 7, 8]) if decays_globally else 0,
        "lower_bound": random.choice([0.0, 0.9]) if decays_globally else 0.0,
        "width": width,
        "row_ids": row_ids,
        "grouping": None,
        "skip_bad_batch": False,
        "non_finite_rows": None,
    }


def _lay_out(shapes, optimizer, has_prev_iter, width):
    """A buffer for each quantity, with gaps between tables and rows, and the ops' `tables`."""
    quantities = [("element", random.choice(FLOAT_DTYPES))]
    quantities += [
        (per, random.choice(FLOAT_DTYPES[::2])) for per in STATES[optimizer.name].values()
    ]
    quantities += [("row", torch.int64)] * has_prev_iter
    tables = [[rows, dim, int(chance(0.9))] for rows, dim in shapes]
    buffers = []
    for number, (per, dtype) in enumerate(quantities):
        end = 0
        for table, (rows, dim) in zip(tables, shapes, strict=True):
            length = dim if per == "element" else 1
            offset, stride = (each + width * random.choice([0, 0, 3]) for each in (end, length))
            table += [number, offset, stride]
            # The last row ends with the buffer, where a sanitizer sees any overrun.
            end = offset + (rows - 1) * stride + length if rows else offset
        values = torch.randint(7, [end]) if dtype == torch.int64 else uniform(end)
        buffers.append((values.abs() if number else values).to(dtype))
    return buffers, torch.tensor(tables)
