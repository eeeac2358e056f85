"""The one object that knows how to train tables."""

import contextlib
import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _ops
from .._config import checks
from .._config.entries import ANCHOR_NAME
from .._config.enums import WARNING_MODES, BoundsCheckMode
from .._config.ids import signed
from .._config.optim_type import OptimType
from .._config.optimizer import MAX_STEP, RuleArguments
from .._config.options import Options
from .._config.quantity import PREV_ITER, Quantity
from .._interrupts import uninterrupted
from .._ops import Batch, TableLayout
from .._ops.batch import BatchSizes, make_batch
from .._storage.clock import LEARNING_RATE, SEED, STEP, Clock
from .._storage.device_cache import DeviceLease
from .._storage.protocol import ArrayStorage, Storage
from .._torch_internals import is_exporting, never_compile, uncompiled, with_python_warnings
from . import parameters as roles
from .autograd import FusedLookup, TiedWeights, UnfusedLookup
from .compiled import CompiledLookup, with_constants
from .lookup import Lookup
from .pending import PendingGradient
from .pending_parameter import PendingParameter
from .updater import Updater, why_no_update

BOUNDS_CHECK_WARNING = "bounds_check_warning"
NON_FINITE_ROWS = "_non_finite_rows"


class TableSet:
    """Tables that share an optimizer and a step: their lookups, updates, freezing and decay.

    The local module, the SSD module and each group of a rank's shards have one. It never refers to
    the module, only to the module's dicts of tensors, to which it adds its ``counters``.
    """

    # For tables whose backward other ranks wait for.
    needs_backward_when_frozen = False

    def __init__(self, options: Options, storage: Storage, clock: Clock) -> None:
        self.options = options  # replaced whole by any change
        self.storage = storage
        self.clock = clock
        self.is_fused = options.config.type != OptimType.NONE
        self.updater = Updater()
        # As plain integers, since reading an enum would show in the time of a small step.
        self._pooling_mode = options.pooling_mode.value
        self._bounds_check_mode = options.bounds_check_mode.value
        self._is_for_step = options.update_on == "step"
        self.counters = [BOUNDS_CHECK_WARNING] + [NON_FINITE_ROWS] * options.skip_non_finite
        for name in self.counters:
            clock.tensors.buffers[name] = torch.zeros_like(clock.step)
        self.pending_parameter: PendingParameter | None = None
        if self._is_for_step:
            self.leave_gradients_in(PendingGradient(), roles.PENDING)
        self.describe()

    def leave_gradients_in(self, pending: PendingGradient, role: str) -> None:
        pending.attach(self.begin_update)
        self.updater.pending = pending
        self.pending_parameter = PendingParameter(pending, role, self.clock.step)

    def replace_storage(self, storage: Storage, why: str) -> None:
        """For the same tables in other memory. ``why`` is for the backward of an earlier lookup."""
        self.storage = storage
        if self.updater.pending is None:  # A pending gradient goes by id, and finds the new rows.
            old, self.updater = self.updater, copy.copy(self.updater)
            old.refusal = why
        self.describe()

    def describe(self) -> None:
        """Tells the ops anew where the rows lie and which tables are frozen."""
        places, features = self.storage.places(), self.options.feature_table_map
        frozen = self.updater.frozen
        self.layout = TableLayout.of(places, features, frozen)
        self.feature_dims = tuple(places[table].dim for table in features)
        self.total_dim = sum(self.feature_dims)
        self.is_any_trainable = len(frozen) < len(places)
        has_parameters = not self.is_fused and bool(self.clock.tensors.parameters)
        self._buffer_layouts = (
            TableLayout.of_each_buffer(places, features, frozen) if has_parameters else []
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.updater.pending is not None:
            self.updater.pending.attach(self.begin_update)
        self.describe()  # torch.load's map_location has moved every tensor, the layout's too

    # Lookups. The caller hands in the module's dicts: the compiler takes a tensor for a buffer only
    # if it was reached through the module, and would otherwise copy it for a CUDA graph.

    def make_batch(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None, sizes: BatchSizes | None
    ) -> Batch:
        if self.storage.has_hashed_tables:
            indices = signed(indices)
        return make_batch(
            indices, offsets, weights, sizes, self._pooling_mode, self.feature_dims, self.total_dim
        )

    def begin_lookup(
        self,
        buffers: Mapping[str, Any],
        tables: Mapping[str, Any],
        *,
        is_training: bool,
        has_backward: bool = False,
        updates: bool = False,
        rule: RuleArguments | None = None,
    ) -> Lookup:
        """Leases the rows, and notes the options as they are now. ``tables`` holds the rows."""
        options, pins, is_for_step = self.options, is_training and has_backward, self._is_for_step
        writes = pins and updates and not is_for_step
        rows, layout, lease = self.storage.lease(tables, self.layout, pins, writes)
        device_lease = None
        if lease is not None and isinstance(lease, DeviceLease):
            lease, device_lease = None, lease
        return Lookup(
            rows,
            layout,
            lease,
            options.output_dtype,
            self._bounds_check_mode,
            buffers[BOUNDS_CHECK_WARNING],
            options.config.arguments if rule is None else rule,
            buffers[LEARNING_RATE],
            buffers[STEP],
            buffers[SEED] if options.stochastic_rounding else None,
            options.max_gradient,
            "" if is_for_step else why_no_update(is_training),
            buffers[NON_FINITE_ROWS] if options.skip_non_finite else None,
            is_for_step,
            device_lease,
        )

    def begin_update(self) -> Lookup:
        """For a gradient whose own lookup is over."""
        buffers = self.clock.tensors.buffers
        return self.begin_lookup(buffers, buffers, is_training=True)

    def tie(self, table: int, weights: Tensor, padding: int | None, anchor: Tensor) -> Tensor:
        """``weights``, a view of that table, as a tensor whose gradient joins the pending one."""
        lookup = self.begin_update()
        lookup = lookup._replace(layout=lookup.layout.with_features([table]))
        tied: Tensor = TiedWeights.apply((weights, lookup, self.updater, padding), anchor)
        return tied

    @never_compile
    def look_up(
        self,
        buffers: Mapping[str, Any],
        parameters: Mapping[str, Any],
        batch: Batch,
        feature_requires_grad: Tensor | None,
        is_training: bool,
    ) -> Tensor:
        """The output's backward updates the tables or, if they are not fused, gives a gradient."""
        anchor, has_backward = parameters.get(ANCHOR_NAME), torch.is_grad_enabled()
        lookup = self.begin_lookup(
            buffers,
            buffers if self.is_fused else parameters,
            is_training=is_training,
            has_backward=has_backward,
            updates=anchor is not None and anchor.requires_grad,
        )
        try:
            if not has_backward or is_exporting():
                if self._bounds_check_mode in WARNING_MODES and not is_exporting():
                    return with_python_warnings(partial(lookup.pool, batch))
                return lookup.pool(batch)
            trains = self.is_any_trainable or self.needs_backward_when_frozen
            if self.is_fused or not trains:
                call = lookup, self.updater, batch, feature_requires_grad
                output: Tensor = FusedLookup.apply(
                    call, batch.sample_weights, anchor if trains else None
                )
                return output
            if lookup.bounds_check_mode == BoundsCheckMode.RAISE:
                # A bad batch must leave no gradient, and this step waits for the device anyway.
                lookup = lookup._replace(bounds_check_mode=BoundsCheckMode.FATAL.value)
            call = lookup, self.updater, batch, feature_requires_grad
            weights, layouts = batch.sample_weights, self._buffer_layouts
            unfused: Tensor = UnfusedLookup.apply(call, weights, anchor, layouts, *lookup.buffers)
            return unfused
        except (ValueError, RuntimeError) as error:
            checks.name_tables_in(error, self.options.label)
            raise

    @uncompiled
    def look_up_uncompiled(self, parameters: Mapping[str, Any], *rest: Any) -> Tensor:
        """``look_up`` with the set's own buffers. A graph breaks at it."""
        return self.look_up(self.clock.tensors.buffers, parameters, *rest)

    def can_look_up_in_graph(self) -> bool:
        """A cache keeps state on the host, and a sparse gradient cannot leave a compiled graph."""
        has_no_gradient = self.is_fused or not torch.is_grad_enabled() or is_exporting()
        return has_no_gradient and not self.storage.has_cache

    def look_up_in_graph(
        self,
        buffers: Mapping[str, Any],
        parameters: Mapping[str, Any],
        batch: Batch,
        feature_requires_grad: Tensor | None,
        is_training: bool,
    ) -> Tensor:
        """``look_up`` as the compiler traces it."""
        config, tables = self.options.config, buffers if self.is_fused else parameters
        lookup = self.begin_lookup(
            buffers, tables, is_training=is_training, rule=config.for_reading
        )
        lookup = with_constants(lookup)
        if not torch.is_grad_enabled() or is_exporting():
            return lookup.pool(batch)
        trains = self.is_any_trainable or self.needs_backward_when_frozen
        output: Tensor = CompiledLookup.apply(
            lookup,
            batch.indices,
            batch.offsets,
            batch.sample_weights,
            (batch.batch_sizes, batch.pooling_mode, batch.output_shape),
            feature_requires_grad,
            self.updater.key,
            parameters[ANCHOR_NAME] if trains else None,
            config.packed,
        )
        return output

    # Errors.

    def raise_late_error(self) -> None:
        """On CUDA, the error of a bad batch waits for the next lookup, or for this call."""
        if self._bounds_check_mode != BoundsCheckMode.RAISE or torch.compiler.is_compiling():
            return
        try:
            self.storage.raise_late_error()
        except (ValueError, RuntimeError) as error:
            checks.name_tables_in(error, self.options.label)
            raise

    def forget_late_errors(self) -> None:
        """They wait at an address, so new buffers could inherit those of tables that are gone."""
        with contextlib.suppress(ValueError, RuntimeError):
            self.raise_late_error()
        counter = self.clock.tensors[BOUNDS_CHECK_WARNING]
        if _ops.runs_cuda_source(counter) and _ops.is_real(counter) and not counter.any():
            with contextlib.suppress(ValueError, RuntimeError):
                _ops.raise_late_error(counter)

    # Between steps.

    def views(self, quantity: Quantity) -> list[Any]:
        self.raise_late_error()
        return self.storage.views(quantity)

    def state_views(self) -> list[dict[str, Any]]:
        """For each table, a view of each state by its name."""
        views = {state.name: self.views(state) for state in self.options.config.states}
        tables = range(len(self.storage.specs))
        return [{name: each[table] for name, each in views.items()} for table in tables]

    def non_finite_rows(self) -> Tensor:
        is_counted = self.options.skip_non_finite
        return self.clock.tensors[NON_FINITE_ROWS] if is_counted else self.clock.step.new_zeros(1)

    def get_step(self) -> int:
        self.raise_late_error()
        return int(self.clock.step)

    def set_step(self, step: object) -> None:
        step = checks.integer(step, "step", 0, MAX_STEP)
        with uninterrupted():
            self.storage.skip_to(step, self.frozen)
            self.clock.jump_to(step)

    def set_learning_rate(self, value: object) -> None:
        rate = checks.non_negative(value, "learning_rate")
        if self.options.config.type == OptimType.NONE and rate != self.clock.get_rate():
            checks.warn(f"learning_rate={rate} has no effect: the optimizer is NONE")
        self.clock.set_rate(rate)

    def set_hyper_parameters(self, given: Mapping[str, float]) -> None:
        """Sets ``lr`` and others by name: all of them or, if one is bad, none."""
        values = dict(given)
        rate = checks.non_negative(values.pop("lr", self.clock.get_rate()), "lr")
        self.change(config=self.options.config.with_values(values))
        self.set_learning_rate(rate)

    def change(self, **options: Any) -> None:
        """For options that neither the storage nor the layout depends on."""
        self.options = replace(self.options, **options)

    @property
    def frozen(self) -> frozenset[int]:
        return self.updater.frozen

    def freeze(self, tables: Iterable[int | str] | None) -> None:
        chosen = self.options.choose_tables(tables, len(self.storage.specs))
        self.stop_decay(chosen)
        self.updater.set_frozen(self.frozen | chosen)
        self.describe()

    def unfreeze(self, tables: Iterable[int | str] | None) -> None:
        chosen = self.options.choose_tables(tables, len(self.storage.specs))
        self.updater.set_frozen(self.frozen - chosen)
        self.describe()

    # Global weight decay.

    def pending_decay(self) -> _ops.PendingDecay | None:
        """``None`` if no row can be owed any."""
        decay, step = self.options.config.global_decay, self.clock.step
        if decay is None or step.is_meta:
            return None
        return _ops.PendingDecay(self.clock.tensors[LEARNING_RATE], step, *decay)

    def pay_decay(self, tables: Collection[int], then_stop: bool = False) -> None:
        """Stores the rows with the decay that they are owed."""
        if not tables or (decay := self.pending_decay()) is None:
            return
        self.raise_late_error()
        storage, weights = self.storage, self.options.weights
        seed = self.clock.seed if self.options.stochastic_rounding else None
        for table in sorted(tables):
            for ids in storage.ids(table):
                stored = ids, *storage.read(table, ids, [weights, PREV_ITER])
                own_ids, rows, before = (each.to(decay.step.device) for each in stored)
                after = before.clone()
                _ops.apply_decay(rows, after, decay, seed=seed, table=table, ids=own_ids)
                if not torch.equal(after.zero_() if then_stop else after, before):
                    with uninterrupted():
                        storage.write(table, ids, {weights: rows, PREV_ITER: after}, is_edit=False)

    def current_weights(self, table: int) -> Tensor:
        """A copy of a table in memory, on the set's device, with the decay that it is owed."""
        storage, device = self.storage, self.clock.step.device
        assert isinstance(storage, ArrayStorage)
        rows = storage.array(table, self.options.weights).to(device, copy=True)
        if (decay := self.pending_decay()) is not None:
            _ops.apply_decay(rows, storage.array(table, PREV_ITER).to(device, copy=True), decay)
        return rows

    def stop_decay(self, tables: Collection[int]) -> None:
        """Pays what the rows are owed and marks them as never updated, so that they stay put."""
        self.pay_decay(tables, then_stop=True)

    def forgive_decay(self) -> None:
        """For weights that are all new: they owe nothing of what the old ones did."""
        for table in range(len(self.storage.specs) if self.pending_decay() else 0):
            for ids in self.storage.ids(table):
                self.storage.write(table, ids, {PREV_ITER: torch.zeros_like(ids)}, is_edit=False)

    def set_weights(self, table: int, ids: Tensor, weights: Tensor) -> None:
        """These rows then owe no decay. Their other states stay."""
        forgiven = {PREV_ITER: torch.zeros_like(ids)} if self.pending_decay() else {}
        self.storage.write(table, ids, {self.options.weights: weights} | forgiven)


class HasTableSet(nn.Module):
    """A module with one ``TableSet``. The attribute is for this package, and is no public name."""

    table_set: TableSet
