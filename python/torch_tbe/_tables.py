"""The part of every module that reads and changes tables and their optimizer between steps."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from . import _checks, _rows, _specs
from ._layout import Quantity
from ._lookups import Lookups
from ._optimizer import MAX_STEP
from ._options import Options
from ._specs import TableSpec

_View = TypeVar("_View")

_TABLES_IN_REPR = 8


class Tables(Lookups, Generic[_View]):
    def __init__(self, specs: list[TableSpec], options: Options, device: torch.device) -> None:
        super().__init__(specs, options, device)
        self._start_at(options.learning_rate, options.is_rate_given)

    def _views(self, quantity: Quantity) -> list[_View]:
        """Each table's rows of one quantity."""
        raise NotImplementedError

    def _describe(self) -> None:
        """Tells the ops where the rows lie and which tables are trainable."""
        raise NotImplementedError

    def _describe_memory(self) -> str:
        """The last line of ``repr``."""
        raise NotImplementedError

    def _public_views(self, quantity: Quantity) -> list[_View]:
        return self._views(quantity)

    def _raise_late_error(self) -> None:
        """On CUDA, the error of a bad batch waits for the next lookup or read."""

    def split_embedding_weights(self) -> list[_View]:
        """A ``[rows, dim]`` view of each table."""
        return self._public_views(self._weights)

    def split_optimizer_states(self) -> list[list[_View]]:
        """For each table, a view of each state, with ``prev_iter`` last."""
        states = [self._public_views(state) for state in self._config.states]
        return [[views[table] for views in states] for table in range(len(self.embedding_specs))]

    def get_optimizer_state(self) -> list[dict[str, _View | Tensor]]:
        """For each table, views of its states under the names that ``torch.optim`` gives them.

        As in FBGEMM, the list is empty if the optimizer has no state.
        """
        if not self._config.states:
            return []
        names = [state.torch_name for state in self._config.states]
        step = {"iter": self.iter} if self._config.decays_globally else {}
        return [
            dict(zip(names, views, strict=True)) | step for views in self.split_optimizer_states()
        ]

    def set_learning_rate(self, lr: float) -> None:
        """Takes effect at the next forward call."""
        lr = _checks.non_negative(lr, "learning_rate")
        if not self._is_fused and lr != self.get_learning_rate():
            _checks.warn(f"learning_rate={lr} has no effect: the optimizer is NONE")
        self._store_learning_rate(lr)

    def _store_learning_rate(self, lr: float) -> None:
        self.learning_rate_tensor.fill_(lr)
        self._is_rate_loaded = False
        self._known_rate, self._known_write = lr, _last_write(self.learning_rate_tensor)

    def get_learning_rate(self) -> float:
        """It waits for the GPU only after a direct write to ``learning_rate_tensor``."""
        rate = self.learning_rate_tensor
        if rate.is_meta or type(rate) is not Tensor:
            return self._known_rate
        if rate.is_cpu or self._known_write != _last_write(rate):
            self._known_rate, self._known_write = rate.item(), _last_write(rate)
        return self._known_rate

    def _start_at(self, lr: float, is_given: bool) -> None:
        self._starting_rate, self._is_rate_given = lr, is_given
        self._store_learning_rate(lr)

    def _resume_learning_rate(self, lr: float, starting_rate: float | None) -> None:
        """Goes on at the rate of a saved run, unless this run was told to start at another.

        ``starting_rate`` is what the saved run was told, if its format records that.
        """
        if self._is_rate_given and starting_rate not in (None, self._starting_rate):
            return
        self._store_learning_rate(lr)
        if starting_rate is not None:
            self._starting_rate = starting_rate
        self._is_rate_loaded = True

    def _begin_schedule(self) -> float:
        """The base rate of a new scheduler. Loaded weights do not change the one that was given."""
        if not (self._is_rate_loaded and self._is_rate_given):
            return self.get_learning_rate()
        if self.get_learning_rate() == 0:  # most schedulers multiply the rate that they find
            self._store_learning_rate(self._starting_rate)
        return self._starting_rate

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of updates that count as applied."""
        self.iter.fill_(_checks.integer(step, "step", 0, MAX_STEP))

    def get_optimizer_step(self) -> int:
        """The number of updates applied so far. Waits for the GPU."""
        self._raise_late_error()
        return int(self.iter)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Sets ``lr`` and other hyper-parameters by name: all of them or, if one is bad, none."""
        values = dict(params_dict)
        learning_rate = _checks.non_negative(values.pop("lr", self.get_learning_rate()), "lr")
        self._config.set(values)
        self.set_learning_rate(learning_rate)

    def apply_pending_weight_decay(self) -> None:
        """Stores every row with the global weight decay that it is owed."""
        self._pay_decay(range(len(self.embedding_specs)), then_stop=False)

    def _stop_decay(self, tables: Collection[int]) -> None:
        """Pays what the rows are owed and marks them as never updated, so that they stay put."""
        self._pay_decay(tables, then_stop=True)

    def _forgive_decay(self) -> None:
        """For weights that are new: they owe nothing of what the old ones did."""
        if self._owes_decay():
            for *_, prev_iter in self._decaying_rows(range(len(self.embedding_specs))):
                prev_iter.zero_()

    def _pay_decay(self, tables: Collection[int], then_stop: bool) -> None:
        if not (tables and self._owes_decay()):
            return
        key = (int(self.seed), self.get_optimizer_step())
        for table, ids, weights, prev_iter in self._decaying_rows(tables):
            seed = hash((*key, table)) if self.stochastic_rounding else None
            self._settle_decay(weights, prev_iter, seed, ids)
            if then_stop:
                prev_iter.zero_()

    def _owes_decay(self) -> bool:
        return self._config.decays_globally and not self.iter.is_meta

    def _decaying_rows(self, tables: Collection[int]) -> Iterator[tuple[int, Any, Any, Any]]:
        """Blocks to change in place: table, ids (``None`` for all), weights and ``prev_iter``."""
        weights, prev_iters = self._views(self._weights), self._views(self._config.states[-1])
        return ((table, None, weights[table], prev_iters[table]) for table in sorted(tables))

    def _settle_decay(
        self, weights: Tensor, prev_iter: Tensor, seed: int | None, ids: Tensor | None = None
    ) -> None:
        updates, decay = self.get_optimizer_step(), self._config.global_decay
        assert decay is not None
        _rows.apply_pending_decay(
            weights, prev_iter, updates, self.get_learning_rate(), decay, seed, ids
        )

    def freeze(self, tables: Iterable[int | str] | None = None) -> None:
        """Stops training the tables with these positions or names; by default, all."""
        chosen = self._choose(tables)
        self._stop_decay(chosen)
        self._set_trainable(self._trainable - chosen)

    def unfreeze(self, tables: Iterable[int | str] | None = None) -> None:
        self._set_trainable(self._trainable | self._choose(tables))

    def _set_trainable(self, trainable: set[int]) -> None:
        self._trainable = trainable
        self._any_trainable = bool(trainable)
        self._updater.set_frozen(self.frozen_tables)
        self._describe()

    @property
    def frozen_tables(self) -> list[int]:
        return sorted(set(range(len(self.embedding_specs))) - self._trainable)

    def _choose(self, tables: Iterable[int | str] | None) -> set[int]:
        return _specs.choose_tables(tables, len(self.embedding_specs), self.table_names)

    def _describe_table(self, table: int) -> str:
        spec = self.embedding_specs[table]
        return f"{spec.rows} x {spec.dim}"

    def extra_repr(self) -> str:
        count = len(self.embedding_specs)
        lines = [
            f"{self._label(table)}: {self._describe_table(table)}"
            + ("" if table in self._trainable else ", frozen")
            for table in range(min(count, _TABLES_IN_REPR))
        ]
        if count > _TABLES_IN_REPR:
            lines.append(f"... and {count - _TABLES_IN_REPR} more tables")
        key = "" if self.optimizer_key is None else f", optimizer_key={self.optimizer_key!r}"
        return "\n".join(
            [
                *lines,
                f"features={len(self.feature_table_map)}, pooling={self.pooling_mode.name}, "
                f"weights={self.weights_precision.name}, output={self.output_dtype.name}",
                f"optimizer={self.optimizer.name}, learning_rate={self.get_learning_rate():g}{key}",
                self._describe_memory(),
            ]
        )


def _last_write(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version
