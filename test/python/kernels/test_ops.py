"""torch.ops.tbe called directly: what the ops declare to torch, and what they refuse."""

import pytest
import torch

from support.harness import OP_ERRORS, assert_same_bits
from support.op_arguments import OPS, PACKED_LOOKUP, arguments_of, layout, on_device, takes

ALL_OPS = [*OPS, PACKED_LOOKUP]


def test_every_op_is_listed_here():
    names = torch._C._dispatch_get_all_op_names()
    assert {name for name in names if name.startswith("tbe::")} == {f"tbe::{op}" for op in ALL_OPS}


@pytest.mark.parametrize("variable", [False, True], ids=["fixed", "variable"])
@pytest.mark.parametrize("op", ALL_OPS)
def test_opcheck(op, variable):
    arguments = arguments_of(op, variable)
    report = torch.library.opcheck(getattr(torch.ops.tbe, op).default, (), arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_of_the_private_op():
    report = torch.library.opcheck(
        torch.ops._tbe.snapshot.default, (on_device([0.1]), on_device([0]))
    )
    assert set(report.values()) == {"SUCCESS"}


# An argument, how it is spoilt, and what the message must say.
FAULTS = [
    ("buffers", lambda b: [b[0][:31], *b[1:]], "do not fit"),
    ("buffers", lambda b: [b[0].double(), *b[1:]], "float64"),
    ("buffers", lambda b: [b[0].repeat(2)[::2], *b[1:]], "contiguous"),
    ("tables", lambda _: layout(rows=6), "do not fit"),
    ("tables", lambda _: layout(rows=2**62), "rows"),
    ("tables", lambda _: layout(dim=0), "dim 0"),
    ("tables", lambda _: layout(buffer=3), "buffer 3"),
    ("tables", lambda _: layout(offset=-1), "do not fit"),
    ("tables", lambda _: layout(stride=3), "do not fit"),
    ("tables", lambda t: t[:, :5], "columns"),
    ("tables", lambda t: t.int(), "tables must be int64"),
    ("feature_tables", lambda t: t + 1, "uses table 2"),
    ("indices", lambda t: t.float(), "indices must be int32 or int64"),
    ("offsets", lambda t: t[:4], "offsets has 4 entries"),
    ("per_sample_weights", lambda t: t[:4], "per_sample_weights has 4 entries"),
    ("batch_sizes", lambda _: [5, -1], "is -1"),
    ("pooling_mode", lambda _: 3, "pooling_mode is 3"),
    ("output_shape", lambda _: [2, 9], "output_shape"),
    ("output_dtype", lambda _: torch.int32, "output_dtype"),
    ("output_gradient", lambda t: t[:1], "output_gradient has shape"),
    ("max_gradient", lambda _: float("nan"), "max_gradient"),
    ("bounds_check_mode", lambda _: 8, "bounds_check_mode is 8"),
    ("bounds_check_warning", lambda _: None, "needs bounds_check_warning"),
    ("optimizer", lambda _: "shampoo", "unknown optimizer"),
    ("parameters", lambda _: [], "takes 1 parameters"),
    ("parameters", lambda _: [-1.0], "eps is -1"),
    ("learning_rate", lambda t: t.float(), "learning_rate must be float64"),
    ("step", lambda t: t[:0], "step must have one element"),
    ("seed", lambda t: t.int(), "seed must be int64"),
    ("weight_decay_mode", lambda _: 3, "weight_decay_mode 3"),
    ("weight_decay", lambda _: -1.0, "weight_decay is -1"),
    ("row_ids", lambda t: t[:1], "row_ids has shape"),
    ("row_ids", lambda t: t.int(), "row_ids must be int64"),
    ("row_ids", lambda t: t.where(t != 2, 1), "row_ids must be int64"),
    ("row_ids", lambda t: t.where(t != 3, 4), "row_ids of table 1 .* do not fit"),
    ("width", lambda _: 3, "width 3"),
]
PACKED_FAULTS = [
    ("buffers", lambda b: [b[0][:79]], "do not fit"),
    ("buffers", lambda b: [b[0].float()], "float32"),
    ("buffers", lambda b: [b[0].repeat(2)[::2]], "contiguous"),
    ("buffers", lambda b: b * 2, "with 2 buffers it must have 17"),
    ("tables", lambda t: t.int(), "tables must be int64"),
    ("checked_blocks", lambda _: torch.ones(2, dtype=torch.uint8, device="cpu"), "with 1 entries"),
    *(fault for fault in FAULTS if fault[0] not in ("buffers", "tables")),
]


@pytest.mark.parametrize(
    ("op", "name", "spoil", "message"),
    [
        (op, *fault)
        for op in ALL_OPS
        for fault in (PACKED_FAULTS if op == PACKED_LOOKUP else FAULTS)
        if fault[0] in takes(op)
    ],
)
def test_a_bad_argument_is_refused_with_nothing_changed(op, name, spoil, message):
    arguments = arguments_of(op)
    arguments[name] = spoil(arguments.get(name))
    tensors = arguments["buffers"] + [v for v in arguments.values() if torch.is_tensor(v)]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(OP_ERRORS, match=message):
        getattr(torch.ops.tbe, op)(**arguments)
    assert_same_bits(tensors, before)
