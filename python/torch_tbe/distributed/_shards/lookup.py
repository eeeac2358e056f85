"""Begins the steps of a sharded module: checks a batch, has the ranks agree, and sends its ids."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._config.enums import PoolingMode
from ..._ranks import DeferredErrors, Ranks
from ..._torch_internals import profiler_label, uncompiled
from .._exchange.batch import BatchReader, LocalBatch
from .._exchange.header import HeaderExchange, Status
from .._exchange.input_dist import InputDist
from .._exchange.prefetched import PrefetchedBatches
from .._exchange.routes import Routes
from .direct import DirectLookup
from .outputs import Embeddings
from .shards import BackwardNeeds, Shards
from .step import EXCHANGE, Step, StepOptions


class _PlanInUse:
    """What a backward needs to know of the plan of its lookup."""

    is_current = True

    def require_current(self) -> None:
        if not self.is_current:
            raise RuntimeError("the tables were resharded between a lookup and its backward")


class ShardedLookup:
    """Runs batches under one plan. ``factor`` multiplies the tables' gradient."""

    def __init__(
        self,
        groups: Sequence[Shards],
        reader: BatchReader,
        ranks: Ranks,
        factor: float,
        comm_dtype: torch.dtype,
    ) -> None:
        self._groups, self._reader, self._ranks = groups, reader, ranks
        self._plan = _PlanInUse()
        routes = self._routes = Routes(
            [(shards.group, shards.placements) for shards in groups], reader.features, ranks
        )
        self._headers = HeaderExchange(routes)
        self._prefetched = PrefetchedBatches()
        of_lookups = [groups[lookup.group] for lookup in routes.lookups]
        self._options = StepOptions(of_lookups, comm_dtype, factor, self._plan.require_current)
        modes = {feature.name: feature.pooling for feature in reader.features}
        self._sequences = [name for name, mode in modes.items() if mode == PoolingMode.NONE]
        self.direct: DirectLookup | None = None
        is_one_lookup = ranks.size == len(groups) == 1 and not groups[0].group.on_ssd
        only_sums = set(modes.values()) == {PoolingMode.SUM} and not routes.max_gradients
        if is_one_lookup and only_sums and comm_dtype == torch.float32 and not reader.padded_tables:
            self.direct = DirectLookup(
                groups[0].table_set, self._plan.require_current, reader.ignores_faults
            )

    def retire(self) -> None:
        """After a reshard. The backward of an earlier lookup then raises."""
        self._plan.is_current = False

    @uncompiled
    def prefetch(self, inputs: Sequence[Any]) -> None:
        if self._ranks.size == 1:
            self._reader.read(*inputs)
            return
        with profiler_label(EXCHANGE):
            self._prefetched.add(self._send(inputs, None)[1])

    @uncompiled  # message sizes depend on the ids
    def start(
        self, inputs: Sequence[Any], anchor: Tensor, dtype: torch.dtype, is_training: bool
    ) -> Callable[[], Tensor | Embeddings]:
        """Returns what waits for the output."""
        has_backward = torch.is_grad_enabled()
        may_update = anchor.requires_grad and has_backward
        # Numbers hash alike in every process.
        per_group = [
            (tables.clock.get_rate(), tables.frozen, *tables.options.config.values.values())
            for tables in (shards.table_set for shards in self._groups)
        ]
        with profiler_label(EXCHANGE):
            settings = has_backward, may_update, is_training, *per_group
            batch, input_dist, of_any = self._send(inputs, settings)
        needs = BackwardNeeds(may_update, bool(of_any.needs_weights_gradient) and has_backward)
        step = Step(self._options, input_dist, batch, needs, is_training)

        def finish() -> Tensor | Embeddings:
            pooled, *rows = step.finish(anchor, dtype)
            return (
                Embeddings(pooled, dict(zip(self._sequences, rows, strict=True)))
                if rows
                else pooled
            )

        return finish

    def _send(
        self, inputs: Sequence[Any], settings: tuple[Any, ...] | None, anew: bool = False
    ) -> tuple[LocalBatch, InputDist, Status]:
        """Starts to send the ids, unless they were prefetched. A prefetch has no ``settings``."""
        errors, status, counts = DeferredErrors(self._ranks), Status(has_failed=True), None
        with errors:
            batch = self._reader.read(*inputs)
            prefetched = 0 if settings is None or anew else self._prefetched.number_of(batch)
            if not prefetched:
                input_dist = InputDist(self._routes, batch)
                counts = input_dist.buckets.counts
            weights = batch.sample_weights
            needs_gradient = weights is not None and weights.requires_grad
            digest = hash(settings or ())
            status = Status(False, weights is not None, needs_gradient, digest, prefetched)
        header = self._headers.exchange(status, counts)
        if header.of_any.has_failed:
            errors.raise_any()
        if not header.settings_agree:
            raise ValueError(
                "the ranks differ in the call that they make, grad mode, train() or eval(), frozen "
                "tables or hyper-parameters such as the learning rate; change these on all ranks "
                "alike"
            )
        if not header.prefetches_agree:
            return self._send(inputs, settings, anew=True)
        if any(header.faults):
            self._reader.report(batch, header.faults, self._ranks)
        if prefetched:
            input_dist = self._prefetched.take(prefetched)
            input_dist.follow_current_stream()
        else:
            input_dist.send(header)
        return batch, input_dist, header.of_any
