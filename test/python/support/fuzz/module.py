"""Fuzzes the module, beside a plain twin that is checked against the reference."""

import contextlib
import dataclasses
import random
import tempfile

import torch

from support.batches import Batch, uniform
from support.harness import (
    FUSED_OPTIMIZERS,
    POOLING_MODES,
    PRECISIONS,
    CheckedModule,
    assert_same_bits,
    with_hyper_parameters,
)
from torch_tbe import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    TableBatchedEmbeddingBags,
)
from torch_tbe._config.optim_type import rule_of
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

from . import choices
from .choices import chance
from .spoil import has_memory, is_bad_number, rearrange, spoil, tensors_in
from .verdicts import REFUSED, RIGHT, SURVIVED, attempt, refused

CALLS_PER_MODULE = 12
LOCATIONS = [each for each in EmbeddingLocation if each != EmbeddingLocation.MTIA]
NUMBERS = ["eps", "beta1", "beta2", "momentum", "eta", "weight_decay", "max_norm"]


def fuzz_module():
    with contextlib.ExitStack() as cleanup:
        trial = (StoredTrial if chance(0.25) else InMemoryTrial)(cleanup)
        calls = [
            *[trial.step] * 6,
            *[trial.load] * 2,
            *[trial.construct] * 2,
            trial.prefetch,
            trial.set_hyper_parameters,
            trial.change_rows,
        ]
        return [call() for call in random.choices(calls, k=CALLS_PER_MODULE)]


def views_of(module):
    states = [state for table in module.split_optimizer_states() for state in table]
    return [*module.split_embedding_weights(), *states]


def snapshot(module):
    return [view[:].detach().clone() for view in views_of(module)]


