"""The collectives. Each is an all-to-all of tensors, which Gloo and NCCL both have."""

import builtins
import json
import math
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._interrupts import check_for_interrupt
from ._ops import allocate
from ._ops.exchange import new_message


class Ranks:
    def __init__(
        self, device: torch.device, rank: int = 0, size: int = 1, group: Any = None
    ) -> None:
        self.device = device
        self.rank = rank
        self.size = size
        self.group = group

    @classmethod
    def of(cls, group: Any, device: torch.device) -> "Ranks":
        """A process that has not set up ``torch.distributed`` is a world of one."""
        if dist.is_available() and dist.is_initialized():
            if dist.get_rank(group) < 0:
                raise ValueError("this process is not a member of process_group")
            return cls(device, dist.get_rank(group), dist.get_world_size(group), group)
        if (size := os.environ.get("WORLD_SIZE", "1")) != "1":
            raise RuntimeError(f"WORLD_SIZE is {size}, but init_process_group() was not called")
        return cls(device)

    def start_exchange(
        self,
        data: Tensor,
        send_sizes: Sequence[int],
        receive_sizes: Sequence[int],
        into: Tensor | None = None,
    ) -> "Transfer":
        """Sends rank ``r`` the ``r``-th part of ``data``. What comes back is in rank order."""
        if self.size == 1:
            return Transfer(data, None)
        if into is None:
            into = new_message(data, sum(receive_sizes) * math.prod(data.shape[1:]))
            into = into.view(sum(receive_sizes), *data.shape[1:]) if data.dim() > 1 else into
        work = dist.all_to_all_single(
            into, data, list(receive_sizes), list(send_sizes), self.group, async_op=True
        )
        return Transfer(into, work)

    def exchange(
        self,
        data: Tensor,
        send_sizes: Sequence[int],
        receive_sizes: Sequence[int],
        into: Tensor | None = None,
    ) -> Tensor:
        return self.start_exchange(data, send_sizes, receive_sizes, into).wait()

    def upload(self, values: Sequence[int]) -> Tensor:
        """As int64 on the device. From pinned memory, a copy to a GPU does not wait for it."""
        is_gpu = self.device.type == "cuda"
        on_host = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        return on_host.to(self.device, non_blocking=True) if is_gpu else on_host

    def exchange_counts(self, counts: Tensor) -> Tensor:
        """Row ``r`` goes to rank ``r``, and row ``r`` of the result came from it. On the host."""
        if self.size == 1:
            return counts
        one_each = [1] * self.size
        return self.exchange(counts.to(self.device), one_each, one_each).cpu()

    def gather_counts(self, counts: Sequence[int]) -> Tensor:
        """A row with each rank's ``counts``."""
        return self.exchange_counts(torch.tensor([counts] * self.size, device="cpu"))

    def gather(self, data: Tensor, sizes: Sequence[int]) -> Tensor:
        """Every rank's 1-D ``data``, whose lengths are ``sizes``."""
        return self.exchange(data.repeat(self.size), [len(data)] * self.size, sizes)

    def exchange_parts(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Sends rank ``r`` the ``r``-th of these host tensors, which may differ in length."""
        if self.size == 1:
            return list(parts)
        sent = [len(part) for part in parts]
        received = self.exchange_counts(torch.tensor(sent, device="cpu")).tolist()
        data = self.exchange(torch.cat(list(parts)).to(self.device), sent, received)
        return list(data.cpu().split(received))

    def gather_parts(self, own: Tensor) -> list[Tensor]:
        """Every rank's host tensor. They may differ in length."""
        return self.exchange_parts([own] * self.size)

    def gather_numbers(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's integers, however many each has."""
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return [part.tolist() for part in self.gather_parts(own)]

    def gather_values(self, value: Any) -> list[Any]:
        """Every rank's ``value``, by way of JSON. Costs one collective if all are ``None``."""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        text = b"" if value is None else json.dumps(value).encode()
        sizes = self.gather_counts([len(text)])[:, 0].tolist()
        if not any(sizes):
            return [None] * self.size
        data = torch.tensor(list(text), dtype=torch.uint8, device=self.device)
        texts = [bytes(part.tolist()) for part in self.gather(data, sizes).cpu().split(sizes)]
        return [json.loads(each) if each else None for each in texts]

    def draw_tag(self) -> str:
        """Random text, the same on all ranks. It leaves the generators that users seed alone."""
        tag: str = self.gather_values(secrets.token_hex(8))[0]
        return tag

    def first_error(self, own: BaseException | None) -> BaseException | None:
        """This rank's error or, if it has none, one like that of the first rank that has."""
        reports = self.gather_values(None if own is None else [_kind_of(own), str(own)])
        if own is not None:
            return own
        for rank, report in enumerate(reports):
            if report is not None:
                kind: type[BaseException] = getattr(builtins, report[0])
                return kind(f"on rank {rank}: {report[1]}")
        return None

    def raise_any(self, error: BaseException | None) -> None:
        """Raises on every rank if any has an error."""
        try:
            if (error := self.first_error(error)) is not None:
                raise error
        finally:
            del error  # It refers to this frame, and the cycle would keep the caller's tables.

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body, which has no collective, raises on one rank, then all ranks raise."""
        try:
            yield
            check_for_interrupt()
        except (Exception, KeyboardInterrupt) as error:
            self.raise_any(error)
        else:
            self.raise_any(None)

    def require_same(self, what: str, values: Sequence[str]) -> None:
        first, *others = self.gather_values(list(values))
        for rank, other in enumerate(others, 1):
            for own, found in zip([*first, "no more"], [*other, "no more"], strict=False):
                if own != found:
                    raise ValueError(
                        f"the ranks differ in {what}: rank 0 has {own}, but rank {rank} has {found}"
                    )

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return allocate("a message", shape, dtype, self.device)


class Transfer(NamedTuple):
    """An exchange that has begun."""

    received: Tensor
    work: Any

    def wait(self) -> Tensor:
        """On a GPU it is the current stream that waits, and not the host."""
        if self.work is not None:
            self.work.wait()
        return self.received


def _kind_of(error: BaseException) -> str:
    """What the other ranks raise for it, so that one ``except`` serves on all."""
    if isinstance(error, ValueError | TypeError):
        return "ValueError"
    if isinstance(error, OSError | KeyboardInterrupt):
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return "RuntimeError"


class DeferredErrors:
    """A context that keeps its first error, for a rank that has collectives yet to take part in."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._errors: list[BaseException] = []

    @property
    def has_any(self) -> bool:
        return bool(self._errors)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception | KeyboardInterrupt):
            return False
        self._errors = self._errors or [error]
        return True

    def raise_any(self) -> None:
        self._ranks.raise_any(self._errors.pop() if self._errors else None)
