"""The fused optimizer of a ``TableSet`` as a ``torch.optim.Optimizer``."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from .._config import checks
from .._config.optim_type import OptimType
from .._config.optimizer import HYPER_PARAMETERS, MAX_STEP, learning_rate_of
from .._config.quantity import PREV_ITER
from .._storage.stored import StoredStorage
from .._tables.table_set import HasTableSet, TableSet
from .._tables.transaction import Transaction
from .._torch_internals import uncompiled
from ._base import (
    OptimizerView,
    read_entry,
    refuse_grad_scaler,
    refuse_scaled_clipping,
    require_header,
    require_like,
    spell_out,
)

FORMAT_VERSION = 1


class _Group(MutableMapping[str, Any]):
    """A parameter group that keeps no hyper-parameter itself: it reads and sets the tables'."""

    def __init__(self, tables: TableSet) -> None:
        self._tables = tables
        self._others: dict[str, Any] = {"params": []}  # and what schedulers add

    def hyper_parameters(self) -> dict[str, float]:
        return {"lr": self._tables.clock.get_rate()} | self._tables.options.config.tunable

    def __getitem__(self, name: str) -> Any:
        if name in self._others:
            return self._others[name]
        return read_entry(self.hyper_parameters(), name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            self._tables.set_learning_rate(learning_rate_of(self._others, value))
        elif name == "betas" or name in HYPER_PARAMETERS:
            self._tables.set_hyper_parameters(spell_out(name, value))
        else:
            self._others[name] = value

    def setdefault(self, name: str, default: Any = None) -> Any:
        """A new scheduler notes its base rate this way."""
        if name == "initial_lr" and name not in self._others:
            default = self._tables.clock.begin_schedule()
        return super().setdefault(name, default)

    def __delitem__(self, name: str) -> None:
        del self._others[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._others, *self.hyper_parameters()])

    def __len__(self) -> int:
        return len(self._others) + len(self.hyper_parameters())

    def __repr__(self) -> str:
        return repr(dict(self))