class Trial:
    """Each call leaves `module` and `twin` equal again, or the next step would fail."""

    optimizers = FUSED_OPTIMIZERS

    def __init__(self, cleanup):
        self.cleanup = cleanup
        self.pooling = random.choice(POOLING_MODES)
        self.shapes, features = choices.table_shapes(self.pooling == PoolingMode.NONE)
        optimizer = random.choice(self.optimizers)
        self.is_fused = optimizer != OptimType.NONE
        decay_mode, clips = choices.decay_mode(optimizer), chance(0.3)
        self.options = with_hyper_parameters(
            {
                "feature_table_map": features,
                "pooling_mode": self.pooling,
                "optimizer": optimizer,
                "weights_precision": random.choice(PRECISIONS),
                "output_dtype": random.choice(PRECISIONS),
                "bounds_check_mode": random.choice(list(BoundsCheckMode)),
                "weight_decay_mode": decay_mode,
                "weight_decay": 0.25 * bool(decay_mode or rule_of(optimizer).decay_in_formula),
                "max_norm": random.choice([0.0, 1.5]) * self.is_fused,
                "gradient_clipping": clips,
                "max_gradient": 0.5 if clips else 1.0,
                "stochastic_rounding": chance(0.5),
            }
        )
        self.twin = CheckedModule(self.shapes, **self.options)
        cache = {"cache_sets": 1, "cache_algorithm": random.choice(list(CacheAlgorithm))}
        self.arguments = self.options | cache | self._own_arguments()
        self.module = self._make(self.arguments)
        self._copy_twin()

    def _observe(self):
        scalars = [self.module.get_optimizer_step(), self.module.get_learning_rate()]
        return [*snapshot(self.module), torch.tensor(scalars, dtype=torch.float64)]

    def _batch(self):
        return choices.batch(self.twin.feature_rows, self.pooling != PoolingMode.NONE)

    def _spoil_batch(self, arguments):
        spoilt = random.sample(sorted(arguments), random.choice([0, 1, 1, 2]))
        for name in spoilt:
            arguments[name] = spoil(arguments[name])
        return spoilt

    def prefetch(self):
        """It has no result; the steps that follow show that it did no harm."""
        names = ["indices", "offsets", "batch_size_per_feature_per_rank"]
        arguments = {k: v for k, v in dataclasses.asdict(self._batch()).items() if k in names}
        spoilt = self._spoil_batch(arguments)
        result = attempt(lambda: self.module.prefetch(**arguments), self._observe)
        return REFUSED if refused(result, is_valid=not spoilt) else SURVIVED

    def step(self):
        arguments = dataclasses.asdict(self._batch())
        spoilt = self._spoil_batch(arguments)
        given = list(tensors_in(arguments.values()))
        for tensor in given:
            tensor.requires_grad_(tensor.is_floating_point())
        before = [tensor.clone() for tensor in given]

        output = attempt(lambda: self.module(**arguments), self._observe)
        if refused(output, is_valid=not spoilt):
            return REFUSED
        gradient = uniform(*output.shape).to(output.dtype)
        self.module.zero_grad()
        output.backward(rearrange(gradient) if chance(0.3) else gradient)
        assert_same_bits(given, before)

        weights = arguments["per_sample_weights"]
        if weights is not None and not (weights.abs() <= 1).all():
            self._copy_twin()
            return SURVIVED
        plain = {k: v.detach().clone() if has_memory(v) else v for k, v in arguments.items()}
        if plain["feature_requires_grad"] is not None:
            plain["feature_requires_grad"] = plain["feature_requires_grad"].bool()
        expected = self.twin.step(Batch(**plain), lambda *shape: gradient)
        assert_same_bits([output, *snapshot(self.module)], [expected, *snapshot(self.twin.module)])
        if not self.is_fused:
            gradients = [m.split_embedding_gradients() for m in (self.module, self.twin.module)]
            assert_same_bits(*([each.to_dense() for each in of_one] for of_one in gradients))
        return RIGHT

    def load(self):
        """The state dict has other values than the module, so that any part of it shows."""
        saved = {
            k: v.as_subclass(torch.Tensor).clone() for k, v in self.module.state_dict().items()
        }
        for name, tensor in saved.items():
            if self._loads_any(name):
                tensor += 1
        name = random.choice(sorted(saved))
        if chance(0.1):
            del saved[name]
        else:
            saved[name] = spoil(saved[name])
        strict = chance(0.5)
        result = attempt(lambda: self.module.load_state_dict(saved, strict), self._observe)
        if refused(result, is_valid=False):
            return REFUSED
        for key, loaded in self.module.state_dict().items():
            if not key.startswith("_") and loaded.numel():
                # A value that its place cannot hold, such as a step of 0.5, must not pass.
                given = saved[key].reshape(loaded.shape)
                if loaded.is_floating_point():
                    assert_same_bits([loaded], [given.to(loaded.dtype)])
                else:
                    assert loaded.flatten().tolist() == given.flatten().tolist(), key
        self._run_unchecked(self.module)
        self._copy_twin()
        return RIGHT

    def _run_unchecked(self, module):
        rows = [min(module.embedding_specs[table][0], 999) for table in module.feature_table_map]
        batch = choices.batch(rows, module.pooling_mode != PoolingMode.NONE)
        output = module(**batch.arguments())
        if output.requires_grad:  # not if all tables are frozen
            output.sum().backward()

    def construct(self):
        arguments = {
            **dict.fromkeys(["learning_rate", "initial_accumulator_value", *NUMBERS], 0.0),
            "table_names": [f"table {number}" for number in range(len(self.shapes))],
            **self.arguments,
        }
        name = random.choice(["embedding_specs"] * 4 + sorted(arguments))
        arguments[name] = spoil(arguments[name])
        # Such tables might fit, and take long to fill. test_limits.py has those that do not.
        specs = [spec for spec in arguments["embedding_specs"] if len(spec) in (2, 4)]
        if any(isinstance(spec[0], int) and 2**20 < spec[0] < 2**33 for spec in specs):
            return self.construct()
        module = attempt(lambda: self._make(arguments), list)
        if refused(module, is_valid=False):
            return REFUSED
        is_signed = name.startswith("ssd_") or name == "cache_load_factor"
        assert is_signed or not is_bad_number(arguments[name]), f"{name}={arguments[name]} passed"
        self._run_unchecked(module)
        return SURVIVED

    def set_hyper_parameters(self):
        value = spoil(0.5)
        name = random.choice([*NUMBERS, "lr", "start_iter", "lower_bound", "no such name"])
        call = random.choice(
            [
                lambda module: module.set_learning_rate(value),
                lambda module: module.set_optimizer_step(spoil(3)),
                lambda module: module.freeze([0, spoil(0)]),
                *[lambda module: module.update_hyper_parameters({"lr": 0.5, name: value})] * 3,
            ]
        )
        if refused(attempt(lambda: call(self.module), self._observe), is_valid=False):
            return REFUSED
        assert not is_bad_number(self.module.get_learning_rate())
        assert not is_bad_number(self.module.get_optimizer_step())
        self._run_unchecked(self.module)
        self.module = self._make(self.arguments)
        self._copy_twin()
        return SURVIVED


