"""Arguments that cannot be read, such as freed or misaligned tensors, are refused by name."""

import pytest
import torch

from support.batches import batch_of
from support.harness import DEVICE, OP_ERRORS, assert_same_bits, make_module, snapshot
from support.kinds import KINDS, make_kind
from support.op_arguments import OPS, arguments_of
from torch_tbe import OptimType, TableBatchedEmbeddingBags, WeightDecayMode

TABLES = [(5, 4), (3, 2)]


def freed(tensor):
    """As offloading leaves a view: its address is not null, but there is no memory."""
    view = tensor.repeat(2, *[1] * (tensor.dim() - 1))[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


def misaligned(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@pytest.mark.parametrize("op", OPS)
def test_any_tensor_without_its_memory_is_refused(op):
    arguments = arguments_of(op)
    spoilt = {name: freed(value) for name, value in arguments.items() if torch.is_tensor(value)}
    spoilt["buffers"] = [freed(buffer) for buffer in arguments["buffers"]]
    for name, value in spoilt.items():
        with pytest.raises(OP_ERRORS, match=f"{name} must have memory"):
            getattr(torch.ops.tbe, op)(**arguments | {name: value})


@pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU the ops do not wait to read these")
@pytest.mark.parametrize("op", ["lookup", "update", "per_sample_weights_gradient"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("learning_rate", each) for each in (-1, torch.nan, torch.inf)]
    + [("step", each) for each in (-1, 2**63 - 1)],
)
def test_a_bad_learning_rate_or_step_is_refused(op, name, value):
    arguments = arguments_of(op)
    arguments[name].fill_(value)
    with pytest.raises(OP_ERRORS, match=f"{name} is .*; allowed"):
        getattr(torch.ops.tbe, op)(**arguments)


@pytest.mark.parametrize("name", ["indices", "offsets"])
def test_ids_inside_a_buffer_that_is_written_are_refused(name):
    arguments = arguments_of("update")
    arguments[name] = arguments["buffers"][2][3:].copy_(arguments[name])
    with pytest.raises(OP_ERRORS, match="must not share memory with buffers"):
        torch.ops.tbe.update(**arguments)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("tables", lambda t: t[:, :1].expand(-1, 3 * 2**40), "columns; allowed are at most"),
        ("tables", misaligned, "tables is not aligned"),
        ("feature_tables", misaligned, "feature_tables is not aligned"),
        ("step", misaligned, "step (is not aligned|must be on)"),
    ],
)
def test_a_description_that_cannot_be_read_is_refused(name, spoil, message):
    arguments = arguments_of("update")
    with pytest.raises(OP_ERRORS, match=message):
        torch.ops.tbe.update(**arguments | {name: spoil(arguments[name])})


@pytest.mark.parametrize("value", [10**400, torch.ones(2), 1j], ids=["huge", "vector", "complex"])
def test_a_hyper_parameter_that_is_no_float_is_named(value):
    with pytest.raises(ValueError, match=r"(?s)eps is .*; allowed are the numbers"):
        make_module(TABLES, eps=value)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("weights_dev", freed, "not a dense tensor with data"),
        ("iter", freed, "not a dense tensor with data"),
        ("_optimizer_name", lambda t: t[:1].expand(2**42), "the module needs integers"),
        ("prev_iter_dev", lambda t: t + 0.5, "it must hold integers"),
    ],
)
def test_a_damaged_state_dict_loads_nothing(key, spoil, message):
    options = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE_GLOBAL}
    module, saved = make_module(TABLES, **options), make_module(TABLES, **options).state_dict()
    before = snapshot(module)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(saved | {key: spoil(saved[key])})
    assert_same_bits(snapshot(module), before)


@pytest.mark.parametrize("spoil", [freed, lambda t: None, lambda t: t[0], torch.Tensor.float])
@pytest.mark.parametrize(
    "name", ["pruned_indices", "pruned_indices_offsets", "logical_table_ids", "buffer_ids"]
)
def test_rows_are_reset_only_by_vectors_of_integers(name, spoil):
    arguments = {
        "pruned_indices": torch.tensor([1]),
        "pruned_indices_offsets": torch.tensor([0, 1]),
        "logical_table_ids": torch.tensor([0]),
        "buffer_ids": torch.tensor([0]),
    }
    arguments[name] = spoil(arguments[name])
    with pytest.raises(ValueError, match=f"^{name} "):
        make_module(TABLES).reset_embedding_weight_momentum(**arguments)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("indices", freed),
        ("offsets", freed),
        ("offsets", misaligned),
        ("feature_requires_grad", freed),
        ("feature_requires_grad", torch.Tensor.to_sparse),
        ("feature_requires_grad", torch.Tensor.tolist),
        ("batch_size_per_feature_per_rank", lambda _: [1, 1]),
        ("batch_size_per_feature_per_rank", lambda _: [[1], [None]]),
    ],
)
def test_forward_names_an_argument_that_it_cannot_read(name, spoil, kind, tmp_path):
    arguments = batch_of([[1], [2]], feature_requires_grad=torch.ones(2)).arguments()
    with pytest.raises((*OP_ERRORS, TypeError), match=name):
        make_kind(kind, TABLES, tmp_path)(**arguments | {name: spoil(arguments[name])})


def test_a_stored_modules_state_dict_loads_whole_whatever_the_shapes_of_its_scalars():
    module = make_kind("in a hash store", TABLES)
    rate = torch.tensor([0.5], dtype=torch.float64)
    module.load_state_dict(
        module.state_dict() | {"iter": torch.tensor([[0]]), "learning_rate_tensor": rate}
    )
    assert module.get_learning_rate() == module.learning_rate_tensor.item() == 0.5


@pytest.mark.parametrize("position", [0, 1], ids=["ids", "values"])
def test_a_lazy_view_refuses_a_tensor_without_its_memory(position):
    arguments = [torch.tensor([1, 2]), torch.ones(2, 4)]
    arguments[position] = freed(arguments[position])
    view = make_kind("in a hash store", TABLES).split_embedding_weights()[0]
    with pytest.raises(ValueError, match="not a dense tensor with data"):
        view[arguments[0]] = arguments[1]


def test_the_size_of_all_buffers_is_asked_for_before_any_is_filled():
    """Else buffers that each fit would get the process killed. 256 TiB is the weights' alone."""
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 768\.0 TiB"):
        TableBatchedEmbeddingBags([(2**33 - 1, 8192)], optimizer=OptimType.ADAM, device="cpu")
