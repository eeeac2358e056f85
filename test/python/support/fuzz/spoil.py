"""Ways to change an argument. Most make it bad; some leave it valid, but unusual."""

import enum
import math
import random

import torch

INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 7, 8193, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]
FLOATS = [math.nan, math.inf, -math.inf, -1.0, -1e-300, 0.0, 1e-300, 1.0, 1e30, 1e300]
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint32),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    torch.complex64,
]


def is_bad_number(value):
    """No hyper-parameter may be this."""
    return isinstance(value, float | int) and not 0 <= value < math.inf


def spoil(value):
    if isinstance(value, torch.Tensor):
        return random.choice(_TENSOR_FAULTS)(value)
    if isinstance(value, enum.Enum):
        return random.choice([*type(value), -1, "sum", None, torch.int8])
    if isinstance(value, list | tuple):
        return type(value)(_spoil_list(list(value)))
    if isinstance(value, torch.dtype):
        return random.choice(DTYPES)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice([*INTEGERS, value - 1, value + 1, 2**64, 0.5, None])
    if isinstance(value, float):
        return random.choice([*FLOATS, -value, 10**400, "1", None])
    if isinstance(value, str):
        return random.choice(["", "none", "adam", "exact_sgd", value + "\0", "\N{SNOWMAN}" * 999])
    return random.choice([1.0, -1, "", torch.ones(1), torch.ones(1, dtype=torch.int64)])


def _spoil_list(values):
    if not values:
        return [random.choice(INTEGERS) for _ in range(random.randint(1, 4))]
    position = random.randrange(len(values))
    changed = [*values[:position], spoil(values[position]), *values[position + 1 :]]
    return random.choice([[], values[1:], values + values[-1:], values[::-1], *[changed] * 4])


def rearrange(tensor):
    """The same values at other strides, in a storage with garbage between and around them."""
    order = random.sample(range(tensor.dim()), tensor.dim())
    strides, extent = [0] * tensor.dim(), random.randint(1, 3)
    for axis in order:
        strides[axis] = extent
        extent = extent * tensor.shape[axis] + random.randint(0, 2)
    start = random.randint(0, 3)
    garbage = math.nan if tensor.is_floating_point() else 99
    storage = tensor.new_full([start + extent], garbage)
    return storage.as_strided(tensor.shape, strides, start).copy_(tensor.detach())


def _with_extreme_values(tensor):
    values = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
    choices = FLOATS if tensor.is_floating_point() else INTEGERS
    for _ in range(random.choice([1, 1, 3]) if len(values) else 0):
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        values[random.randrange(len(values))] = torch.tensor(random.choice(choices), dtype=wide)
    return values.view(tensor.shape)


def _off_by_one(tensor):
    values = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
    if len(values) and tensor.dtype != torch.bool:
        values[random.randrange(len(values))] += random.choice([-1, 1])
    return values.view(tensor.shape)


def _resized(tensor):
    if tensor.dim() == 0:
        return tensor[None]
    axis = random.randrange(tensor.dim())
    size = tensor.shape[axis]
    length = random.choice([0, max(size - 1, 0), size + 1, 2 * size])
    return torch.cat([tensor] * 2, axis).narrow(axis, 0, min(length, 2 * size)).clone()


def _expanded(tensor):
    """One element, repeated to the same shape or to one too large for any memory."""
    shape = list(tensor.shape) or [1]
    if random.random() < 0.5:
        shape[random.randrange(len(shape))] = 3 * 2**40
    return tensor.new_ones(1).expand(shape)


def _misaligned(tensor):
    if tensor.numel() == 0:
        return tensor
    memory = bytearray(tensor.numel() * tensor.itemsize + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def _freed(tensor):
    """As FSDP and offloading leave a tensor: with its shape, but without its memory."""
    padded = tensor.new_zeros(tensor.numel() + 1)
    view = padded[random.randint(0, 1) :][: tensor.numel()].view(tensor.shape)
    padded.untyped_storage().resize_(0)
    return view


def _negated_lazily(tensor):
    """As the imaginary part of a conjugate is."""
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


_TENSOR_FAULTS = [
    *[_with_extreme_values] * 5,
    *[_off_by_one] * 3,
    *[lambda tensor: tensor.to(random.choice(DTYPES))] * 3,
    *[_resized] * 2,
    lambda tensor: tensor.unsqueeze(random.randint(0, tensor.dim())),
    lambda tensor: tensor.flatten() if tensor.dim() > 1 else tensor.new_ones(()),
    lambda tensor: tensor.flip(list(range(tensor.dim()))),
    lambda tensor: tensor.to("meta"),
    lambda tensor: tensor.to_sparse(),
    lambda tensor: tensor.float().to_mkldnn() if tensor.dim() else None,
    lambda tensor: torch.nested.nested_tensor([tensor, tensor]),
    lambda tensor: None,
    _expanded,
    _misaligned,
    _freed,
    _negated_lazily,
    rearrange,
]


def has_memory(value):
    """Whether `value` is a tensor that torch can copy."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    if value.is_meta or value.is_nested or value.numel() > 2**30:
        return False
    return value.numel() == 0 or value.untyped_storage().nbytes() > 0


def tensors_in(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif has_memory(value):
            yield value
