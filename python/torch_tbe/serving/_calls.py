"""Served tables are called as their source is. Each of the three ways is a subclass."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _ops
from .._config import checks
from .._config.enums import PoolingMode
from .._config.ids import signed
from .._config.specs import HASHED
from .._config.store_options import Path
from .._interop import fbgemm_arguments, features, jagged
from .._interop.embeddings import Embeddings
from .._ops.batch import BatchSizes, count_bags, make_batch
from .._torch_internals import uncompiled
from ._image import Image
from ._module import ServedTables, whole_tables
from ._snapshot import Snapshot


def load(path: Path, device: torch.device | str | int | None = "cpu") -> ServedTables:
    """Maps a file that ``ServedTables.save`` wrote. Processes that load one file share its memory.

    It reads only a small part of the file. Lookups check the rest for damage as they come to it.

    Args:
        path: The file. Replace it only by a rename, as ``save`` does, never by writing over it.
        device: ``cpu``, or ``cuda``, which gets a copy.

    Example:
        >>> from torch_tbe import EmbeddingTables, Table, serving
        >>> EmbeddingTables([Table("item", 1000, 16)]).for_inference("int8").save("items.tbe")
        >>> serving.load("items.tbe").lookup("item", [7, 42]).shape
        torch.Size([2, 16])
    """
    image = Image.map(checks.local_path(path, "path", "file"))
    return serve(whole_tables(image), checks.device(device))


def serve(image: Image, device: torch.device) -> ServedTables:
    kinds = {"flat": ServedFlatTables, "named": ServedNamedTables, "sharded": ServedShardedTables}
    return kinds[image.header.schema.call](image, device)


class ServedFlatTables(ServedTables):
    """Of ``TableBatchedEmbeddingBags`` or ``SSDTableBatchedEmbeddingBags``."""

    def __init__(self, image: Image, device: torch.device) -> None:
        super().__init__(image, device)
        schema = image.header.schema
        self._pooling_mode = self._features[0].pooling.value
        self._has_hashed_tables = any(table.rows is None for table in schema.tables)
        self.feature_table_map = [feature.table for feature in schema.features]
        names = [table.name for table in schema.tables if table.name is not None]
        self.table_names = names or None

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
        if not (vbe_output is vbe_output_offsets is None):
            fbgemm_arguments.OF_FORWARD.remove_from(locals())
        weights, sizes, keyed = per_sample_weights, batch_size_per_feature_per_rank, None
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            keyed = indices
            jagged.require_keys(keyed, offsets, self.feature_table_map, self.table_names)
            indices, offsets, weights, sizes = jagged.read_keyed_jagged(keyed, weights, sizes)
        if self._has_hashed_tables:
            indices = signed(indices)
        shape = self._pooling_mode, self._dims, self._total_dim
        batch = make_batch(indices, offsets, weights, sizes, *shape)
        output = self._pool(self._current, self._feature_tables, batch)
        return output if keyed is None else jagged.restore_duplicates(output, keyed, self._dims)


class _ByName(ServedTables):
    def __init__(self, image: Image, device: torch.device) -> None:
        super().__init__(image, device)
        self._keys = dict.fromkeys(feature.key for feature in self._features)
        self._positions = {each.name: position for position, each in enumerate(self._features)}
        self._output_order = image.header.schema.output_order

    @property
    def feature_names(self) -> list[str]:
        """In the order of the output."""
        return list(self._output_order or self._positions)

    def _by_name(self, ids: Any, weights: Any, concatenate: bool) -> Any:
        by_key = features.read_features(ids, weights, self._keys, self._current.device)
        given = [(each, by_key[each.key]) for each in self._features if each.key in by_key]
        has_all = len(given) == len(self._features) and not self._output_order
        if concatenate and has_all and features.has_one_batch_size(given):
            return self._pool_features(self._feature_tables, given, self._as_matrix_batch)
        outputs = {}
        if given:
            flat = self._pool_features(self._feature_tables, given, self._as_flat_batch)
            rows = features.split_output(flat, given)
            outputs = {each.name: own.as_output(each, rows[each.name]) for each, own in given}
        if self._output_order:
            outputs = {name: outputs[name] for name in self._output_order if name in outputs}
        return features.concatenated(outputs) if concatenate else outputs

    def _as_matrix_batch(self, given: features.Features) -> _ops.Batch:
        return features.as_matrix_batch(given, self._total_dim)

    def _as_flat_batch(self, given: features.Features) -> _ops.Batch:
        return features.as_flat_batch(given, self._positions, len(self._features))


class ServedNamedTables(_ByName):
    """Of ``EmbeddingTables``."""

    def forward(
        self,
        features: Mapping[str, Any],
        weights: Mapping[str, Any] | None = None,
        *,
        concatenate: bool = False,
    ) -> Any:
        return self._by_name(features, weights, concatenate)


class _Ready(NamedTuple):
    """Stands for ``PendingEmbeddings``, with nothing to wait for."""

    output: Any

    def wait(self) -> Any:
        return self.output


class ServedShardedTables(_ByName):
    """Of ``ShardedEmbeddingBags``. It has the whole tables, and needs no other rank."""

    def __init__(self, image: Image, device: torch.device) -> None:
        super().__init__(image, device)
        self._modes = [feature.pooling.value for feature in self._features]
        self._is_one_lookup = set(self._modes) in ({PoolingMode.SUM}, {PoolingMode.MEAN})
        self._padded = [each.name for each in self._named_tables if each.padding_idx is not None]
        self._has_hashed_tables = any(table.rows is None for table in self._named_tables)

    def forward(
        self,
        indices: Any,
        offsets: Any = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        *,
        weights: Mapping[str, Any] | None = None,
        concatenate: bool = False,
        batch_size_per_feature: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Any:
        others = per_sample_weights, feature_requires_grad, batch_size_per_feature
        if not (isinstance(indices, Mapping) or weights is not None or concatenate):
            output = self._by_position(indices, offsets, per_sample_weights, batch_size_per_feature)
        elif any(each is not None for each in others) or not (offsets is None or weights is None):
            raise ValueError("a dict of features takes only weights, concatenate and async_op")
        else:
            output = self._by_name(indices, offsets if weights is None else weights, concatenate)
        return _Ready(output) if async_op else output

    def _by_position(self, indices: Any, offsets: Any, weights: Tensor | None, sizes: Any) -> Any:
        if self._padded:
            raise ValueError(
                f"table {self._padded[0]!r} has a padding_idx, so the batch must be a dict"
            )
        if offsets is None and jagged.is_keyed_jagged(indices):
            output = self._by_position(
                *jagged.read_for_one_rank(indices, weights, sizes, self._features)
            )
            is_pooled = isinstance(output, Tensor)
            return jagged.restore_duplicates(output, indices, self._dims) if is_pooled else output
        if not (isinstance(indices, Tensor) and isinstance(offsets, Tensor)):
            raise TypeError(
                "indices and offsets must be tensors, or indices alone a dict of features"
            )
        indices = signed(indices) if self._has_hashed_tables else indices
        if not self._is_one_lookup:
            return self._feature_by_feature(indices, offsets, weights, sizes)
        if sizes is not None:
            sizes = [[bags] for bags in count_bags(offsets.numel(), len(self._dims), sizes)]
        batch = make_batch(
            indices, offsets, weights, sizes, self._modes[0], self._dims, self._total_dim
        )
        return self._pool(self._current, self._feature_tables, batch)

    @uncompiled  # It reads where the features' ids start.
    def _feature_by_feature(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None, sizes: Any
    ) -> Tensor | Embeddings:
        """The op has one pooling mode for all its features, and these have several."""
        snapshot, counts = (
            self._current.snapshot,
            count_bags(offsets.numel(), len(self._dims), sizes),
        )
        indices, offsets = self._repair(snapshot, indices, offsets, counts)
        if weights is not None and weights.shape != indices.shape:
            raise ValueError(
                f"per_sample_weights has {weights.numel()} entries, but needs {len(indices)}"
            )
        first_bags = [*itertools.accumulate(counts, initial=0)]
        first_ids, pooled, sequences = offsets[first_bags].tolist(), [], {}
        for f, (feature, mode) in enumerate(zip(self._features, self._modes, strict=True)):
            own = slice(first_ids[f], first_ids[f + 1])
            bags = offsets[first_bags[f] : first_bags[f + 1] + 1] - own.start
            if mode == PoolingMode.NONE:
                bags, mode = (
                    torch.arange(own.stop - own.start + 1, device=bags.device),
                    PoolingMode.SUM.value,
                )
            shape = [len(bags) - 1, feature.table.dim]
            batch = _ops.Batch(
                indices[own], bags, None if weights is None else weights[own], [], mode, shape
            )
            output = self._pool(snapshot, self._feature_tables[f : f + 1], batch)
            if feature.pooling == PoolingMode.NONE:
                sequences[feature.name] = output
            else:
                pooled.append(output if sizes is None else output.flatten())
        empty = indices.new_empty(
            [counts[0], 0] if sizes is None else [0], dtype=self._output_dtype
        )
        output = torch.cat([empty, *pooled], -1)
        return Embeddings(output, sequences) if sequences else output

    def _repair(
        self, snapshot: Snapshot, indices: Tensor, offsets: Tensor, counts: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Bad input is reported for the whole batch, so that positions are the caller's."""
        mode, tables = self.bounds_check_mode.name, snapshot.schema.tables
        rows = [tables[feature.table].rows or HASHED for feature in snapshot.schema.features]
        reports = not mode.endswith(("IGNORE", "NONE"))
        repaired = _ops.repair_batch(
            indices, offsets, feature_rows=rows, batch_sizes=counts, report_faults=reports
        )
        if repaired.fault_count:
            fault = features.name_features_in(repaired.first_fault, self._features)
            if not mode.endswith("WARNING"):
                raise ValueError(fault)
            if not self.bounds_check_warning.any():
                checks.warn(fault + features.AFTER_FIRST_FAULT)
            self.bounds_check_warning += repaired.fault_count
        return repaired.indices, repaired.offsets
