"""A sharded lookup and its backward.

All collectives of a lookup lie in one autograd function, so that their order is the same on every
rank. The first tells every rank the others' sizes, and whether any has met an error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._config.enums import PoolingMode
from ..._tables import backward_pass
from ..._torch_internals import keeps_graph, never_compile, uncompiled
from .._exchange.batch import BatchReader, Feature, LocalBatch
from .._exchange.input_dist import InputDist
from .._exchange.output_dist import OutputDist
from .._exchange.sharding import Sharding
from .._ranks import DeferredErrors, Ranks
from .shards import Backward, BackwardNeeds, Shards


class Embeddings(NamedTuple):
    """The output of a sharded module that has sequence tables.

    Args:
        pooled: The output of the other tables' features.
        sequences: For each feature of a sequence table, by name, the row of each of its ids.

    Shape:
        - ``pooled``: ``[bags, sum of the pooled features' dims]``.
        - A sequence: ``[ids, dim]``.

    Example:
        >>> from torch_tbe import PoolingMode, pack_bags
        >>> from torch_tbe.distributed import ShardedEmbeddingBags, Table
        >>> tables = [Table("user", 1000, 16), Table("word", 500, 8, pooling=PoolingMode.NONE)]
        >>> output = ShardedEmbeddingBags(tables)(*pack_bags([[7], [[3, 11, 5]]]))
        >>> output.pooled.shape, output.sequences["word"].shape
        (torch.Size([1, 16]), torch.Size([3, 8]))
    """

    pooled: Tensor
    sequences: dict[str, Tensor]


class _Header(NamedTuple):
    """What each rank tells all others at the start of a step, beside the sizes of its messages."""

    has_failed: int
    is_weighted: int
    needs_weights_gradient: int
    settings: int


class ShardedLookup:
    """Runs batches under one plan. ``factor`` multiplies the tables' gradient."""

    def __init__(
        self, groups: Sequence[Shards], features: Sequence[Feature], ranks: Ranks, factor: float
    ) -> None:
        self.features = features
        self.ranks = ranks
        self.factor = factor
        self.is_current = True
        self._groups = groups
        # A group's replicas come first, since the update of its shards is what counts the step.
        shardings = [
            (shards, Sharding(shards.group, shards.placements, features, ranks, of_replicas))
            for shards in groups
            for of_replicas in (True, False)
        ]
        self._shardings = [(shards, sharding) for shards, sharding in shardings if sharding.runs]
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

    def retire(self) -> None:
        """After a reshard. The backward of an earlier lookup then raises."""
        self.is_current = False

    @uncompiled  # message sizes depend on the ids
    def run(
        self,
        reader: BatchReader,
        inputs: Sequence[Any],
        anchor: Tensor,
        dtype: torch.dtype,
        is_training: bool,
    ) -> Tensor | Embeddings:
        may_update = anchor.requires_grad and torch.is_grad_enabled()
        step = self._begin(reader, inputs, may_update, is_training)
        if step.needs_backward:
            # If only another rank needs it, this one must still take part.
            anchor = anchor if may_update else anchor.new_empty(0).requires_grad_()
            outputs = _ShardedFunction.apply(step, step.batch.sample_weights, anchor)
        else:
            with torch.no_grad():
                outputs = step.forward()
        pooled, *rows = (output.to(dtype) for output in outputs)
        names = [self.features[feature].name for feature in self.sequences]
        return Embeddings(pooled, dict(zip(names, rows, strict=True))) if rows else pooled

    def _begin(
        self, reader: BatchReader, inputs: Sequence[Any], may_update: bool, is_training: bool
    ) -> "_Step":
        """Bucketizes the batch, and exchanges the header."""
        errors, size = DeferredErrors(self.ranks), self.ranks.size
        widths = [each.feature_count + 1 for _, each in self._shardings if not each.of_replicas]
        with errors:
            batch = reader.read(*inputs)
            dists = [InputDist(sharding, batch) for _, sharding in self._shardings]
            weights, settings = batch.sample_weights, self._settings(may_update, is_training)
            needs_gradient = weights is not None and weights.requires_grad
            own = _Header(False, weights is not None, needs_gradient, settings)
            counts = [dist.counts for dist in dists if not dist.sharding.of_replicas]
        if errors.has_any:
            own = _Header(True, False, False, 0)
            counts = [torch.zeros(size, sum(widths), dtype=torch.int64, device="cpu")]
        message = torch.cat([torch.tensor([own] * size, device="cpu"), *counts], 1)
        headers, *counts = self.ranks.exchange_counts(message).split([len(own), *widths], 1)
        of_any = _Header(*headers.amax(0).tolist())
        if of_any.has_failed:
            errors.raise_any()
        if of_any.settings != headers[:, -1].min():
            raise ValueError(
                "the ranks differ in grad mode, train() or eval(), frozen tables or "
                "hyper-parameters such as the learning rate; change these on all ranks alike"
            )

        needs_gradient = bool(of_any.needs_weights_gradient) and torch.is_grad_enabled()
        needs, received, parts = BackwardNeeds(may_update, needs_gradient), iter(counts), []
        for (shards, sharding), dist in zip(self._shardings, dists, strict=True):
            own_counts = dist.counts if sharding.of_replicas else next(received)
            updates = may_update and shards.table_set.is_any_trainable
            parts.append(_Part(shards, dist, own_counts, BackwardNeeds(updates, needs_gradient)))
        return _Step(self, batch, parts, bool(of_any.is_weighted), needs, is_training)

    def _settings(self, may_update: bool, is_training: bool) -> int:
        """What the ranks must agree on. Numbers hash alike in every process."""
        per_group = [
            (tables.clock.get_rate(), tables.frozen, *tables.options.config.values.values())
            for tables in (shards.table_set for shards in self._groups)
        ]
        return hash((torch.is_grad_enabled(), may_update, is_training, *per_group))


class _Part(NamedTuple):
    """One sharding's part of a step."""

    shards: Shards
    input_dist: InputDist
    counts: Tensor  # the sizes of what the input dist will receive
    needs: BackwardNeeds


class _Step:
    """One batch, from its forward to its backward."""

    def __init__(
        self,
        lookup: ShardedLookup,
        batch: LocalBatch,
        parts: list[_Part],
        is_weighted: bool,
        needs: BackwardNeeds,
        is_training: bool,
    ) -> None:
        self.batch = batch
        self.needs_backward = any(needs)  # even if all tables are frozen: DDP awaits the anchor
        self._lookup = lookup
        self._parts = parts
        self._is_weighted = is_weighted
        self._needs = needs
        self._is_training = is_training
        self._ways_back: list[tuple[OutputDist, Backward]] = []

    def forward(self) -> tuple[Tensor, ...]:
        """The pooled output, and then each sequence."""
        lookup, batch = self._lookup, self.batch
        dims = [feature.table.dim for feature in lookup.features]
        if batch.is_variable:
            shapes = [[sum(batch.bag_count(f) * dims[f] for f in lookup.pooled)]]
        else:
            shapes = [[batch.bag_count(0), sum(dims[f] for f in lookup.pooled)]]
        shapes += [[batch.id_count(f), dims[f]] for f in lookup.sequences]
        outputs = [lookup.ranks.empty(shape) for shape in shapes]
        matrices = self._per_feature(outputs)

        weights = None if batch.sample_weights is None else batch.sample_weights.float()
        if self._is_weighted and weights is None:
            weights = outputs[0].new_ones(len(batch.indices))
        for shards, input_dist, counts, needs in self._parts:
            received = input_dist.forward(counts, weights)
            sums, backward = shards.look_up(received, needs, self._is_training)
            output_dist = OutputDist(input_dist, received)
            output_dist.forward(sums, matrices)
            self._ways_back.append((output_dist, backward))
        for feature, scale in self._mean_scales().items():
            matrices[feature].mul_(scale)
        return tuple(outputs)

    def _per_feature(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """A ``[bags or ids, dim]`` view for each feature."""
        lookup, (pooled, *sequences) = self._lookup, outputs
        shapes = [(self.batch.bag_count(f), lookup.features[f].table.dim) for f in lookup.pooled]
        if self.batch.is_variable:
            pieces = pooled.split_with_sizes([bags * dim for bags, dim in shapes])
            views = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        else:
            views = list(pooled.split_with_sizes([dim for _, dim in shapes], 1))
        by_feature = dict(zip(lookup.pooled + lookup.sequences, views + sequences, strict=True))
        return [by_feature[feature] for feature in range(len(by_feature))]

    def _mean_scales(self) -> dict[int, Tensor]:
        means, bounds = self._lookup.means, self.batch.bag_bounds
        if not means:
            return {}
        scales = self.batch.lengths.clamp(min=1).float().reciprocal_()[:, None]
        return {feature: scales[bounds[feature] : bounds[feature + 1]] for feature in means}

    def backward(self, output_gradients: Sequence[Tensor], trains: bool) -> Tensor | None:
        """Returns the gradient of the per-sample weights, if any rank wants one."""
        lookup, batch, factor = self._lookup, self.batch, self._lookup.factor
        parts = [
            (part.input_dist, *way_back)
            for part, way_back in zip(self._parts, self._ways_back, strict=True)
            if (part.needs.update and trains) or part.needs.sample_weights_gradient
        ]
        if not parts:
            return None
        if not lookup.is_current:
            raise RuntimeError("the tables were resharded between a lookup and its backward")
        gradients = self._per_feature(output_gradients)
        for feature, limit in lookup.max_gradients.items():
            gradients[feature] = gradients[feature].clamp(-limit / factor, limit / factor)
        for feature, scale in self._mean_scales().items():
            gradients[feature] = gradients[feature] * scale
        needs_result = self._needs.sample_weights_gradient
        result = gradients[0].new_zeros(len(batch.indices)) if needs_result else None
        for input_dist, output_dist, backward in parts:
            of_weights = backward(output_dist.backward(gradients, factor), trains)
            if of_weights is not None and result is not None:
                input_dist.backward(of_weights, result)
        if result is None:
            return None
        if batch.feature_requires_grad is not None:
            for feature in (~batch.feature_requires_grad).nonzero()[:, 0].tolist():
                result[batch.id_bounds[feature] : batch.id_bounds[feature + 1]] = 0
        return result.div_(factor)  # it flows on to the dense part, which DDP divides


class _ShardedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: _Step, sample_weights: Tensor | None, anchor: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.step, ctx.anchor = step, anchor
        return step.forward()

    @staticmethod
    @never_compile
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        backward_pass.refuse_create_graph(ctx.needs_input_grad[1])
        return _gradients(ctx, *gradients)


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    step = ctx.step
    if step is None:
        raise RuntimeError("a second backward through a lookup needs retain_graph=True")
    if not keeps_graph():
        ctx.step = None  # as autograd frees saved tensors; SSD rows are released with it
    trains = backward_pass.trains(ctx.anchor, ctx.next_functions[-1][0])
    weights_gradient = step.backward(gradients, trains)
    return None, weights_gradient if ctx.needs_input_grad[1] else None, None
