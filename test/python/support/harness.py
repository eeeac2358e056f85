"""Runs the module beside the reference, on the device that TBE_TEST_DEVICE names."""

import os

import pytest
import torch

from support.batches import copy_with_layout, random_batch, uniform
from support.reference import STATES, Reference
from torch_tbe import OptimType, PoolingMode, SparseType, TableBatchedEmbeddingBags, build_info

DEVICE = torch.device(os.environ.get("TBE_TEST_DEVICE", "cpu"))

# Which of the two a C++ exception becomes depends on the version of torch.
OP_ERRORS = (ValueError, RuntimeError)

DTYPES = {
    SparseType.FP32: torch.float32,
    SparseType.FP16: torch.float16,
    SparseType.BF16: torch.bfloat16,
}
PRECISIONS = list(DTYPES)
POOLED_MODES = [PoolingMode.SUM, PoolingMode.MEAN]
POOLING_MODES = [*POOLED_MODES, PoolingMode.NONE]
FUSED_OPTIMIZERS = [OptimType[name] for name in STATES if name != "NONE"]

# A large eps and betas far from 1 keep the rules from magnifying rounding errors, and a large
# rate makes every term of a rule count: so one tight tolerance serves them all.
_ADAGRAD = {"learning_rate": 0.1, "eps": 0.1}
_ADAM = {**_ADAGRAD, "beta1": 0.8, "beta2": 0.9}
HYPER_PARAMETERS = {
    OptimType.EXACT_SGD: {"learning_rate": 0.1},
    OptimType.EXACT_ADAGRAD: _ADAGRAD,
    OptimType.EXACT_ROWWISE_ADAGRAD: _ADAGRAD,
    OptimType.ADAM: _ADAM,
    OptimType.PARTIAL_ROWWISE_ADAM: _ADAM,
    OptimType.LAMB: _ADAM,
    OptimType.PARTIAL_ROWWISE_LAMB: _ADAM,
    OptimType.LARS_SGD: {"learning_rate": 0.1, "momentum": 0.7, "eta": 0.5},
    OptimType.FTRL: {**_ADAGRAD, "ftrl_l1": 0.3, "ftrl_l2": 0.5},
    OptimType.RMSPROP: {**_ADAGRAD, "alpha": 0.8},
    OptimType.NONE: {},
}

# The error allowed to FP32 arithmetic on values of order one: a few dozen roundings.
FP32_SLACK = 32 * torch.finfo(torch.float32).eps

# Options that say how values are stored or faults reported; the reference has no use for them.
_MODULE_ONLY_OPTIONS = {
    "weights_precision",
    "output_dtype",
    "optimizer_state_dtypes",
    "stochastic_rounding",
    "bounds_check_mode",
    "table_names",
}


def assert_close(actual, expected, what="values", *, stochastic=False, scale=1.0):
    """`actual` is `expected`, computed in FP32 from terms of size `scale` and stored once."""
    assert actual.shape == expected.shape, what
    spacing = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach().cpu().double(),
        rtol=FP32_SLACK + (spacing if stochastic else spacing / 2),
        atol=FP32_SLACK * scale,
        msg=lambda details: f"{what}: {details}",
    )


def assert_same_bits(actual, expected):
    """Compares two lists of tensors as bytes, which tells 0 from -0."""
    for number, (left, right) in enumerate(zip(actual, expected, strict=True)):
        assert (left.dtype, left.shape) == (right.dtype, right.shape), f"tensor {number}"
        assert torch.equal(_bytes_of(left), _bytes_of(right)), f"tensor {number} differs"


def _bytes_of(tensor):
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype)
    return packed.copy_(tensor.detach().flatten()).view(torch.uint8)


def need_rocksdb():
    """A machine with a GPU may lack it. Anywhere else, a test that needs it fails."""
    if DEVICE.type == "cuda" and not build_info()["rocksdb"]:
        pytest.skip("this build has no RocksDB")


def with_hyper_parameters(options):
    return HYPER_PARAMETERS[options.get("optimizer", OptimType.EXACT_SGD)] | options


def make_module(tables, fill=uniform, **options):
    """A module on the test device; `fill(rows, dim)` gives each table's weights."""
    module = TableBatchedEmbeddingBags(tables, device=DEVICE, **with_hyper_parameters(options))
    with torch.no_grad():
        for weights in module.split_embedding_weights():
            weights.copy_(fill(*weights.shape))
    return module


def snapshot(module):
    """Copies of every table's weights, then of every table's states."""
    states = [state for table in module.split_optimizer_states() for state in table]
    return [copy_to_cpu(each) for each in (*module.split_embedding_weights(), *states)]


