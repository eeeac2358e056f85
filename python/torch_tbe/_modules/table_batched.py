"""FBGEMM's main module: tables in memory."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._config import checks
from .._config.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from .._config.optim_type import OptimType
from .._config.optimizer import GlobalWeightDecayDefinition
from .._config.options import read_options
from .._config.specs import read_specs
from .._config.split_state import SplitState
from .._interop import embedding_bags, fbgemm_arguments
from .._interop.pruned_rows import pruned_rows
from .._ops.batch import BatchSizes
from .._storage.cache import CacheStats
from .._storage.cached import make_storage
from .._storage.clock import Clock
from .._tables.gradient_layout import split_gradients
from .._tables.table_set import TableSet
from ..optim import EmbeddingFusedOptimizer
from .flat_buffers import FlatBuffersModule, require_placements

_READ_HERE = ("embedding_specs", "device", "cache_algorithm", "cache_load_factor", "cache_sets")


class TableBatchedEmbeddingBags(FlatBuffersModule):
    """Embedding tables that are looked up in one call and updated in its backward pass.

    The arguments have the names and order of FBGEMM's ``SplitTableBatchedEmbeddingBagsCodegen``.
    Pass all after the first by keyword. The weights start at zero.

    Args:
        embedding_specs: For each table, ``(rows, dim)`` or, to say where it lies,
            ``(rows, dim, EmbeddingLocation, ComputeDevice)``.
        feature_table_map: The table that each feature reads. By default, each table has one.
        table_names: Names for loading, freezing, ``fused_optimizer`` and messages.
        device: ``cpu``, ``cuda`` or ``meta``; by default that of the specs, or torch's.
        pooling_mode: ``SUM``, ``MEAN``, or ``NONE`` for a row per id.
        weights_precision, output_dtype: ``FP32``, ``FP16`` or ``BF16``.
        stochastic_rounding: Makes 16-bit stores unbiased.
        bounds_check_mode: What a bad id or offset does. By default it raises.
        optimizer: The update rule, or ``OptimType.NONE`` for a sparse gradient.
        learning_rate: 0.01 by default. One that is given may outlast the load of a state dict.
        eps, beta1, beta2, momentum, eta, hyper_parameters: The rule's own hyper-parameters, by
            name. ``None`` stands for the rule's default; docs/semantics.md lists them.
        weight_decay, weight_decay_mode: How much rows decay, and in which way.
        global_weight_decay: The settings of ``WeightDecayMode.DECOUPLE_GLOBAL``.
        gradient_clipping, max_gradient: Whether the output's gradient is clamped, and to what
            limit; by default 1.
        max_norm: The greatest norm of an updated row; 0 sets none.
        optimizer_state_dtypes: ``FP32`` or ``BF16`` for each state, by name.
        initial_accumulator_value: Where the sums of squares of the Adagrads and FTRL start.
        optimizer_key: The key of ``fused_optimizer``, which schedules go by.
        update_on: ``"backward"``, or ``"step"`` for an update in ``fused_optimizer.step()``.
        skip_non_finite: Leaves a row as it is if its summed gradient is not finite.
        track_changes: Lets ``save_changes`` keep served copies up to date.
        cache_load_factor, cache_sets, cache_algorithm: The row cache of ``MANAGED_CACHING`` tables
            holds this share of their rows or, if given, so many sets of 32.

    These are hints to FBGEMM, which change nothing here: ``cache_reserved_memory``,
    ``cache_precision``, ``enforce_hbm``, ``use_experimental_tbe``, ``prefetch_pipeline``,
    ``multipass_prefetch_config``, ``uvm_host_mapped``, ``embedding_shard_info``,
    ``embedding_table_index_type``, ``embedding_table_offset_type`` and ``res_params``.

    These are features of FBGEMM that do not exist here, and each is refused unless it has its
    default: ``record_cache_metrics``, ``gather_uvm_cache_stats``, ``stats_reporter_config``,
    ``ar_alpha``, ``ema_beta``, ``min_shrinkage``, ``ensemble_mode``, ``emainplace_mode``,
    ``counter_based_regularization``, ``cowclip_regularization``, ``extra_optimizer_config``,
    ``uvm_non_rowwise_momentum``, ``tbe_input_multiplexer_config``,
    ``enable_raw_embedding_streaming``, ``is_qr_tbe`` and ``preallocated_host_buffers``.

    Shape:
        - Input: ``indices`` of shape ``[ids]`` and ``offsets`` of shape ``[features * bags + 1]``,
          as ``pack_bags`` makes them. ``forward`` describes the further arguments.
        - Output: ``[bags, sum of the features' dims]``, or ``[ids, dim]`` without pooling.

    Example:
        >>> from torch_tbe import OptimType, TableBatchedEmbeddingBags, pack_bags
        >>> tbe = TableBatchedEmbeddingBags(
        ...     [(1000, 16), (50, 8)], optimizer=OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1
        ... )
        >>> tbe.init_embedding_weights_uniform(-0.1, 0.1)
        >>> output = tbe(*pack_bags([[7, 42], [[1, 2, 3], []]]))  # two features of two bags
        >>> output.shape
        torch.Size([2, 24])
        >>> output.sum().backward()  # updates the rows that were read
        >>> tbe.get_optimizer_step()
        1
    """

    def __init__(
        self,
        embedding_specs: Sequence[Sequence[Any]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType | torch.dtype = SparseType.FP32,
        output_dtype: SparseType | torch.dtype = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: OptimType = OptimType.EXACT_SGD,
        record_cache_metrics: None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool | None = None,
        max_gradient: float | None = None,
        max_norm: float = 0.0,
        learning_rate: float | None = None,
        eps: float | None = None,
        momentum: float | None = None,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        eta: float | None = None,
        beta1: float | None = None,
        beta2: float | None = None,
        ensemble_mode: object = None,
        emainplace_mode: object = None,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.RAISE,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: None = None,
        table_names: Sequence[str] | None = None,
        optimizer_state_dtypes: Mapping[str, SparseType | torch.dtype] | None = None,
        multipass_prefetch_config: object = None,
        global_weight_decay: GlobalWeightDecayDefinition | None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: object = None,
        tbe_input_multiplexer_config: None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: object = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: None = None,
        *,
        initial_accumulator_value: float = 0.0,
        optimizer_key: str | None = None,
        update_on: str = "backward",
        skip_non_finite: bool = False,
        track_changes: bool = False,
        **hyper_parameters: float,
    ) -> None:
        given = {k: v for k, v in locals().items() if k not in ("self", "__class__", *_READ_HERE)}
        given |= given.pop("hyper_parameters")
        super().__init__()
        given = fbgemm_arguments.OF_MAIN_MODULE.remove_from(given)
        specs, device = read_specs(embedding_specs, device)
        options = read_options(specs, **given)
        require_placements(specs, options, device)
        tensors = self._tensors()
        storage = make_storage(
            specs,
            options,
            tensors,
            device,
            cache_algorithm=cache_algorithm,
            cache_load_factor=cache_load_factor,
            cache_sets=cache_sets,
        )
        self._hold(TableSet(options, storage, Clock(tensors, options, device)))

    @cached_property
    def fused_optimizer(self) -> EmbeddingFusedOptimizer:
        """The update rule, as a ``torch.optim.Optimizer``."""
        return EmbeddingFusedOptimizer(self)

    def split_states(self) -> dict[str, SplitState]:
        """Where each table's weights and states lie, by the name of their buffers."""
        return {each.name: each.split(self.embedding_specs) for each in self._storage.quantities}

    def split_embedding_gradients(self) -> list[Tensor]:
        """With ``OptimType.NONE``, each table's gradient as a sparse ``[rows, dim]`` tensor."""
        if self.table_set.is_fused:
            raise ValueError(f"optimizer {self.optimizer.name} leaves no gradient; NONE does")
        weights = self.table_set.options.weights
        return split_gradients(self.embedding_specs, weights, self._storage.weight_parameters())

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Fills all tables from torch's generator.

        Args:
            min_val, max_val: The range of the new weights.
        """
        for weights in self.split_embedding_weights():
            weights.uniform_(min_val, max_val)
        self.table_set.forgive_decay()

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes some rows and restarts their states.

        Args:
            pruned_indices: The rows, in groups.
            pruned_indices_offsets: Where each group starts, and where the last one ends.
            logical_table_ids, buffer_ids: Group ``buffer_ids[i]`` lists rows of the table that
                feature ``logical_table_ids[i]`` reads.
        """
        pruned = pruned_rows(
            pruned_indices,
            pruned_indices_offsets,
            logical_table_ids,
            buffer_ids,
            self.feature_table_map,
            [spec.rows for spec in self.embedding_specs],
        )
        first = {q: torch.tensor(q.initial_value, dtype=q.dtype) for q in self._storage.quantities}
        for table, rows in list(pruned):  # all are checked before any row changes
            self._storage.write(table, rows, first)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """Starts to bring a later batch's rows into the cache. It never changes a result.

        Args:
            indices, offsets, batch_size_per_feature_per_rank: The batch, as for ``forward``.
            forward_stream: On a GPU, the stream of the lookups, if this call is made on another.
                The prefetch then follows the work that is queued there so far.
        """
        self._prefetch(indices, offsets, batch_size_per_feature_per_rank, forward_stream)

    def flush(self) -> None:
        """Writes the cache back and empties it."""
        self._storage.empty_cache()

    def reset_cache_states(self) -> None:
        """The same as ``flush``. Unlike in FBGEMM, no update is lost."""
        self.flush()

    def cache_stats(self) -> CacheStats:
        """The counts of the row cache; all zero if no table is at ``MANAGED_CACHING``."""
        return self._storage.cache_stats()

    @classmethod
    def from_embedding_bags(
        cls, bags: Sequence[nn.EmbeddingBag], **arguments: Any
    ) -> "TableBatchedEmbeddingBags":
        """A module with a feature for each bag, and a copy of its weights.

        Args:
            bags: They must agree in mode, dtype and device. Those that share weights share a
                table, and frozen ones stay frozen.
            arguments: For the constructor.
        """
        weights, layout = embedding_bags.read_bags(bags)
        module = cls(**layout | arguments)
        for view, weight in zip(module.split_embedding_weights(), weights, strict=True):
            view.copy_(weight.detach())
        module.freeze(table for table, weight in enumerate(weights) if not weight.requires_grad)
        return module

    def to_embedding_bags(self) -> nn.ModuleList:
        """A frozen ``nn.EmbeddingBag`` for each feature, with a copy of its up-to-date rows."""
        self.table_set.raise_late_error()
        weights = [self.table_set.current_weights(table) for table in range(len(self.dims))]
        return embedding_bags.make_bags(weights, self.feature_table_map, self.pooling_mode)

    def _describe_table(self, table: int) -> str:
        return f"{super()._describe_table(table)}, {self.embedding_specs[table].location.name}"

    def _describe_memory(self) -> str:
        weights, *states = self._storage.bytes_per_quantity()
        return (
            f"memory on {self.current_device}: {checks.format_bytes(weights)} of weights, "
            f"{checks.format_bytes(sum(states))} of states"
        )