class InMemoryTrial(Trial):
    optimizers = (*FUSED_OPTIMIZERS, OptimType.NONE)

    def _own_arguments(self):
        specs = [(*shape, random.choice(LOCATIONS), ComputeDevice.CPU) for shape in self.shapes]
        return {"embedding_specs": specs, "cache_load_factor": 0.2}

    def _make(self, arguments):
        return TableBatchedEmbeddingBags(**arguments)

    def _copy_twin(self):
        self.module.load_state_dict(self.twin.module.state_dict())

    def _loads_any(self, key):
        return not key.startswith("_")

    def change_rows(self):
        feature = random.randrange(len(self.twin.feature_rows))
        rows = self.twin.feature_rows[feature]
        ids = torch.randint(max(rows, 1), [min(rows, 3)])
        arguments = [
            ids,
            torch.tensor([0, 0, len(ids)]),
            torch.tensor([feature] * 2),
            torch.arange(2),
        ]
        position = random.choice([None, 0, 1, 2, 3])
        if position is not None:
            arguments[position] = spoil(arguments[position])
        result = attempt(
            lambda: self.module.reset_embedding_weight_momentum(*arguments), self._observe
        )
        if refused(result, is_valid=position is None):
            return REFUSED

        expected = self.twin.module.split_embedding_weights()
        expected = [weights.clone() for weights in expected]
        ids, bounds, features, groups = (each.tolist() for each in arguments)
        for its_feature, group in zip(features, groups, strict=True):
            table = self.options["feature_table_map"][its_feature]
            expected[table][ids[bounds[group] : bounds[group + 1]]] = 0
        assert_same_bits(snapshot(self.module)[: len(expected)], expected)
        self._copy_twin()
        return RIGHT


class StoredTrial(Trial):
    def _own_arguments(self):
        self.is_on_disk = chance(0.1)  # which is slow to open
        bounds = {"ssd_uniform_init_lower": 0.0, "ssd_uniform_init_upper": 0.5}
        return {"embedding_specs": self.shapes, "ssd_init_seed": 1, **bounds}

    def _make(self, arguments):
        place = {"backend_type": BackendType.DRAM}
        if self.is_on_disk:
            place = {
                "ssd_storage_directory": self.cleanup.enter_context(tempfile.TemporaryDirectory())
            }
        module = SSDTableBatchedEmbeddingBags(**arguments, **place)
        self.cleanup.callback(module.close)
        return module

    def _copy_twin(self):
        twin = self.twin.module
        for view, values in zip(views_of(self.module), views_of(twin), strict=True):
            view[:] = values
        self.module.set_optimizer_step(twin.get_optimizer_step())
        self.module.set_learning_rate(twin.get_learning_rate())
        self.module.seed.copy_(twin.seed)

    def _loads_any(self, key):
        return key == "learning_rate_tensor"

    def change_rows(self):
        """Writes through a lazy view, and through a tensor that stands for it."""
        table = random.randrange(len(self.shapes))
        rows, dim = self.shapes[table]
        ids = torch.randperm(rows)[:3]
        arguments = [ids, uniform(len(ids), 1)]
        position = random.choice([None, 0, 0, 1])
        if position is not None:
            arguments[position] = spoil(arguments[position])
        view = self.module.split_embedding_weights()[table]
        result = attempt(lambda: view.__setitem__(*arguments), self._observe, also=IndexError)
        if refused(result, is_valid=position is None):
            return REFUSED

        expected = snapshot(self.twin.module)
        ids, values = arguments
        # Not if ids repeat; and NaN has many bit patterns.
        is_defined = len(ids.unique()) == ids.numel() and not values.isnan().any()
        if is_defined:
            expected[table][ids.long()] = values.to(view.dtype).expand(*ids.shape, dim)
            assert_same_bits(snapshot(self.module), expected)
        self._copy_twin()
        return RIGHT if is_defined else SURVIVED
