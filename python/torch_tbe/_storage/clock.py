"""The step, the learning rate and the seed: what is saved with the rows, and changes with them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._config.optimizer import MAX_STEP
from .._config.options import DEFAULT_LEARNING_RATE, Options
from .._torch_internals import write_count
from .module_tensors import ModuleTensors

# FBGEMM's names. They are tensors, so that no compiled or captured graph keeps an old value.
LEARNING_RATE, STEP, SEED = "learning_rate_tensor", "iter", "seed"
CLOCK_TYPES = {LEARNING_RATE: torch.float64, STEP: torch.int64, SEED: torch.int64}


class Progress(NamedTuple):
    """What a saved run says of its clock. A value that its format lacks is ``None``."""

    step: int
    learning_rate: float | None
    seed: int | None
    starting_rate: float | None  # the rate that the run was given, before any schedule


class Clock:
    """It adds its three buffers to ``tensors``."""

    lowest_jump: int | None = None  # since the tables were last exported, which tells a rollback
    _known_rate: float
    _known_write: tuple[int, int]  # the buffer's last write when that rate was in it

    def __init__(self, tensors: ModuleTensors, options: Options, device: torch.device) -> None:
        self.tensors = tensors
        # In step mode, as in torch, the rate comes back with the optimizer and not the module.
        self._loads_rate = options.update_on != "step"
        # A tensor, since under FakeTensorMode it has no value to read.
        self.first_seed = torch.randint(MAX_STEP, (1,), device="cpu")
        for name, dtype in CLOCK_TYPES.items():
            tensors.buffers[name] = torch.empty(1, dtype=dtype, device=device)
        self.start_at(options.learning_rate)
        self.reset()

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self.tensors[STEP]

    @property
    def seed(self) -> Tensor:
        return self.tensors[SEED]

    def reset(self) -> None:
        self.seed.copy_(self.first_seed)
        self.jump_to(0)

    def jump_to(self, step: int) -> None:
        """Sets the step by other means than an update."""
        self.step.fill_(step)
        self.lowest_jump = step if self.lowest_jump is None else min(self.lowest_jump, step)

    def get_rate(self) -> float:
        """It waits for the GPU only after a direct write to the buffer."""
        rate = self.tensors[LEARNING_RATE]
        if rate.is_meta or type(rate) is not Tensor:
            return self._known_rate
        if rate.is_cpu or self._known_write != _last_write(rate):
            self._known_rate, self._known_write = rate.item(), _last_write(rate)
        return self._known_rate

    def set_rate(self, value: float) -> None:
        rate = self.tensors[LEARNING_RATE].fill_(value)
        self._is_rate_loaded = False
        self._known_rate = value
        self._known_write = _last_write(rate)

    def start_at(self, learning_rate: float | None) -> None:
        """``None`` stands for a rate that was not given."""
        self._is_rate_given = learning_rate is not None
        self.starting_rate = DEFAULT_LEARNING_RATE if learning_rate is None else learning_rate
        self.set_rate(self.starting_rate)

    def progress(self) -> Progress:
        """Waits for the GPU."""
        return Progress(int(self.step), self.get_rate(), int(self.seed), self.starting_rate)

    def after_resuming(self, saved: Progress) -> Progress:
        """What ``progress()`` will be after ``resume(saved)``."""
        seed = int(self.seed) if saved.seed is None else saved.seed
        if not self._takes_rate_of(saved):
            return Progress(saved.step, self.get_rate(), seed, self.starting_rate)
        starting_rate = self.starting_rate if saved.starting_rate is None else saved.starting_rate
        return Progress(saved.step, saved.learning_rate, seed, starting_rate)

    def resume(self, saved: Progress) -> None:
        """Goes on where a saved run was; but if this run was given another rate, it keeps that."""
        self.jump_to(saved.step)
        if saved.seed is not None:
            self.seed.fill_(saved.seed)
        if self._takes_rate_of(saved):
            assert saved.learning_rate is not None
            self.set_rate(saved.learning_rate)
            if saved.starting_rate is not None:
                self.starting_rate = saved.starting_rate
            self._is_rate_loaded = True

    def _takes_rate_of(self, saved: Progress) -> bool:
        is_new_run = self._is_rate_given and saved.starting_rate not in (None, self.starting_rate)
        return self._loads_rate and saved.learning_rate is not None and not is_new_run

    def begin_schedule(self) -> float:
        """The base rate of a new scheduler. A loaded rate does not replace one that was given."""
        if not (self._is_rate_loaded and self._is_rate_given):
            return self.get_rate()
        if self.get_rate() == 0:  # most schedulers multiply the rate that they find
            self.set_rate(self.starting_rate)
        return self.starting_rate


def _last_write(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), write_count(tensor)
