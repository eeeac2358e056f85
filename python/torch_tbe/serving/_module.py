"""The module that serves tables. _calls.py has its ``forward``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._config import checks
from .._config.enums import SPARSE_TYPES, BoundsCheckMode, PoolingMode, as_member, float_dtype
from .._config.ids import ids_of
from .._config.specs import MAX_STORED_ROWS
from .._config.store_options import Path
from .._config.table import Feature
from .._interop.features import Features, as_flat_batch, explain_fault, read_features
from .._interop.moves import effect_of
from .._ops import Batch
from .._torch_internals import is_exporting, static_integers
from ._current import Current
from ._image import DamagedFileError, Header, Image
from ._layers import with_changes
from ._no_gradient import refusing_gradient
from ._schema import TableKey, find_table
from ._snapshot import Snapshot
from ._topk import find_best
from ._versions import Version

_STATE_KEY = "file"
_TABLES_IN_REPR = 8


class TopK(NamedTuple):
    """What ``topk`` finds for each query, from the best down.

    Args:
        scores: The dot products, in FP32.
        ids: The ids of their rows, as int64.

    Example:
        >>> import torch
        >>> from torch_tbe import EmbeddingTables, Table
        >>> served = EmbeddingTables([Table("item", 100, 8)]).for_inference("int8")
        >>> served.topk("item", torch.ones(2, 8), 5).ids.shape
        torch.Size([2, 5])
    """

    scores: Tensor
    ids: Tensor


class ServedTables(nn.Module):
    """Tables that only look up, as ``for_inference`` and ``torch_tbe.serving.load`` give them.

    It is called as the module that it was made from. Any number of threads may use it at once.

    Shape:
        Those of the module that it was made from.

    Example:
        >>> from torch_tbe import EmbeddingTables, Table, serving
        >>> EmbeddingTables([Table("item", 1000, 16)]).for_inference("int4").save("items.tbe")
        >>> served = serving.load("items.tbe")
        >>> served({"item": [[3, 11], [5]]})["item"].shape
        torch.Size([2, 16])
    """

    bounds_check_warning: Tensor

    def __init__(self, image: Image, device: torch.device) -> None:
        super().__init__()
        schema = image.header.schema
        self._current = Current(Snapshot([image], device))
        self._features = schema.named_features()
        self._named_tables = schema.named_tables()
        self._table_keys = schema.table_keys()
        self._output_dtype = float_dtype(schema.output_dtype, "output_dtype")
        self.bounds_check_mode = BoundsCheckMode[schema.bounds_check_mode]
        self._dims = tuple(feature.table.dim for feature in self._features)
        self._total_dim = sum(self._dims)
        with torch.inference_mode(False):
            self._feature_tables = static_integers([each.table for each in schema.features])
            self._each_table = static_integers(range(len(schema.tables)))
            counter = torch.zeros(1, dtype=torch.int64, device=device)
        self.register_buffer("bounds_check_warning", counter, persistent=False)

    # Lookups.

    def lookup(self, table: TableKey, ids: Any) -> Tensor:
        """The row of each id.

        Args:
            table: Its name or, if the source took indices and offsets alone, its position.
            ids: In any form that a dict of features takes.

        Shape:
            ``[*]`` gives ``[*, dim]``.
        """
        position = find_table(self._table_keys, table)
        name = self._named_tables[position].name
        feature = Feature(name, name, self._named_tables[position], PoolingMode.NONE)
        given = read_features({name: ids}, None, {name: None}, self._current.device)[name]
        rows = self._pool_features(
            self._each_table,
            [(feature, given)],
            lambda own: as_flat_batch(own, {name: position}, len(self._named_tables)),
        )
        return given.as_output(feature, rows)

    def weight(self, table: TableKey) -> Tensor:
        """All rows of a table, for a tied layer. Each call expands them, which ``topk`` does not.

        Args:
            table: As for ``lookup``. It must not be stored or hashed.

        Shape:
            ``[rows, dim]``, in the dtype of the output.
        """
        position, schema = find_table(self._table_keys, table), self._current.snapshot.schema
        _, rows, dim, _, is_stored, *_ = schema.tables[position]
        if rows is None or is_stored:
            raise ValueError(f"{schema.label(position)} is stored; use lookup() or topk()")
        ids = torch.arange(rows + 1, device=self._current.device)
        batch = Batch(ids[:-1], ids, None, [], output_shape=[rows, dim])
        return self._pool(self._current, self._each_table[position : position + 1], batch)

    def _pool_features(
        self, feature_tables: Tensor, given: Features, as_batch: Callable[[Features], Batch]
    ) -> Tensor:
        try:
            return self._pool(self._current, feature_tables, as_batch(given))
        except DamagedFileError:
            raise
        except ValueError:
            now = {table.name: table for table in self._current.snapshot.schema.named_tables()}
            resized = [(each._replace(table=now[each.table.name]), ids) for each, ids in given]
            if fault := explain_fault(resized, self._current.device):
                raise ValueError(fault) from None
            raise

    def _pool(self, rows: Current | Snapshot, feature_tables: Tensor, batch: Batch) -> Tensor:
        counter: Any = self._buffers["bounds_check_warning"]  # the attribute would show in latency
        options = self._output_dtype, self._mode, counter
        weights = batch.sample_weights
        if not isinstance(weights, Tensor) or not weights.requires_grad:
            return rows.look_up(feature_tables, batch, *options)
        output = rows.look_up(
            feature_tables, batch._replace(sample_weights=weights.detach()), *options
        )
        return output if is_exporting() else refusing_gradient(output, weights)

    @torch.no_grad()
    def topk(self, table: TableKey, queries: Tensor, k: int) -> TopK:
        """The rows with the highest dot product with each query. It reads all rows, exactly.

        Args:
            table: As for ``lookup``. Its padding is left out.
            queries: Floats on the module's device.
            k: How many for each query. A table with fewer rows gives all that it has.

        Shape:
            ``[*, dim]`` gives scores and ids of ``[*, k]``.
        """
        snapshot, position = self._current.snapshot, find_table(self._table_keys, table)
        k, dim = checks.integer(k, "k", 0, MAX_STORED_ROWS), self._named_tables[position].dim
        queries = checks.dense_tensor(queries, "queries")
        if (
            not queries.is_floating_point()
            or queries.shape[-1:] != (dim,)
            or queries.device != snapshot.device
        ):
            raise ValueError(
                f"queries is {queries.dtype} of shape {list(queries.shape)} on {queries.device}; "
                f"{snapshot.schema.label(position)} needs floats of shape [..., {dim}] on "
                f"{snapshot.device}"
            )
        with torch.autocast(snapshot.device.type, enabled=False):
            found = find_best(snapshot, position, queries.reshape(-1, dim).float(), k)
        return TopK(*(each.view(*queries.shape[:-1], each.shape[1]) for each in found))

    # Files.

    def save(self, path: Path) -> None:
        """Writes one file, with any changes folded in. It appears whole, or not at all.

        Args:
            path: A file that is there is replaced. Processes that have loaded it keep their rows.
        """
        self._write(checks.local_path(path, "path", "file"))

    def _write(self, path: str | None) -> Any:
        snapshot, dtype = self._current.snapshot, SPARSE_TYPES[self._output_dtype].value
        mode = self.bounds_check_mode.name
        schema = snapshot.schema._replace(output_dtype=dtype, bounds_check_mode=mode)
        return snapshot.write(Header(schema, snapshot.version), path)

    def apply_changes(self, path: Path) -> None:
        """Takes on what ``save_changes`` wrote. A lookup in another thread sees all of it or none.

        Args:
            path: The file, which is not needed afterwards. It is refused if it would leave a gap,
                or is from another run, or from one that was rolled back.
        """
        name = checks.local_path(path, "path", "file")
        mapped = Image.map(name)
        schema, version, since = mapped.header
        if since is None:
            raise ValueError(f"{name} holds whole tables, not changes; serving.load() opens it")
        with self._current.lock:
            old = self._current.snapshot
            if version == old.version:
                return
            if refusal := since.refusal(old.version, version):
                raise ValueError(f"{name}: {refusal}")
            if difference := old.schema.difference(schema, ["dtype"]):
                raise ValueError(f"{name}: {difference}; give save_changes the dtype of this copy")
            old.require_replaceable()
            images = with_changes(old.images, Image.copy_of(mapped.data, name))
            self._current.snapshot = Snapshot(images, old.device, old)

    def verify(self) -> None:
        """Reads all of a loaded file, and raises if any is damaged. Lookups then check no more."""
        self._current.snapshot.verify()

    # What it holds.

    @property
    def version(self) -> Version:
        """The state of the trainer's tables that it has. ``save_changes`` takes it as ``since``."""
        return self._current.snapshot.version

    @property
    def nbytes(self) -> int:
        """The size of its rows and ids, whether they are mapped or in memory."""
        return sum(len(image.data) for image in self._current.snapshot.images)

    @property
    def bounds_check_mode(self) -> BoundsCheckMode:
        """What a bad id or offset does; at first, as in its source. It can be assigned."""
        return BoundsCheckMode(self._mode)

    @bounds_check_mode.setter
    def bounds_check_mode(self, mode: BoundsCheckMode) -> None:
        self._mode: int = as_member(BoundsCheckMode, mode, "bounds_check_mode").value

    def packed_rows(self) -> Any:
        """Each table's rows as a uint8 matrix in FBGEMM's layout, on the host.

        They go by name or, if the source took indices and offsets alone, are a list. They may be
        views of the module's memory, so do not write to them.
        """
        snapshot, matrices = self._current.snapshot, []
        snapshot.verify()
        for table, served in enumerate(snapshot.schema.tables):
            rows = snapshot.images[0].rows(table)
            if len(snapshot.images) > 1:
                rows = snapshot.read(table, snapshot.contents(table).row_ids())
            if served.code_bits:  # without the padding of each row to whole words
                rows = rows[:, : 4 + -(-served.dim * served.code_bits // 8)].contiguous()
            matrices.append(rows)
        return self._by_table(matrices)

    def row_ids(self) -> Any:
        """The id of each of ``packed_rows``, table by table in the same way."""
        snapshot, tables = self._current.snapshot, range(len(self._named_tables))
        return self._by_table([ids_of(snapshot.contents(table).row_ids()) for table in tables])

    def _by_table(self, values: list[Tensor]) -> Any:
        if self._current.snapshot.schema.call == "flat":
            return values
        return {table.name: each for table, each in zip(self._named_tables, values, strict=True)}

    def current_snapshot(self) -> Snapshot:
        """For this package's own use."""
        return self._current.snapshot

    def extra_repr(self) -> str:
        schema = self._current.snapshot.schema
        lines = [
            f"{schema.label(position)}: {table.rows or 'hashed'} x {table.dim}, {table.dtype}"
            for position, table in enumerate(schema.tables[:_TABLES_IN_REPR])
        ]
        if len(schema.tables) > _TABLES_IN_REPR:
            lines.append(f"... and {len(schema.tables) - _TABLES_IN_REPR} more tables")
        return "\n".join([*lines, f"step {self.version.step}, {checks.format_bytes(self.nbytes)}"])

    # Moves, copies and state dicts. The last two hold the bytes of a file, and so have a version.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves the rows but never casts them: a cast such as ``half()`` changes the output."""
        target, dtype = effect_of(fn, self.bounds_check_warning, self._output_dtype)
        with self._current.lock:
            if checks.device(target) != (old := self._current.snapshot).device:
                self._current.snapshot = Snapshot(old.images, target)
                self._current.device = target
        self._output_dtype = dtype
        self.bounds_check_warning = self.bounds_check_warning.to(target)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), _current=self._write(None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        image = Image.copy_of(state["_current"], "the pickled tables")
        self._current = Current(Snapshot([image], self.bounds_check_warning.device))
        # The map_location of torch.load has moved every tensor.
        self._feature_tables = static_integers(self._feature_tables)
        self._each_table = static_integers(self._each_table)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + _STATE_KEY] = self._write(None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing_keys, _, errors = rest
        key = prefix + _STATE_KEY
        super()._load_from_state_dict(
            {k: v for k, v in state_dict.items() if k != key}, prefix, *rest
        )
        if key not in state_dict:
            missing_keys.append(key)
            return
        try:
            data = checks.dense_tensor(state_dict[key], key)
            if data.dtype != torch.uint8 or data.dim() != 1:
                raise ValueError(f"{key} must be a vector of uint8")
            image = whole_tables(Image.copy_of(data, key))
            with self._current.lock:
                old = self._current.snapshot
                if difference := old.schema.difference(image.header.schema, []):
                    raise ValueError(f"{key}: {difference}")
                old.require_replaceable()
                self._current.snapshot = Snapshot([image], old.device)
        except ValueError as error:
            errors.append(str(error))


def whole_tables(image: Image) -> Image:
    if image.header.since is not None:
        raise ValueError(f"{image.name} holds changes, not whole tables; apply_changes() takes it")
    return image
