"""Learning-rate schedules by optimizer key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config import checks
from .._config.optimizer import MAX_STEP
from .._tables.transaction import Transaction
from ._combined import CombinedOptimizer
from ._stages import WarmupStage, multiplier, read_stages


class WarmupOptimizer(CombinedOptimizer):
    """Steps an optimizer, and then sets its learning rates for the next step.

    Args:
        optimizer: Any optimizer, such as a ``CombinedOptimizer``.
        stages: One schedule for all, or a dict with one per optimizer key. Keys without a
            schedule are left alone.
        lr: The base rate that a schedule scales, or a dict with one per key. By default it is the
            rate that each group has now.

    Example:
        >>> from torch_tbe import TableBatchedEmbeddingBags
        >>> from torch_tbe.optim import WarmupOptimizer, WarmupStage
        >>> tbe = TableBatchedEmbeddingBags([(1000, 16)], learning_rate=1.0)
        >>> optimizer = WarmupOptimizer(tbe.fused_optimizer, [WarmupStage(max_iters=4, value=0.0)])
        >>> optimizer.step()
        >>> tbe.get_learning_rate()
        0.25
    """

    def __init__(
        self,
        optimizer: Optimizer,
        stages: Sequence[WarmupStage] | Mapping[str | None, Sequence[WarmupStage]],
        lr: float | Mapping[str | None, float] | None = None,
    ) -> None:
        super().__init__([optimizer])
        if isinstance(stages, Mapping):
            self._stages = {k: read_stages(f"stages[{k!r}]", each) for k, each in stages.items()}
        else:
            self._stages = dict.fromkeys(self.optimizer_keys, read_stages("stages", stages))
        if not isinstance(lr, Mapping):
            lr = {} if lr is None else dict.fromkeys(self._stages, lr)
        for key in [*self._stages, *lr]:
            self.by_key(key)
            if key not in self._stages:
                raise ValueError(f"lr names the key {key!r}, which has no schedule in stages")
        self._base_rates = [
            checks.non_negative(lr.get(key, group["lr"]), "lr") for key, group in self._scheduled()
        ]
        self._go_to(0)

    @property
    def iteration(self) -> int:
        """The number of ``step()`` calls so far."""
        return self._iteration

    def _scheduled(self) -> Iterator[tuple[str | None, Any]]:
        """Found anew each time, since a torch optimizer replaces its groups when it loads."""
        for key, optimizer in self.optimizers:
            if key in self._stages:
                yield from ((key, group) for group in optimizer.param_groups)

    def _go_to(self, iteration: int) -> None:
        groups = list(self._scheduled())
        if len(groups) != len(self._base_rates):
            raise RuntimeError("a parameter group was added after the WarmupOptimizer was made")
        self._iteration = iteration
        for (key, group), base in zip(groups, self._base_rates, strict=True):
            rate = base * multiplier(self._stages[key], iteration)
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)  # a captured graph reads this tensor
            else:
                group["lr"] = rate

    def _step(self) -> None:
        super()._step()
        self._go_to(self._iteration + 1)

    def _save(self) -> dict[str, Any]:
        own = {"iteration": self._iteration, "base_rates": list(self._base_rates)}
        return super()._save() | own

    def _prepare_load(self, saved: Mapping[str, Any], transaction: Transaction) -> None:
        super()._prepare_load(saved, transaction)
        iteration = checks.integer(saved["iteration"], "iteration", 0, MAX_STEP)
        rates = [checks.non_negative(rate, "a base rate") for rate in saved["base_rates"]]
        if len(rates) != len(self._base_rates):
            raise ValueError(
                f"the state dict schedules {len(rates)} parameter groups, but this optimizer "
                f"{len(self._base_rates)}"
            )
        transaction.on_commit(self._resume, rates, iteration)

    def _resume(self, base_rates: list[float], iteration: int) -> None:
        self._base_rates = base_rates
        self._go_to(iteration)