class FusedOptimizer(OptimizerView):
    """What the fused optimizers share, wherever the rows lie."""

    def __init__(self, module: HasTableSet | TableSet) -> None:
        tables = module.table_set if isinstance(module, HasTableSet) else module
        if not isinstance(tables, TableSet):
            raise ValueError(
                f"{type(self).__name__} cannot take a {type(module).__name__}; "
                "use a module's fused_optimizer"
            )
        if tables.options.config.type == OptimType.NONE:
            raise ValueError("the module's optimizer is NONE; train it with a SparseOptimizer")
        super().__init__()
        self._tables = tables
        self._group = _Group(tables)
        if (parameter := tables.pending_parameter) is not None:
            self._group["params"] = [parameter]
            parameter.pending.has_optimizer = True
        self.defaults |= self._group.hyper_parameters()
        if "betas" in self._group:
            self.defaults["betas"] = self._group["betas"]
        unnamed = [f"table_{table}" for table in range(len(tables.storage.specs))]
        self._names = [f"{n}.weight" for n in _made_distinct(tables.options.table_names or unnamed)]

    @property
    def optimizer_key(self) -> str | None:
        """The module's argument of that name, which schedules go by."""
        return self._tables.options.optimizer_key

    @property
    def param_groups(self) -> list[Any]:  # type: ignore[override]
        """One group, which reads and sets the module's own hyper-parameters."""
        return [self._group]

    @property
    def params(self) -> dict[str, Any]:
        """A view of each table's weights, by parameter name."""
        return dict(zip(self._names, self._tables.views(self._tables.options.weights), strict=True))

    @property
    def state(self) -> dict[str, dict[str, Any]]:  # type: ignore[override]
        """Views of each table's states, by parameter name and state name."""
        return dict(zip(self._names, self._tables.state_views(), strict=True))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler asks this before it steps. If not, it unscales the gradient itself."""
        if self._tables.updater.pending is None:
            refuse_grad_scaler()
        refuse_scaled_clipping(self._max_gradient())
        return False

    def _max_gradient(self) -> float | None:
        return self._tables.options.max_gradient

    def _step(self) -> None:
        """Without a pending gradient, backward has made the update."""
        if self._tables.updater.pending is not None:
            self._apply_pending()

    @uncompiled
    def _apply_pending(self) -> None:
        self._tables.updater.step(self._failing_together())

    def fetch_rows(self) -> object:
        """While the result is kept, a step reads no store. For this package's own use."""
        if self._tables.updater.pending is None or not self._tables.storage.has_cache:
            return None
        with self._failing_together():
            return self._tables.updater.prepare_step()

    def _failing_together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the pending gradient, if there is one."""
        if (pending := self._tables.updater.pending) is not None:
            pending.drop()

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return self.state

    def _header(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "optimizer": self._tables.options.config.type.value,
            "optimizer_key": self.optimizer_key,
        }

    def _save(self) -> dict[str, Any]:
        return self._header() | {
            "step": self._tables.get_step(),
            "state": self._saved_state(),
            "param_groups": [dict(self._group) | {"params": list(self._names)}],
        }

    def _prepare_load(self, saved: Mapping[str, Any], transaction: Transaction) -> None:
        tables, group = self._tables, dict(saved["param_groups"][0])
        require_header(saved, self._header())
        require_header(group, {"params": self._names})
        del group["params"]
        step = checks.integer(saved["step"], "step", 0, MAX_STEP)
        group = tables.options.config.read_group(group)
        for table, (name, own) in enumerate(self._saved_state().items()):
            found = saved["state"].get(name, {})
            if found.keys() != own.keys():
                raise ValueError(
                    f"{name} has the states {list(found)} in the state dict, but needs {list(own)}"
                )
            for state in own:
                target, source = self._copy_of(f"{state} of {name}", own[state], found[state])
                # Loading a frozen table's weights pays their decay, which is owed only once.
                if not (state == PREV_ITER.name and table in tables.frozen):
                    transaction.copy(target, source)
        transaction.on_commit(tables.set_step, step)
        transaction.on_commit(self._group.update, group)
        transaction.on_commit(tables.stop_decay, tables.frozen)

    def _copy_of(self, label: str, own: Any, saved: Any) -> tuple[Tensor, Tensor]:
        """The target and the source of the copy that loads one state."""
        require_like(label, own, saved)
        return own, saved


def _made_distinct(names: list[str]) -> list[str]:
    numbered = [f"{name}_{position}" for position, name in enumerate(names)]
    uses = Counter(names)
    plain = [name if uses[name] == 1 else numbered[t] for t, name in enumerate(names)]
    return plain if len(set(plain)) == len(plain) else numbered


class EmbeddingFusedOptimizer(FusedOptimizer):
    """The optimizer of tables in memory, reached as ``module.fused_optimizer``.

    With ``update_on="step"``, ``step()`` applies the pending gradient and uses it up. Otherwise
    backward makes the updates, and ``step()`` does nothing. What is set in ``param_groups[0]``
    holds for the next batch, so torch's schedulers work.

    Args:
        module: A ``TableBatchedEmbeddingBags`` whose optimizer is not ``NONE``.

    Example:
        >>> from torch_tbe import TableBatchedEmbeddingBags
        >>> tbe = TableBatchedEmbeddingBags([(1000, 16)])
        >>> tbe.fused_optimizer.param_groups[0]["lr"] = 0.5
        >>> tbe.get_learning_rate()
        0.5
    """

    def __init__(self, module: HasTableSet | TableSet) -> None:
        super().__init__(module)
        if isinstance(self._tables.storage, StoredStorage):
            raise ValueError("SSD tables need a KeyValueEmbeddingFusedOptimizer")


class KeyValueEmbeddingFusedOptimizer(FusedOptimizer):
    """The optimizer of stored tables, reached as ``module.fused_optimizer``.

    It is used like an ``EmbeddingFusedOptimizer``, but ``state`` holds lazy views. A row's states
    lie in the store beside its weights, and are saved with them: the state dict holds only the step
    and the hyper-parameters.

    Args:
        module: An ``SSDTableBatchedEmbeddingBags``.

    Example:
        >>> from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags
        >>> tbe = SSDTableBatchedEmbeddingBags([(1000, 16)], backend_type=BackendType.DRAM)
        >>> tbe.fused_optimizer.state["table_0.weight"]["momentum1"][7]
        tensor(0.)
    """

    def __init__(self, module: HasTableSet | TableSet) -> None:
        super().__init__(module)
        if not isinstance(self._tables.storage, StoredStorage):
            raise ValueError("tables in memory need an EmbeddingFusedOptimizer")

    def _saved_state(self) -> dict[str, dict[str, Any]]:
        return {name: {} for name in self._names}

    def _prepare_load(self, saved: Mapping[str, Any], transaction: Transaction) -> None:
        super()._prepare_load(saved, transaction)
        if saved["step"] != (step := transaction.progress_of(self._tables.clock).step):
            raise ValueError(
                f"the state dict has step {saved['step']}, but the stored rows and their states "
                f"are of step {step}; first load those, from a snapshot or a checkpoint"
            )
