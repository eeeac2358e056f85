"""What an op must do with arguments that it accepted, by docs/ops.md and the reference.

Arguments that make no sense raise here, so an op that accepts them fails the fuzzer.
"""

import torch

from support.harness import HYPER_PARAMETERS, assert_close, assert_same_bits
from support.reference import STATES, Reference
from torch_tbe import (
    BoundsCheckMode,
    GlobalWeightDecayDefinition,
    OptimType,
    PoolingMode,
    WeightDecayMode,
)

from .spoil import has_memory, is_bad_number

# The ops' `parameters`, which the harness lists in their order for all optimizers but one.
PARAMETERS = {
    optimizer.name: [name for name in values if name != "learning_rate"]
    for optimizer, values in HYPER_PARAMETERS.items()
} | {"LARS_SGD": ["eta", "momentum"]}
_CONSTANTS = ["parameters", "max_norm", "weight_decay", "lower_bound", "learning_rate", "step"]


def _numbers(value):
    if isinstance(value, list):
        return [number for each in value for number in _numbers(each)]
    if isinstance(value, torch.Tensor):
        return value.flatten().tolist()
    return [] if value is None else [value]


class OpOracle:
    def __init__(self, op, arguments):
        self.op, self.arguments = op, arguments
        for name in [*_CONSTANTS, "max_gradient", "start_iter"]:
            assert not any(map(is_bad_number, _numbers(arguments.get(name)))), f"{name} passed"
        assert all(map(has_memory, arguments["buffers"]))
        self.optimizer = OptimType(arguments.get("optimizer", "none"))
        default = "NONE" if arguments.get("step") is None else "DECOUPLE_GLOBAL"
        self.decay_mode = WeightDecayMode(
            arguments.get("weight_decay_mode", WeightDecayMode[default])
        )
        self.tables = arguments["tables"].tolist()
        self.places = [self._places(*table) for table in self.tables]

    def _places(self, rows, dim, _, *triples):
        """For each quantity of a table, its buffer and the positions of its elements there."""
        layout = [("weights", "element", triples[:3])]
        for number, (name, per) in enumerate(STATES[self.optimizer.name].items(), 1):
            layout.append((name, per, triples[3 * number : 3 * number + 3]))
        if self.decay_mode == WeightDecayMode.DECOUPLE_GLOBAL:
            layout.append(("prev_iter", "row", triples[-3:]))
        places = {}
        for name, per, (buffer, offset, stride) in layout:
            assert min(buffer, offset, stride) >= 0
            starts = offset + stride * torch.arange(rows)
            places[name] = buffer, starts if per == "row" else starts[:, None] + torch.arange(dim)
        return places

    def _read(self, buffer, positions):
        return self.arguments["buffers"][buffer].flatten()[positions]

    def is_defined(self, tame):
        """Not if rows overlap, or numbers are so extreme that FP32 cannot follow float64."""
        places = [place for table in self.places for place in table.items()]
        for number in range(len(self.arguments["buffers"])):
            used = [at.flatten() for _, (buffer, at) in places if buffer == number]
            if used and len(torch.cat(used).unique()) < sum(map(len, used)):
                return False
        for name, place in places:
            values = self._read(*place).double()
            if not (values.abs() <= 8).all() or (name != "weights" and (values < 0).any()):
                return False
        for name in ("per_sample_weights", "output_gradient"):
            values = self.arguments.get(name)
            if values is not None and not (values.abs() <= 8).all():
                return False
        names = [name for name in _CONSTANTS if name in self.arguments]
        return all(_numbers(self.arguments[name]) == _numbers(tame[name]) for name in names)

    def _reference(self):
        get = self.arguments.get
        reference = Reference(
            [self._read(*places["weights"]) for places in self.places],
            feature_table_map=get("feature_tables").tolist(),
            pooling_mode=PoolingMode(get("pooling_mode")),
            optimizer=self.optimizer,
            weight_decay=get("weight_decay", 0.0),
            weight_decay_mode=self.decay_mode,
            global_weight_decay=GlobalWeightDecayDefinition(
                get("start_iter", 0), get("lower_bound", 0.0)
            ),
            gradient_clipping=get("max_gradient") is not None,
            max_gradient=min([*_numbers(get("max_gradient")), 1e9]),
            max_norm=get("max_norm", 0.0),
            **dict(zip(PARAMETERS[self.optimizer.name], get("parameters", []), strict=True)),
        )
        if get("step") is not None:
            reference.updates, reference.learning_rate = (
                int(get("step")),
                get("learning_rate").item(),
            )
        for places, states in zip(self.places, reference.states, strict=True):
            for name, state in states.items():
                state.copy_(self._read(*places[name]))
        return reference

    def check(self, result, after):
        """`after` has the arguments as the op left them."""
        get, reference = self.arguments.get, self._reference()
        sizes = torch.tensor(get("batch_sizes"), dtype=torch.int64)
        wanted = get("feature_requires_grad")
        lookup = reference.forward(
            get("indices"),
            get("offsets"),
            get("per_sample_weights"),
            None if wanted is None else wanted.flatten(),
            sizes.view(len(get("feature_tables")), -1).tolist() if len(sizes) else None,
        )
        # No sum has more terms than there are ids, or elements in a row.
        self.scale = max(1, len(get("indices")) / 4, *(table[1] / 4 for table in self.tables))
        if self.op == "lookup":
            return self._check_lookup(result, lookup, after)
        gradients = reference.backward(lookup, get("output_gradient"))
        if self.op == "update":
            return self._check_update(reference, gradients, after)
        if self.op == "sparse_gradient":
            return self._check_sparse_gradient(*result, gradients)
        return assert_close(result, gradients.per_sample_weights, scale=self.scale)

    def _check_lookup(self, output, lookup, after):
        assert output.dtype == self.arguments["output_dtype"]
        assert_close(output, lookup.output, "output", scale=self.scale)
        mode = BoundsCheckMode(self.arguments["bounds_check_mode"]).name
        assert not (mode.endswith(("FATAL", "RAISE")) and lookup.bad_inputs)
        if mode.endswith("WARNING"):
            counted = after["bounds_check_warning"] - self.arguments["bounds_check_warning"]
            assert counted.item() == lookup.bad_inputs

    def _check_update(self, reference, gradients, after):
        assert after["step"].item() == reference.updates
        stochastic = self.arguments["seed"] is not None
        stored = [buffer.flatten() for buffer in after["buffers"]]
        expected = [buffer.flatten().clone() for buffer in self.arguments["buffers"]]
        for table, (_, _, trainable, *_) in enumerate(self.tables):
            values = {"weights": reference.weights[table], **reference.states[table]}
            rows = gradients.ids[table]
            for name, (buffer, positions) in self.places[table].items() if trainable else []:
                actual = stored[buffer][positions[rows]]
                if name == "prev_iter":
                    assert torch.equal(actual, values[name][rows])
                else:
                    what = f"{name} of table {table}"
                    assert_close(
                        actual, values[name][rows], what, stochastic=stochastic, scale=self.scale
                    )
                expected[buffer][positions[rows]] = actual
        assert_same_bits(stored, expected)

    def _check_sparse_gradient(self, entries, values, gradients):
        width = self.arguments["width"]
        trainable = [table for table, columns in enumerate(self.tables) if columns[2]]
        positions = [self.places[t]["weights"][1][gradients.ids[t]].flatten() for t in trainable]
        expected = torch.cat([torch.empty(0), *(gradients.rows[t].flatten() for t in trainable)])
        positions = torch.cat([torch.empty(0, dtype=torch.int64), *positions])
        assert torch.equal((entries[0, :, None] * width + torch.arange(width)).flatten(), positions)
        assert (entries.diff() > 0).all()
        assert_close(values, expected.view(len(values), width), "gradient", scale=self.scale)
