"""The part of every module that looks rows up. A subclass says where they lie."""

import itertools
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import _checks, _parameters
from ._autograd import FusedLookup, UnfusedLookup
from ._cache import RowCache
from ._compiled import CompiledLookup, with_constants
from ._enums import (
    SPARSE_TYPES,
    BoundsCheckMode,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from ._fbgemm_arguments import refuse_unsupported
from ._jagged import (
    BatchSizes,
    is_keyed_jagged,
    read_keyed_jagged,
    require_keys,
    restore_duplicates,
)
from ._layout import WEIGHTS, Quantity, description, prefer_huge_pages
from ._lookup import Lookup
from ._optimizer import MAX_STEP, RuleArguments
from ._options import Options
from ._specs import TableSpec, move_specs
from ._uncompiled import never_compile, uncompiled
from ._updater import Updater, why_no_update
from ._wrappers import KnowsItsWrappers, Replicas, refuse_replicas

_Self = TypeVar("_Self", bound="Lookups")

_SEQUENCE = PoolingMode.NONE.value
_SCALARS = {
    "learning_rate_tensor": torch.float64,
    "iter": torch.int64,
    "seed": torch.int64,
    "bounds_check_warning": torch.int64,
}
_INTEGER_TYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _is_exporting() -> bool:
    """In torch 2.11, ``torch.compiler.is_exporting()`` is true under ``torch.compile`` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def effect_of(
    fn: Callable[[Tensor], Tensor], like: Tensor, output_dtype: torch.dtype
) -> tuple[torch.device, torch.dtype]:
    """The device and the output's dtype that a module has after ``_apply(fn)``."""
    probes = [fn(like.new_empty(0, dtype=dtype)) for dtype in SPARSE_TYPES]
    is_cast = len({probe.dtype for probe in probes}) == 1
    if is_cast and probes[0].dtype not in SPARSE_TYPES:
        _checks.warn(f"embeddings cannot be {probes[0].dtype}; they are left")
        is_cast = False
    return probes[0].device, probes[0].dtype if is_cast else output_dtype


class Lookups(KnowsItsWrappers):
    learning_rate_tensor: Tensor
    iter: Tensor
    seed: Tensor
    bounds_check_warning: Tensor

    # A subclass sets these: the ops' buffers by name, and their ``tables`` argument.
    _buffer_names: list[str]
    _tables: Tensor
    _gradient_tables: list[Tensor]  # for OptimType.NONE: see UnfusedLookup

    def __init__(self, specs: list[TableSpec], options: Options, device: torch.device) -> None:
        super().__init__()
        self._embedding_specs = specs
        self._feature_table_map = options.feature_table_map
        self._table_names = options.table_names
        self.optimizer_key = options.optimizer_key
        self.stochastic_rounding = options.stochastic_rounding
        self._output_dtype = options.output_dtype
        self._pooling_mode = options.pooling_mode.value
        self._max_gradient = options.max_gradient
        self._config = options.config
        self._is_fused = options.config.type != OptimType.NONE
        self._bounds_check_mode = options.bounds_check_mode.value
        self._updater = Updater()
        self._weights = Quantity(WEIGHTS, options.weights_dtype)
        self._quantities = [self._weights, *options.config.states]
        self._feature_tables = description(self.feature_table_map)
        self._feature_dims = tuple(specs[table].dim for table in self.feature_table_map)
        self._total_dim = sum(self._feature_dims)
        self._trainable = set(range(len(specs)))
        self._any_trainable = True
        self._has_cache = False
        self._averaged_in: Any = None  # a weak reference to the AveragedModel that made this copy
        # A tensor, since under FakeTensorMode it has no value to read.
        self._first_seed = torch.randint(MAX_STEP, (1,), device="cpu")

        if self._is_fused:
            # Autograd calls a backward only on the way to something that requires a gradient.
            self.placeholder_autograd_tensor = nn.Parameter(torch.empty(0, device=device))
            _parameters.give_role(self.placeholder_autograd_tensor, _parameters.ANCHOR)
        for name, dtype in _SCALARS.items():
            scalar = torch.empty(1, dtype=dtype, device=device)
            self.register_buffer(name, scalar, persistent=name != "bounds_check_warning")
        self._own_names = {*self._parameters, *self._buffers}  # not those of a user's subclass
        self._reset_scalars()

    def _reset_scalars(self) -> None:
        self.seed.copy_(self._first_seed)
        self.iter.zero_()
        self.bounds_check_warning.zero_()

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
        """Looks up ``indices`` and pools each bag. The output's backward updates the tables."""
        if not (vbe_output is vbe_output_offsets is None):
            refuse_unsupported(locals())
        sizes, jagged = batch_size_per_feature_per_rank, None
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            jagged = indices
            indices, offsets, per_sample_weights, sizes = self._read_jagged(
                indices, offsets, per_sample_weights, sizes
            )
        if feature_requires_grad is not None:
            feature_requires_grad = self._feature_flags(feature_requires_grad)
        if not torch.compiler.is_dynamo_compiling():
            run: Callable[..., Tensor] = self._forward_eager
        elif self._can_be_compiled():
            run = self._forward_compiled
        else:
            run = self._forward_outside_the_graph
        output = run(indices, offsets, per_sample_weights, feature_requires_grad, sizes)
        if jagged is None:
            return output
        return restore_duplicates(output, jagged, self._feature_dims)

    def _can_be_compiled(self) -> bool:
        if self._has_cache or self._averaged_in is not None:
            return False
        # A sparse gradient cannot come out of a compiled graph.
        return self._is_fused or not torch.is_grad_enabled() or _is_exporting()

    @uncompiled
    def _forward_outside_the_graph(self, *arguments: Any) -> Tensor:
        return self._forward_eager(*arguments)

    def _forward_compiled(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        wanted: Tensor | None,
        sizes: BatchSizes | None,
    ) -> Tensor:
        lookup = with_constants(self._lookup(indices, offsets, sizes, self._config.for_reading))
        if not torch.is_grad_enabled() or _is_exporting():
            return lookup.run(indices, offsets, sample_weights)
        anchor = self.placeholder_autograd_tensor if self._any_trainable else None
        key, rule = self._updater.key, self._config.packed
        output: Tensor = CompiledLookup.apply(
            lookup, indices, offsets, sample_weights, wanted, key, anchor, rule
        )
        return output

    @never_compile
    def _forward_eager(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        wanted: Tensor | None,
        sizes: BatchSizes | None,
    ) -> Tensor:
        lookup = self._lookup(indices, offsets, sizes)
        if self._has_cache:
            lookup = self._through_cache(lookup)
        arguments = (lookup, indices, offsets, sample_weights, wanted, self._updater)
        anchor = self._parameters.get("placeholder_autograd_tensor")
        try:
            if not torch.is_grad_enabled() or _is_exporting():
                return lookup.run(indices, offsets, sample_weights)
            if not self._any_trainable:
                output: Tensor = FusedLookup.apply(*arguments, None)
            elif self._is_fused:
                output = FusedLookup.apply(*arguments, anchor)
            else:
                if lookup.bounds_check_mode == BoundsCheckMode.RAISE:
                    # A bad batch must leave no gradient, and this step waits for the device anyway.
                    lookup = lookup._replace(bounds_check_mode=BoundsCheckMode.FATAL.value)
                targets = self._gradient_tables
                output = UnfusedLookup.apply(
                    lookup, *arguments[1:], anchor, targets, *lookup.buffers
                )
        except (ValueError, RuntimeError) as error:
            self._name_tables_in(error)
            raise
        return output

    def _replicated_by(self, wrapper: DistributedDataParallel, prefix: str) -> None:
        self._updater.require_no_replicas = Replicas(wrapper).refuse

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP sets this on every module that it takes over.
        if name == "_is_fsdp_managed_module" and value and dist.get_world_size() > 1:
            self._updater.require_no_replicas = partial(refuse_replicas, "FSDP")
        super().__setattr__(name, value)

    def _row_cache(self) -> RowCache:
        """For a subclass that sets ``_has_cache``."""
        raise NotImplementedError

    def _through_cache(self, lookup: Lookup) -> Lookup:
        if lookup.step.is_meta:
            return lookup
        if type(lookup.step) is not Tensor or _is_exporting():
            raise RuntimeError("tables behind a cache cannot be exported or traced")
        anchor: Any = self._parameters["placeholder_autograd_tensor"]
        pins = self.training and torch.is_grad_enabled()
        return self._row_cache().redirect(lookup, pins, pins and anchor.requires_grad)

    @uncompiled
    def _prefetch(self, indices: Tensor, offsets: Tensor | None, sizes: BatchSizes | None) -> None:
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            indices, offsets, _, sizes = self._read_jagged(indices, offsets, None, sizes)
        if self._has_cache and not self.iter.is_meta:
            batch_sizes = self._lookup(indices, offsets, sizes).batch_sizes
            self._row_cache().prefetch(indices, offsets, batch_sizes)

    def _read_jagged(
        self, batch: object, offsets: object, weights: Tensor | None, sizes: BatchSizes | None
    ) -> tuple[Tensor, Tensor, Tensor | None, BatchSizes | None]:
        if offsets is not None or not is_keyed_jagged(batch):
            raise TypeError(
                "indices and offsets must be tensors, or indices alone a KeyedJaggedTensor; "
                "pack_bags makes them from lists"
            )
        require_keys(batch, self.feature_table_map, self.table_names)
        return read_keyed_jagged(batch, weights, sizes)

    def _lookup(
        self,
        indices: Tensor,
        offsets: Tensor,
        sizes: BatchSizes | None,
        rule: RuleArguments | None = None,
    ) -> Lookup:
        batch_sizes: list[int] = []
        if sizes is not None:
            try:
                ranks, bags = list(map(len, sizes)), list(map(sum, sizes))
            except TypeError:
                raise TypeError(
                    "batch_size_per_feature_per_rank must have a list of integers for each feature"
                ) from None
            if len(ranks) != len(self._feature_dims) or not 0 < min(ranks) == max(ranks):
                raise ValueError(
                    f"batch_size_per_feature_per_rank has lists of lengths {ranks}; "
                    f"each of {len(self._feature_dims)} features needs one size per rank"
                )
            batch_sizes = list(itertools.chain.from_iterable(sizes))
            shape = [sum(map(operator.mul, bags, self._feature_dims))]
        elif self._pooling_mode == _SEQUENCE:
            shape = [indices.numel(), self._feature_dims[0]]
        else:
            shape = [(offsets.numel() - 1) // len(self._feature_dims), self._total_dim]

        # Straight from the dicts: nn.Module's attribute lookup would show in a small batch.
        scalars: Any = self._buffers
        tables: Any = scalars if self._is_fused else self._parameters
        return Lookup(
            [tables[name] for name in self._buffer_names],
            self._tables,
            self._feature_tables,
            batch_sizes,
            self._pooling_mode,
            shape,
            self._output_dtype,
            self._bounds_check_mode,
            scalars["bounds_check_warning"],
            self._config.arguments if rule is None else rule,
            scalars["learning_rate_tensor"],
            scalars["iter"],
            scalars["seed"] if self.stochastic_rounding else None,
            self._max_gradient,
            why_no_update(self.training),
        )

    def _feature_flags(self, flags: Tensor) -> Tensor:
        if not self.iter.is_meta:
            _checks.dense_tensor(flags, "feature_requires_grad")
        if flags.shape != (len(self._feature_dims),):
            raise ValueError(
                f"feature_requires_grad has shape {list(flags.shape)}, but there are "
                f"{len(self._feature_dims)} features"
            )
        return flags.to(self.current_device, torch.bool)

    def _name_tables_in(self, error: Exception) -> None:
        """The ops know tables by number only."""
        if error.args and isinstance(error.args[0], str):
            text = re.sub(r"(?<=, )table (\d+)", lambda m: self._label(int(m[1])), error.args[0])
            error.args = (text, *error.args[1:])

    def _label(self, table: int) -> str:
        name = "" if self.table_names is None else f" ({self.table_names[table]!r})"
        return f"table {table}{name}"

    @property
    def embedding_specs(self) -> list[TableSpec]:
        return self._embedding_specs

    @property
    def feature_table_map(self) -> list[int]:
        return self._feature_table_map

    @property
    def table_names(self) -> list[str] | None:
        return self._table_names

    @property
    def total_D(self) -> int:
        return self._total_dim

    @property
    def current_device(self) -> torch.device:
        return self.iter.device

    @property
    def optimizer(self) -> OptimType:
        return self._config.type

    @property
    def pooling_mode(self) -> PoolingMode:
        return PoolingMode(self._pooling_mode)

    @property
    def bounds_check_mode(self) -> BoundsCheckMode:
        return BoundsCheckMode(self._bounds_check_mode)

    @property
    def weights_precision(self) -> SparseType:
        return SPARSE_TYPES[self._weights.dtype]

    @property
    def output_dtype(self) -> SparseType:
        return SPARSE_TYPES[self._output_dtype]

    @property
    def weight_decay_mode(self) -> WeightDecayMode:
        return self._config.decay_mode

    @property
    def dims(self) -> list[int]:
        return [spec.dim for spec in self.embedding_specs]

    @property
    def max_D(self) -> int:
        return max(self.dims)

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Moves tensors but never casts them: a cast such as ``half()`` changes the output."""
        target, output_dtype = effect_of(fn, self.iter, self._output_dtype)
        specs = move_specs(self.embedding_specs, target)
        self._output_dtype = output_dtype

        own = {name: getattr(self, name) for name in self._own_names}
        owners = {id(tensor): name for name, tensor in own.items()}
        gradients = [tensor.grad for tensor in own.values()]  # kept, so that their ids stay theirs
        owners |= {id(g): name for name, g in zip(own, gradients, strict=True) if g is not None}
        scalars = {} if self.iter.is_meta else {name: own[name] for name in _SCALARS}

        def move(tensor: Tensor) -> Tensor:
            name = owners.get(id(tensor))
            return fn(tensor) if name is None else self._move(name, tensor, fn, target)

        super()._apply(move, recurse)
        self._embedding_specs = specs
        for name, value in scalars.items():
            if getattr(self, name) is not value:
                getattr(self, name).copy_(value)  # to_empty() would leave it as garbage
        return self

    def _move(
        self, name: str, tensor: Tensor, fn: Callable[[Tensor], Tensor], target: torch.device
    ) -> Tensor:
        """``tensor`` is the attribute of that name, or its gradient."""
        if tensor.is_sparse:
            return tensor.to(target)
        bits = tensor.view(_INTEGER_TYPES[tensor.itemsize])
        moved = fn(bits)
        if moved is bits or moved.dtype != bits.dtype:
            return tensor.to(target)
        prefer_huge_pages(moved)
        return moved.view(tensor.dtype)
