"""A sharded lookup and its backward.

All collectives of a lookup lie in one autograd function, so that their order is the same on every
rank. The first tells every rank the others' sizes, and whether any has met an error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _backward_pass
from .._autograd import refuse_create_graph
from .._enums import PoolingMode
from .._uncompiled import never_compile, uncompiled
from ._batch import Batch, BatchReader, Feature
from ._ranks import Ranks
from ._routes import Trip, make_routes
from ._shards import Shards, Wanted


class Embeddings(NamedTuple):
    """The output of a module that has sequence tables."""

    pooled: Tensor  # of the other tables' features
    sequences: dict[str, Tensor]  # per feature, a row for each of its ids


class _Flags(NamedTuple):
    has_failed: int
    is_weighted: int
    wants_weights_gradient: int
    settings: int


class Stepper:
    """Runs batches under one plan."""

    def __init__(
        self, groups: Sequence[Shards], features: Sequence[Feature], ranks: Ranks, factor: float
    ) -> None:
        self.features = features
        self.ranks = ranks
        self.factor = factor  # on the tables' gradient
        self.is_current = True
        self.routes = make_routes(groups, features, ranks)
        self._groups = groups
        modes = [feature.table.pooling for feature in features]
        self.sequences = [f for f, mode in enumerate(modes) if mode == PoolingMode.NONE]
        self.pooled = [f for f, mode in enumerate(modes) if mode != PoolingMode.NONE]
        self.means = [f for f, mode in enumerate(modes) if mode == PoolingMode.MEAN]
        limits = {n: g.group.options.max_gradient for g in groups for n in g.group.names}
        self.max_gradients = {
            f: limit
            for f, each in enumerate(features)
            if (limit := limits[each.table.name]) is not None
        }

    @uncompiled  # message sizes depend on the ids
    def run(
        self, reader: BatchReader, inputs: Sequence[Any], anchor: Tensor, dtype: torch.dtype
    ) -> Tensor | Embeddings:
        may_update = anchor.requires_grad and torch.is_grad_enabled()
        step = self._begin(reader, inputs, may_update)
        if step.needs_backward:
            # If only another rank needs it, this one must still take part.
            anchor = anchor if may_update else anchor.new_empty(0).requires_grad_()
            outputs = _Lookup.apply(step, step.batch.sample_weights, anchor)
        else:
            with torch.no_grad():
                outputs = step.forward()
        pooled, *rows = (output.to(dtype) for output in outputs)
        names = [self.features[feature].name for feature in self.sequences]
        return Embeddings(pooled, dict(zip(names, rows, strict=True))) if rows else pooled

    def _begin(self, reader: BatchReader, inputs: Sequence[Any], may_update: bool) -> "_Step":
        error, size = None, self.ranks.size
        widths = [route.feature_count + 1 for route in self.routes if not route.for_replicas]
        try:
            batch = reader.read(*inputs)
            trips = [Trip(route, batch) for route in self.routes]
            weights = batch.sample_weights
            wants_gradient = weights is not None and weights.requires_grad
            flags = _Flags(False, weights is not None, wants_gradient, self._settings(may_update))
            counts = [trip.counts for trip in trips if not trip.route.for_replicas]
        except Exception as caught:
            error, flags = caught, _Flags(True, False, False, 0)
            counts = [torch.zeros(size, sum(widths), dtype=torch.int64, device="cpu")]
        header = torch.cat([torch.tensor([flags] * size, device="cpu"), *counts], 1)
        received, *counts = self.ranks.exchange_counts(header).split([len(flags), *widths], 1)

        of_any = _Flags(*received.amax(0).tolist())
        if of_any.has_failed:
            self.ranks.raise_any(error)
        if of_any.settings != received[:, -1].min():
            raise ValueError(
                "the ranks differ in grad mode, train() or eval(), frozen tables or "
                "hyper-parameters such as the learning rate; change these on all ranks alike"
            )
        others = iter(counts)
        counts = [trip.counts if trip.route.for_replicas else next(others) for trip in trips]
        wants_gradient = bool(of_any.wants_weights_gradient) and torch.is_grad_enabled()
        wanted = Wanted(may_update, wants_gradient)
        return _Step(self, batch, trips, counts, bool(of_any.is_weighted), wanted)

    def _settings(self, may_update: bool) -> int:
        """What the ranks must agree on. Numbers hash alike in every process."""
        modules = [shards.module for shards in self._groups]
        per_group = [
            (m.training, m.get_learning_rate(), frozenset(m._trainable), *m._config.values.values())
            for m in modules
        ]
        return hash((torch.is_grad_enabled(), may_update, *per_group))


class _Step:
    def __init__(
        self,
        stepper: Stepper,
        batch: Batch,
        trips: list[Trip],
        counts: list[Tensor],
        is_weighted: bool,
        wanted: Wanted,
    ) -> None:
        self.batch = batch
        self._stepper = stepper
        self._is_weighted = is_weighted
        self._wants_weights_gradient = wanted.sample_weights_gradient
        if_frozen = wanted._replace(update=False)
        self._trips = [
            (trip, own, wanted if trip.route.shards.module._any_trainable else if_frozen)
            for trip, own in zip(trips, counts, strict=True)
        ]
        self.needs_backward = any(wanted)  # even if all tables are frozen: DDP awaits the anchor

    def forward(self) -> tuple[Tensor, ...]:
        """The pooled output, and then each sequence."""
        stepper, batch = self._stepper, self.batch
        dims = [feature.table.dim for feature in stepper.features]
        if batch.is_variable:
            shapes = [[sum(batch.bag_count(f) * dims[f] for f in stepper.pooled)]]
        else:
            shapes = [[batch.bag_count(0), sum(dims[f] for f in stepper.pooled)]]
        shapes += [[batch.id_count(f), dims[f]] for f in stepper.sequences]
        outputs = [stepper.ranks.empty(shape) for shape in shapes]
        matrices = self._per_feature(outputs)

        weights = None if batch.sample_weights is None else batch.sample_weights.float()
        if self._is_weighted and weights is None:
            weights = outputs[0].new_ones(len(batch.indices))
        for trip, counts, wanted in self._trips:
            trip.forward(counts, weights, wanted, matrices)
        for feature, scale in self._mean_scales().items():
            matrices[feature].mul_(scale)
        return tuple(outputs)

    def _per_feature(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """A ``[bags or ids, dim]`` view for each feature."""
        stepper, (pooled, *sequences) = self._stepper, outputs
        shapes = [(self.batch.bag_count(f), stepper.features[f].table.dim) for f in stepper.pooled]
        if self.batch.is_variable:
            pieces = pooled.split_with_sizes([bags * dim for bags, dim in shapes])
            views = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        else:
            views = list(pooled.split_with_sizes([dim for _, dim in shapes], 1))
        by_feature = dict(zip(stepper.pooled + stepper.sequences, views + sequences, strict=True))
        return [by_feature[feature] for feature in range(len(by_feature))]

    def _mean_scales(self) -> dict[int, Tensor]:
        means, bounds = self._stepper.means, self.batch.bag_bounds
        if not means:
            return {}
        scales = self.batch.lengths.clamp(min=1).float().reciprocal_()[:, None]
        return {feature: scales[bounds[feature] : bounds[feature + 1]] for feature in means}

    def backward(self, output_gradients: Sequence[Tensor], trains: bool) -> Tensor | None:
        """Returns the gradient of the per-sample weights, if any rank wants one."""
        stepper, batch, factor = self._stepper, self.batch, self._stepper.factor
        trips = [
            trip
            for trip, _, wanted in self._trips
            if (wanted.update and trains) or wanted.sample_weights_gradient
        ]
        if not trips:
            return None
        if not stepper.is_current:
            raise RuntimeError("the tables were resharded between a lookup and its backward")
        gradients = self._per_feature(output_gradients)
        for feature, limit in stepper.max_gradients.items():
            gradients[feature] = gradients[feature].clamp(-limit / factor, limit / factor)
        for feature, scale in self._mean_scales().items():
            gradients[feature] = gradients[feature] * scale

        wants_result = self._wants_weights_gradient
        result = gradients[0].new_zeros(len(batch.indices)) if wants_result else None
        for trip in trips:
            trip.backward(gradients, factor, trains, result)
        if result is None:
            return None
        if batch.feature_requires_grad is not None:
            for feature in (~batch.feature_requires_grad).nonzero()[:, 0].tolist():
                result[batch.id_bounds[feature] : batch.id_bounds[feature + 1]] = 0
        return result.div_(factor)  # it flows on to the dense part, which DDP divides


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: _Step, sample_weights: Tensor | None, anchor: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.step, ctx.anchor = step, anchor
        return step.forward()

    @staticmethod
    @never_compile
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        refuse_create_graph(ctx.needs_input_grad[1])
        return _Lookup._gradients(ctx, *gradients)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def _gradients(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step
        if step is None:
            raise RuntimeError("a second backward through a lookup needs retain_graph=True")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.step = None  # as autograd frees saved tensors; SSD rows are released with it
        trains = _backward_pass.trains(ctx.anchor, ctx.next_functions[-1][0])
        weights_gradient = step.backward(gradients, trains)
        return None, weights_gradient if ctx.needs_input_grad[1] else None, None
