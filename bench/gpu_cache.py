"""Times a step of MANAGED_CACHING tables on a GPU, beside an uncached one and the link's speed.

A batch has uniform ids from a hot set that is in the cache, and a share of ids that are not. Each
of those is new to the cache, and evicts a changed row.
"""

import argparse
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tbe_bench import cuda_timing, devices, engines, report
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import seconds_of
from torch_tbe import ComputeDevice, EmbeddingLocation, OptimType, TableBatchedEmbeddingBags

TABLES, DIM, BAG = 8, 128, 16
HIT_RATES = 0.5, 0.9, 0.99
OPTIMIZERS = OptimType.EXACT_SGD, OptimType.ADAM
STEPS = 12  # timed, after as many that warm up


class Workload:
    """By default 2**20 ids, in a cache of 2**22 rows for tables of 2**24."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self.device, self.ids = device, batch_size * BAG  # of each table
        self.rows, self.hot_rows = 16 * self.ids, self.ids // 2
        self.offsets = torch.arange(0, TABLES * self.ids + 1, BAG, device=device)
        self.gradient = torch.randn(batch_size, TABLES * DIM, device=device)
        self._cold_ids = 0

    def module(self, optimizer: OptimType, location: EmbeddingLocation) -> Any:
        spec = self.rows, DIM, location, ComputeDevice[self.device.type.upper()]
        return TableBatchedEmbeddingBags(
            [spec] * TABLES,
            optimizer=optimizer,
            learning_rate=engines.LEARNING_RATE,
            cache_load_factor=0.25,
            device=self.device,
        )

    def batches(self, hit_rate: float, count: int) -> Iterator[Tensor]:
        """The cold ids go round the rest of the table, too many to stay cached."""
        cold = round(self.ids * (1 - hit_rate))
        for _ in range(count):
            ids = torch.randint(self.hot_rows, [TABLES, self.ids], device=self.device)
            turn = torch.arange(self._cold_ids, self._cold_ids + cold, device=self.device)
            ids[:, :cold] = self.hot_rows + turn % (self.rows - self.hot_rows)
            self._cold_ids += cold
            yield ids[:, torch.randperm(self.ids, device=self.device)].flatten()

    def train(self, module: Any, batches: list[Tensor], prefetches: bool = False) -> None:
        for step, ids in enumerate(batches):
            output = module(ids, self.offsets)
            if prefetches and step + 1 < len(batches):
                module.prefetch(batches[step + 1], self.offsets)
            output.backward(self.gradient)

    def step_ms(
        self, module: Any, hit_rate: float, prefetches: bool = False
    ) -> tuple[float, float]:
        """Also the hit rate that the cache has counted meanwhile."""
        self.train(module, list(self.batches(hit_rate, STEPS)))
        batches, before = list(self.batches(hit_rate, STEPS)), module.cache_stats()
        seconds = seconds_of(lambda own: self.train(module, own, prefetches), batches, self.device)
        misses = module.cache_stats().misses - before.misses
        return 1e3 * seconds / STEPS, 1 - misses / (STEPS * TABLES * self.ids)


def link_speeds(device: torch.device) -> str:
    on_host = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    on_device = torch.empty_like(on_host, device=device)
    pairs = {"to the device": (on_device, on_host), "to the host": (on_host, on_device)}
    speeds = []
    for name, pair in pairs.items():
        ms = cuda_timing.call_ms(lambda each: each[0].copy_(each[1], non_blocking=True), [pair])
        speeds.append(f"{on_host.nbytes / ms / 1e6:.1f} GB/s {name}")
    return f"A large copy over the link: {', '.join(speeds)}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8192, help="the tables grow with it")
    devices.add_flag(parser)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device, workload = arguments.device, Workload(arguments.batch, arguments.device)
    times: dict[tuple[OptimType, str], float] = {}
    counted = {"uncached": ""}
    for optimizer in OPTIMIZERS:
        module = workload.module(optimizer, EmbeddingLocation.DEVICE)
        times[optimizer, "uncached"], _ = workload.step_ms(module, HIT_RATES[1])
        module = workload.module(optimizer, EmbeddingLocation.MANAGED_CACHING)
        for hit_rate, prefetches in product(HIT_RATES, [False, True]):
            case = f"{hit_rate:.0%} hits{', prefetched' * prefetches}"
            times[optimizer, case], rate = workload.step_ms(module, hit_rate, prefetches)
            counted[case] = f"{rate:.1%}"
        del module

    rows = []
    for case, rate in counted.items():
        sgd, adam = (times[optimizer, case] for optimizer in OPTIMIZERS)
        rows.append([case, rate, f"{sgd:.2f}", f"{adam:.2f}", f"{adam / sgd:.2f}"])
    print(report.describe_machine(device), end="\n\n")
    print(
        markdown_table(
            ["step", "counted hits", "SGD, ms", "Adam, ms", "Adam / SGD (goal: 2)"], rows
        )
    )
    if device.type == "cuda":
        print(f"\n{link_speeds(device)}")


if __name__ == "__main__":
    main()