def copy_to_cpu(tensor):
    return tensor.detach().to("cpu", copy=True)


def run_step(module, batch, gradient=uniform):
    """One unchecked step; `gradient(*shape)` gives the output's gradient. Returns the output."""
    output = module(**batch.arguments(DEVICE))
    output.backward(gradient(*output.shape).to(output))
    return output.detach().cpu()


class CheckedModule:
    """A module whose every result is compared with the reference's.

    After each comparison the reference takes over the values that the module stored. Every step
    is thus held to the error of one step, however long the run and however coarse the weights.
    """

    def __init__(self, tables, fill=uniform, **options):
        self.module = make_module(tables, fill, **options)
        self.output_dtype = DTYPES[options.get("output_dtype", SparseType.FP32)]
        self.stochastic = options.get("stochastic_rounding", True)
        self.reference = Reference(
            self.module.split_embedding_weights(),
            **{
                name: value
                for name, value in with_hyper_parameters(options).items()
                if name not in _MODULE_ONLY_OPTIONS
            },
        )
        self.feature_rows = [tables[table][0] for table in self.reference.feature_table_map]

    def random_batch(self, **shape):
        return random_batch(self.feature_rows, **shape)

    def train(self, steps=3, **shape):
        for _ in range(steps):
            self.step(self.random_batch(**shape))

    def step(self, batch, gradient=uniform):
        """Checks forward and backward, and returns the output."""
        output, backward = self.forward(batch)
        backward(gradient)
        return output

    def forward(self, batch):
        """Checks the output. Returns it, and a function that runs and checks its backward."""
        arguments = batch.arguments(DEVICE)
        output = self.module(**arguments)
        lookup = self.reference.forward(**batch.arguments())
        assert (output.dtype, output.device.type) == (self.output_dtype, DEVICE.type)
        assert_close(output, lookup.output, "output")

        def backward(gradient=uniform, retain_graph=False):
            values = gradient(*output.shape).to(output.dtype)
            self.module.zero_grad()
            output.backward(copy_with_layout(values, DEVICE), retain_graph=retain_graph)
            expected = self.reference.backward(lookup, values)
            if batch.per_sample_weights is not None:
                self._check_per_sample_gradient(arguments["per_sample_weights"], expected)
            if self.reference.optimizer == "NONE":
                self._check_sparse_gradient(expected)
                self.check_tables(changed_rows=[ids[:0] for ids in expected.ids])
            else:
                assert self.module.get_optimizer_step() == self.reference.updates
                self.check_tables(changed_rows=expected.ids)

        return output.detach().cpu(), backward

    def set_learning_rate(self, learning_rate):
        self.module.set_learning_rate(learning_rate)
        self.reference.learning_rate = learning_rate

    def set_optimizer_step(self, updates):
        self.module.set_optimizer_step(updates)
        self.reference.updates = updates

    def check_tables(self, changed_rows=None):
        """Weights and states are close in `changed_rows` (default: all) and equal elsewhere."""
        all_states = self.module.split_optimizer_states()
        for table, weights in enumerate(self.module.split_embedding_weights()):
            expected = {"weights": self.reference.weights[table], **self.reference.states[table]}
            rows = slice(None) if changed_rows is None else changed_rows[table]
            for name, stored in zip(expected, [weights, *all_states[table]], strict=True):
                what = f"{name} of table {table} after {self.reference.updates} updates"
                self._check_and_adopt(copy_to_cpu(stored), expected[name], rows, what)

    def _check_and_adopt(self, stored, expected, rows, what):
        if stored.is_floating_point():
            assert_close(stored[rows], expected[rows], what, stochastic=self.stochastic)
            expected[rows] = stored[rows].double()
        else:
            assert stored.dtype == torch.int64, what
        assert torch.equal(stored, expected.to(stored.dtype)), what

    def _check_per_sample_gradient(self, per_sample_weights, expected):
        # Each is a dot product along a row, whose partial sums grow as the root of its length.
        scale = max(table.shape[1] for table in self.reference.weights) ** 0.5
        actual, per_sample_weights.grad = per_sample_weights.grad, None
        assert_close(actual, expected.per_sample_weights, "per-sample gradient", scale=scale)

    def _check_sparse_gradient(self, expected):
        all_weights = self.module.split_embedding_weights()
        for table, gradient in enumerate(self.module.split_embedding_gradients()):
            what = f"gradient of table {table}"
            weights = all_weights[table]
            assert (gradient.shape, gradient.dtype) == (weights.shape, torch.float32), what
            assert torch.equal(gradient._indices().cpu(), expected.ids[table][None]), what
            assert_close(gradient._values(), expected.rows[table], what)
