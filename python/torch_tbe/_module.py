"""The module that users hold."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _embedding_bags, _managed, _rows, _specs
from ._cache import CacheStats
from ._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    as_member,
)
from ._fbgemm_arguments import refuse_unsupported
from ._layout import format_bytes
from ._optimizer import GlobalWeightDecayDefinition
from ._options import read_options
from ._saving import SavedTables
from ._sparse import split_gradients
from ._split_state import SplitState

if TYPE_CHECKING:
    from .optim import EmbeddingFusedOptimizer


class TableBatchedEmbeddingBags(SavedTables):
    """Embedding tables that are looked up in one call and updated in its backward pass.

    The arguments are FBGEMM's, in its order. docs/python.md describes them, and
    docs/migrating.md lists those that are only hints or are refused.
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
        eps: float = 1e-8,
        momentum: float | None = None,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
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
        ftrl_l1: float = 0.0,
        ftrl_l2: float = 0.0,
    ) -> None:
        refuse_unsupported(locals())
        specs, device = _specs.read_specs(embedding_specs, device)
        options = read_options(
            specs,
            feature_table_map,
            table_names=table_names,
            weights_precision=weights_precision,
            output_dtype=output_dtype,
            pooling_mode=pooling_mode,
            bounds_check_mode=bounds_check_mode,
            optimizer=optimizer,
            learning_rate=learning_rate,
            stochastic_rounding=stochastic_rounding,
            gradient_clipping=gradient_clipping,
            max_gradient=max_gradient,
            weight_decay_mode=weight_decay_mode,
            global_weight_decay=global_weight_decay,
            optimizer_state_dtypes=optimizer_state_dtypes,
            initial_accumulator_value=initial_accumulator_value,
            optimizer_key=optimizer_key,
            eps=eps,
            momentum=momentum,
            eta=eta,
            beta1=beta1,
            beta2=beta2,
            ftrl_l1=ftrl_l1,
            ftrl_l2=ftrl_l2,
            weight_decay=weight_decay,
            max_norm=max_norm,
        )
        cache_size = _managed.read_cache_size(specs, cache_load_factor, cache_sets)
        cache_algorithm = as_member(CacheAlgorithm, cache_algorithm, "cache_algorithm")
        super().__init__(specs, options, cache_size, cache_algorithm, device)

    @cached_property
    def fused_optimizer(self) -> "EmbeddingFusedOptimizer":
        """The optimizer that backward applies, as a ``torch.optim.Optimizer``."""
        from .optim import EmbeddingFusedOptimizer  # which imports this module

        return EmbeddingFusedOptimizer(self)

    def split_states(self) -> dict[str, SplitState]:
        """Where each table's weights and states lie, by the name of their buffers."""
        return {each.name: each.split(self.embedding_specs) for each in self._quantities}

    def split_embedding_gradients(self) -> list[Tensor]:
        """With ``OptimType.NONE``, each table's gradient as a sparse ``[rows, dim]`` tensor."""
        if self._is_fused:
            raise ValueError(f"optimizer {self._config.type.name} leaves no gradient; NONE does")
        return split_gradients(self.embedding_specs, self._weights, self._weight_parameters())

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for weights in self.split_embedding_weights():
            weights.uniform_(min_val, max_val)
        self._forgive_decay()

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes rows and restarts their states.

        Group ``buffer_ids[i]`` of ``pruned_indices``, as ``pruned_indices_offsets`` bounds it,
        lists rows of the table of feature ``logical_table_ids[i]``.
        """
        pruned = _rows.pruned_rows(
            pruned_indices,
            pruned_indices_offsets,
            logical_table_ids,
            buffer_ids,
            self.feature_table_map,
            [spec.rows for spec in self.embedding_specs],
        )
        views = [(self._views(quantity), quantity.initial_value) for quantity in self._quantities]
        for table, rows in list(pruned):  # all are checked before any row changes
            for tables, value in views:
                tables[table][rows.to(tables[table].device)] = value

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Starts to bring a later batch's rows into the cache. It never changes a result."""
        self._prefetch(indices, offsets, batch_size_per_feature_per_rank)

    def flush(self) -> None:
        """Writes the cache back and empties it."""
        self._settle_buffers()

    def reset_cache_states(self) -> None:
        """Empties the cache. No update is lost: it flushes."""
        self.flush()

    def cache_stats(self) -> CacheStats:
        """All zero if no table is at ``MANAGED_CACHING``."""
        has_cache = self._has_cache and not self.iter.is_meta
        return self._row_cache().stats() if has_cache else CacheStats()

    @classmethod
    def from_embedding_bags(
        cls, bags: Sequence[nn.EmbeddingBag], **arguments: Any
    ) -> "TableBatchedEmbeddingBags":
        """A module with a feature for each bag and a copy of its weights.

        Bags that share weights share a table, and frozen ones stay frozen. ``arguments`` go to
        the constructor.
        """
        weights, layout = _embedding_bags.read_bags(bags)
        module = cls(**layout | arguments)
        for view, weight in zip(module.split_embedding_weights(), weights, strict=True):
            view.copy_(weight.detach())
        module.freeze(table for table, weight in enumerate(weights) if not weight.requires_grad)
        return module

    def to_embedding_bags(self) -> nn.ModuleList:
        """A frozen ``nn.EmbeddingBag`` for each feature, with a copy of its up-to-date rows."""
        self._raise_late_error()
        device = self.current_device
        weights = [view.to(device, copy=True) for view in self._views(self._weights)]
        if self._owes_decay():
            for rows, steps in zip(weights, self._views(self._config.states[-1]), strict=True):
                self._settle_decay(rows, steps.to(device, copy=True), None)
        return _embedding_bags.make_bags(weights, self.feature_table_map, self.pooling_mode)

    def _describe_table(self, table: int) -> str:
        return f"{super()._describe_table(table)}, {self.embedding_specs[table].location.name}"

    def _describe_memory(self) -> str:
        weights, *states = self._bytes_per_quantity()
        return (
            f"memory on {self.current_device}: {format_bytes(weights)} of weights, "
            f"{format_bytes(sum(states))} of states"
        )
