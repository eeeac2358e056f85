"""What FBGEMM's two modules have in common: the same calls, passed on to a ``TableSet``."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._config import checks
from .._config.entries import ANCHOR_NAME
from .._config.enums import SPARSE_TYPES, BoundsCheckMode, PoolingMode, SparseType, WeightDecayMode
from .._config.optim_type import OptimType
from .._config.specs import TableSpec, move_specs
from .._interop import fbgemm_arguments, jagged, moves
from .._interop.replicas import Replicas, refuse_replicas
from .._interop.wrappers import KnowsItsWrappers
from .._ops.batch import BatchSizes
from .._ranks import Ranks
from .._storage.clock import CLOCK_TYPES
from .._storage.module_tensors import ModuleTensors
from .._tables import parameters
from .._tables.pending_parameter import PendingParameters
from .._tables.table_set import HasTableSet, TableSet
from .._torch_internals import uncompiled
from ..serving._export import ExportMethods
from ..serving._schema import Schema
from ..serving._source import Source, TablePart

_Self = TypeVar("_Self", bound="TablesModule[Any]")
_View = TypeVar("_View")
_TABLES_IN_REPR = 8


class TablesModule(HasTableSet, KnowsItsWrappers, ExportMethods, Generic[_View]):
    """A subclass makes a ``TableSet`` over ``_tensors()``, and passes it to ``_hold``."""

    learning_rate_tensor: Tensor
    iter: Tensor
    seed: Tensor
    bounds_check_warning: Tensor

    def _tensors(self) -> ModuleTensors:
        return ModuleTensors(self._buffers, self._parameters)

    def _hold(self, tables: TableSet, has_parameters: bool = True) -> None:
        """Without ``has_parameters``, a parent has the anchor and lists the pending gradient."""
        self.table_set = tables
        self._ranks = Ranks(torch.device("cpu"))  # a world of one, which sends nothing
        self._embedding_specs = tables.storage.specs
        self._non_persistent_buffers_set.update(tables.counters)
        if tables.is_fused and has_parameters:
            anchor = nn.Parameter(torch.empty(0, device=self.iter.device))
            self.register_parameter(ANCHOR_NAME, anchor)
            parameters.give_role(self.get_parameter(ANCHOR_NAME), parameters.ANCHOR)
        self._own_names = {*self._parameters, *self._buffers}  # not those of a user's subclass
        if tables.pending_parameter is not None and has_parameters:
            self.pending_gradients = PendingParameters([tables.pending_parameter])

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: None = None,
        vbe_output_offsets: None = None,
    ) -> Tensor:
        """Looks up ``indices`` and pools each bag. The output's backward trains the tables.

        Args:
            indices: The ids, feature after feature and bag after bag; -1 is padding. Or, without
                ``offsets``, a ``KeyedJaggedTensor``.
            offsets: Where each bag starts in ``indices``, and where the last one ends.
            per_sample_weights: A factor for each id. It may require a gradient.
            feature_requires_grad: Per feature, whether its per-sample weights get a gradient.
            batch_size_per_feature_per_rank: The number of bags of each feature from each rank,
                if the features do not have equally many.
            total_unique_indices, hash_zch_identities, hash_zch_runtime_meta: FBGEMM's hints,
                which change nothing.
            vbe_output, vbe_output_offsets: FBGEMM's, and refused.

        Shape:
            - ``indices`` and ``per_sample_weights``: ``[ids]``.
            - ``offsets``: ``[features * bags + 1]``.
            - Output: ``[bags, sum of the features' dims]``; ``[ids, dim]`` without pooling; flat,
              rank after rank, with ``batch_size_per_feature_per_rank``.
        """
        if not (vbe_output is vbe_output_offsets is None):
            fbgemm_arguments.OF_FORWARD.remove_from(locals())
        tables, sizes, keyed = self.table_set, batch_size_per_feature_per_rank, None
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            keyed = indices
            indices, offsets, per_sample_weights, sizes = self._read_jagged(
                indices, offsets, per_sample_weights, sizes
            )
        if feature_requires_grad is not None:
            feature_requires_grad = self._read_feature_flags(feature_requires_grad)
        batch = tables.make_batch(indices, offsets, per_sample_weights, sizes)

        if not torch.compiler.is_dynamo_compiling():
            run: Callable[..., Tensor] = tables.look_up
        elif self._can_be_compiled():
            run = tables.look_up_in_graph
        else:
            run = self._look_up_outside_the_graph
        output = run(self._buffers, self._parameters, batch, feature_requires_grad, self.training)
        if keyed is None:
            return output
        return jagged.restore_duplicates(output, keyed, tables.feature_dims)

    def check_state_dict(self, entries: dict[str, Any]) -> None:
        """Raises ValueError unless these entries would load. It is for this package's own use."""
        raise NotImplementedError

    def _can_be_compiled(self) -> bool:
        return self.table_set.can_look_up_in_graph()

    @uncompiled
    def _look_up_outside_the_graph(self, buffers: object, parameters: object, *rest: Any) -> Tensor:
        """It takes the dicts from the module again, since the compiler may pass copies."""
        return self.table_set.look_up(self._buffers, self._parameters, *rest)

    @uncompiled
    def _prefetch(
        self, indices: Tensor, offsets: Tensor | None, sizes: BatchSizes | None, forward_stream: Any
    ) -> None:
        if not isinstance(forward_stream, torch.Stream | None):
            raise TypeError(f"forward_stream is {forward_stream!r}; allowed are a stream and None")
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            indices, offsets, _, sizes = self._read_jagged(indices, offsets, None, sizes)
        tables = self.table_set
        batch = tables.make_batch(indices, offsets, None, sizes)
        tables.storage.prefetch(tables.layout, batch, forward_stream)

    def _read_jagged(
        self, batch: object, offsets: object, weights: Tensor | None, sizes: BatchSizes | None
    ) -> tuple[Tensor, Tensor, Tensor | None, BatchSizes | None]:
        jagged.require_keys(batch, offsets, self.feature_table_map, self.table_names)
        return jagged.read_keyed_jagged(batch, weights, sizes)

    def _read_feature_flags(self, flags: Tensor) -> Tensor:
        if not self.iter.is_meta:
            checks.dense_tensor(flags, "feature_requires_grad")
        if flags.shape != (len(self.feature_table_map),):
            raise ValueError(
                f"feature_requires_grad has shape {list(flags.shape)}, but there are "
                f"{len(self.feature_table_map)} features"
            )
        return flags.to(self.current_device, torch.bool)

    def split_embedding_weights(self) -> list[_View]:
        """A ``[rows, dim]`` view of each table."""
        return self.table_set.views(self.table_set.options.weights)

    def split_optimizer_states(self) -> list[list[_View]]:
        """For each table, a view of each state, in the order of ``OptimType.state_names()``."""
        return [list(states.values()) for states in self.table_set.state_views()]

    def get_optimizer_state(self) -> list[dict[str, _View | Tensor]]:
        """For each table, views of its states under the names that ``torch.optim`` gives them.

        As in FBGEMM, the list is empty if the optimizer has no state.
        """
        config = self.table_set.options.config
        step = {"iter": self.iter} if config.decays_globally else {}
        return [
            {state.torch_name: views[state.name] for state in config.states} | step
            for views in (self.table_set.state_views() if config.states else [])
        ]

    def set_learning_rate(self, lr: float) -> None:
        """Sets the learning rate.

        Args:
            lr: The rate from the next forward call on.
        """
        self.table_set.set_learning_rate(lr)

    def get_learning_rate(self) -> float:
        """The rate that the next forward call will keep for its update."""
        return self.table_set.clock.get_rate()

    def set_optimizer_step(self, step: int) -> None:
        """Sets the step, which Adam's bias correction and global weight decay go by.

        Args:
            step: The number of updates that count as applied.
        """
        self.table_set.set_step(step)

    def get_optimizer_step(self) -> int:
        """The number of updates applied so far. It waits for the GPU."""
        return self.table_set.get_step()

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Sets hyper-parameters: all that are given or, if one is bad, none.

        Args:
            params_dict: Values for any of ``lr``, the rule's own hyper-parameters,
                ``weight_decay``, ``max_norm``, ``start_iter`` and ``lower_bound``.
        """
        self.table_set.set_hyper_parameters(params_dict)

    def apply_pending_weight_decay(self) -> None:
        """Stores every row with the global weight decay that it is owed."""
        self.table_set.pay_decay(range(len(self.embedding_specs)))

    def freeze(self, tables: Iterable[int | str] | None = None) -> None:
        """Stops training some tables. They can still be looked up.

        Args:
            tables: Their positions or names; by default, all.
        """
        self.table_set.freeze(tables)

    def unfreeze(self, tables: Iterable[int | str] | None = None) -> None:
        """Trains frozen tables again.

        Args:
            tables: Their positions or names; by default, all.
        """
        self.table_set.unfreeze(tables)

    @property
    def frozen_tables(self) -> list[int]:
        """The positions of the frozen tables."""
        return sorted(self.table_set.frozen)

    @property
    def non_finite_rows(self) -> Tensor:
        """How many updates of a row ``skip_non_finite`` has left out, on the module's device."""
        return self.table_set.non_finite_rows()

    @property
    def embedding_specs(self) -> list[TableSpec]:
        """Each table's rows, dim, ``EmbeddingLocation`` and ``ComputeDevice``."""
        return self._embedding_specs

    @property
    def feature_table_map(self) -> list[int]:
        """The table of each feature."""
        return self.table_set.options.feature_table_map

    @property
    def table_names(self) -> list[str] | None:
        """As given to the constructor."""
        return self.table_set.options.table_names

    @property
    def dims(self) -> list[int]:
        """The dim of each table."""
        return [spec.dim for spec in self.embedding_specs]

    @property
    def max_D(self) -> int:
        """The greatest dim."""
        return max(self.dims)

    @property
    def total_D(self) -> int:
        """The sum of the features' dims, which is the width of a pooled output."""
        return self.table_set.total_dim

    @property
    def current_device(self) -> torch.device:
        """Where batches must lie."""
        return self.iter.device

    @property
    def optimizer(self) -> OptimType:
        """The update rule."""
        return self.table_set.options.config.type

    @property
    def weight_decay_mode(self) -> WeightDecayMode:
        """As given to the constructor."""
        return self.table_set.options.config.decay_mode

    @property
    def pooling_mode(self) -> PoolingMode:
        """As given to the constructor."""
        return self.table_set.options.pooling_mode

    @property
    def bounds_check_mode(self) -> BoundsCheckMode:
        """As given to the constructor."""
        return self.table_set.options.bounds_check_mode

    @property
    def weights_precision(self) -> SparseType:
        """The type of the weights, which no cast changes."""
        return SPARSE_TYPES[self.table_set.options.weights_precision]

    @property
    def output_dtype(self) -> SparseType:
        """The type of the output, which a cast such as ``half()`` changes."""
        return SPARSE_TYPES[self.table_set.options.output_dtype]

    @property
    def optimizer_key(self) -> str | None:
        """The key of ``fused_optimizer``. It can be assigned."""
        return self.table_set.options.optimizer_key

    @optimizer_key.setter
    def optimizer_key(self, key: str | None) -> None:
        self.table_set.change(optimizer_key=key)

    @property
    def stochastic_rounding(self) -> bool:
        """Whether 16-bit stores round at random. It can be assigned."""
        return self.table_set.options.stochastic_rounding

    @stochastic_rounding.setter
    def stochastic_rounding(self, is_on: bool) -> None:
        self.table_set.change(stochastic_rounding=bool(is_on))

    def _source(self) -> Source:
        tables, options = self.table_set, self.table_set.options
        parts = [TablePart(tables, table) for table in range(len(self._embedding_specs))]
        pooling = options.pooling_mode.name.lower()
        features = [(str(f), str(f), t, pooling) for f, t in enumerate(options.feature_table_map)]
        names = dict(enumerate(options.table_names or []))
        served = [part.describe(names.get(table)) for table, part in enumerate(parts)]
        schema = Schema.of("flat", served, features, options.output_dtype, options)
        return Source(schema, parts, self._ranks)

    def _describe_table(self, table: int) -> str:
        spec = self._embedding_specs[table]
        return f"{'hashed' if spec.is_hashed else spec.rows} x {spec.dim}"

    def _describe_memory(self) -> str:
        """The last line of ``repr``."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        count, tables = len(self.embedding_specs), self.table_set
        lines = [
            f"{tables.options.label(table)}: {self._describe_table(table)}"
            + (", frozen" if table in tables.frozen else "")
            for table in range(min(count, _TABLES_IN_REPR))
        ]
        if count > _TABLES_IN_REPR:
            lines.append(f"... and {count - _TABLES_IN_REPR} more tables")
        key = "" if self.optimizer_key is None else f", optimizer_key={self.optimizer_key!r}"
        if tables.options.update_on == "step":
            key += ', update_on="step"'
        return "\n".join(
            [
                *lines,
                f"features={len(self.feature_table_map)}, pooling={self.pooling_mode.name}, "
                f"weights={self.weights_precision.name}, output={self.output_dtype.name}",
                f"optimizer={self.optimizer.name}, learning_rate={self.get_learning_rate():g}{key}",
                self._describe_memory(),
            ]
        )

    def on_replicated(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        self.table_set.updater.require_no_replicas = Replicas(wrapper).refuse

    def on_managed_by_fsdp(self) -> None:
        self.table_set.updater.require_no_replicas = partial(refuse_replicas, "FSDP")

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Moves tensors but never casts them: a cast such as ``half()`` changes the output."""
        target, output_dtype = moves.effect_of(fn, self.iter, self.table_set.options.output_dtype)
        specs = move_specs(self._embedding_specs, target)
        self.table_set.change(output_dtype=output_dtype)
        own = {name: getattr(self, name) for name in self._own_names}
        names = {id(tensor): name for name, tensor in own.items()}
        gradients = [tensor.grad for tensor in own.values()]  # kept, so that their ids stay theirs
        names |= {id(g): name for name, g in zip(own, gradients, strict=True) if g is not None}
        scalars = [] if self.iter.is_meta else [*CLOCK_TYPES, *self.table_set.counters]
        values = {name: own[name] for name in scalars}

        def move(tensor: Tensor) -> Tensor:
            name = names.get(id(tensor))
            return fn(tensor) if name is None else moves.move(name, tensor, fn, target)

        super()._apply(move, recurse)
        self._embedding_specs = specs
        for name, value in values.items():
            if getattr(self, name) is not value:
                getattr(self, name).copy_(value)  # to_empty() would leave it as garbage
        return self
