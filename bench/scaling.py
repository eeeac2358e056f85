"""What features cost, and how a step grows with threads, ids, rows and tables."""

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from multiprocessing import get_context
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import torch_tbe
from tbe_bench import devices, engines, limits, report
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds, seconds_of
from tbe_bench.workloads import MULTI_HOT, WORKLOADS, Batch, Workload

CPU = torch.device("cpu")
ADAGRAD = "EXACT_ROWWISE_ADAGRAD"
ROUNDS = 12

Row = tuple[str, str]  # what was measured, and the figure
Step = Callable[[Batch], Any]


def ours(
    workload: Workload, device: torch.device, optimizer: str = ADAGRAD, **options: Any
) -> engines.TableBatched:
    return engines.TableBatched(torch_tbe, workload, optimizer, device, **options)


def step_of(engine: engines.Engine, workload: Workload, device: torch.device) -> Step:
    return partial(engine.step, gradient=torch.randn(workload.output_shape(), device=device))


def compare(
    first: Step, second: Step, workload: Workload, device: torch.device, rounds: int = ROUNDS
) -> str:
    """The first's time over the second's, on the same batches."""
    calls = {"first": first, "second": second}
    return as_ratio(median_seconds(calls, partial(workload.random_batch, device), device, rounds))


def compare_workloads(first: Workload, second: Workload, device: torch.device) -> str:
    steps = [step_of(ours(workload, device), workload, device) for workload in (first, second)]
    calls = {"first": lambda pair: steps[0](pair[0]), "second": lambda pair: steps[1](pair[1])}
    return as_ratio(
        median_seconds(
            calls, lambda: (first.random_batch(device), second.random_batch(device)), device, ROUNDS
        )
    )


def as_ratio(times: dict[str, float]) -> str:
    first, second = times.values()
    return f"{first / second:.2f} ({first * 1e3:.2f} ms / {second * 1e3:.2f} ms)"


def features(device: torch.device) -> Iterator[Row]:
    skewed = replace(MULTI_HOT, name="Zipf 1.05", skew=1.05)
    for workload in [MULTI_HOT, skewed]:
        sizes = [[64, 1024, 320, 640]] * len(workload.tables)
        engine = ours(workload, device)
        gradient = torch.randn(workload.output_shape(), device=device)
        plain = step_of(engine, workload, device)

        def variable(batch: Batch, e: Any = engine, g: Any = gradient, s: Any = sizes) -> None:
            e.step(replace(batch, batch_sizes=s), g.view(-1))

        yield (
            f"step with VBE / without, {workload.name}",
            compare(variable, plain, workload, device),
        )

        mode = torch_tbe.WeightDecayMode.DECOUPLE_GLOBAL
        decaying = ours(workload, device, weight_decay=0.01, weight_decay_mode=mode)
        # As after long training: every row has been updated, at some time.
        decaying.module.set_optimizer_step(1000)
        for states in decaying.module.split_optimizer_states():
            states[-1].random_(1, 1000)
        ratio = compare(step_of(decaying, workload, device), plain, workload, device)
        yield f"step with global decay / without, {workload.name}", ratio

        unfused = ours(workload, device, "NONE")
        ratio = compare(
            step_of(engines.EmbeddingBags(workload, "NONE", device), workload, device),
            step_of(unfused, workload, device),
            workload,
            device,
            rounds=3,
        )
        yield f"EmbeddingBag with coalesce / OptimType.NONE, {workload.name}", ratio


def threads() -> Iterator[Row]:
    single = replace(MULTI_HOT, name="one table", tables=((8_000_000, 64),), batch=16384)
    hot = replace(single, name="one table, half of all ids on one row", hot_share=0.5)
    available = torch.get_num_threads()
    for workload in [MULTI_HOT, WORKLOADS["narrow"], single, hot]:
        step = step_of(ours(workload, CPU), workload, CPU)

        def on(count: int, batch: Batch, step: Step = step) -> None:
            torch.set_num_threads(count)
            step(batch)

        ratio = compare(partial(on, 1), partial(on, available), workload, CPU)
        yield f"step on 1 thread / on {available}, {workload.name}", ratio

    tables = ours(MULTI_HOT, CPU).module.split_embedding_weights()

    def draw() -> list[torch.Tensor]:
        return limits.distinct_ids(MULTI_HOT.random_batch(CPU))

    times: dict[str, float] = {}
    for count in (1, available):
        torch.set_num_threads(count)
        bare = limits.BareLoop(tables, True, draw)
        seconds = median_seconds({"bare": bare.run}, bare.draw, CPU, 3)
        times[str(len(times))] = seconds["bare"]
    yield f"bare read-modify-write on 1 thread / on {available}, multi-hot", as_ratio(times)


def sizes(device: torch.device) -> Iterator[Row]:
    ratio = compare_workloads(replace(MULTI_HOT, batch=10 * MULTI_HOT.batch), MULTI_HOT, device)
    yield "step with 10 times the bags / multi-hot", ratio
    ratio = compare_workloads(replace(MULTI_HOT, bag=(200, 200)), MULTI_HOT, device)
    yield "step with bags 10 times as long / multi-hot", ratio
    few, many = (Workload("", ((rows, 8),), 2048, (20, 20)) for rows in (2 * 10**7, 2 * 10**8))
    yield "step on 200M rows / on 20M, dim 8", compare_workloads(many, few, device)
    few = Workload("", 10 * ((100_000, 32),), 3200, (5, 5))
    many = Workload("", 1000 * ((1000, 32),), 32, (5, 5))
    yield (
        "step on 1,000 tables / on 10, the same ids and rows in all",
        compare_workloads(many, few, device),
    )


def own_process(**environment: str) -> Pool:
    with patch.dict(os.environ, environment):
        return get_context("spawn").Pool(1)


@lru_cache(maxsize=1)
def _kept_step(workload: Workload) -> Step:
    return step_of(ours(workload, CPU), workload, CPU)


def _time_steps(workload: Workload, isa: str, seed: int) -> list[float]:
    assert torch_tbe.build_info()["cpu_isa"] == isa
    torch.manual_seed(seed)
    batches = [workload.random_batch(CPU) for _ in range(4)]
    return [seconds_of(_kept_step(workload), batch, CPU) for batch in batches][1:]


def instruction_sets() -> Iterator[Row]:
    """A process picks its instruction set once, so one process for each takes turns."""
    best, *others = isas = torch_tbe.build_info()["cpu_isas_supported"]
    with ExitStack() as stack:
        processes = {isa: stack.enter_context(own_process(TBE_CPU_ISA=isa)) for isa in isas}
        for name in ["multi-hot", "skewed", "narrow", "half"]:
            times: dict[str, list[float]] = {isa: [] for isa in isas}
            for seed, isa in product(range(ROUNDS), isas):
                times[isa] += processes[isa].apply(_time_steps, (WORKLOADS[name], isa, seed))
            for isa in others:
                ratio = as_ratio({each: statistics.median(times[each]) for each in (isa, best)})
                yield f"step with {isa} / with {best}, {name}", ratio


def _scratch_bytes_per_id(weighted: bool) -> float:
    """The growth of resident memory in a first backward, at its peak."""

    def kibibytes(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    workload = Workload("", ((1_000_000, 64),), 100_000, (50, 50))
    module, batch = ours(workload, CPU).module, workload.random_batch(CPU)
    weights = torch.rand(len(batch.indices)) if weighted else None
    gradient = torch.randn(workload.output_shape())
    torch.ones(1, requires_grad=True).backward(torch.ones(1))  # autograd's own start-up
    output = module(batch.indices, batch.offsets, weights)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    output.backward(gradient)
    return (kibibytes("VmHWM") - before) * 1024 / len(batch.indices)


def memory() -> Iterator[Row]:
    for weighted, label in [(False, "one table"), (True, "one table, per-sample weights")]:
        with own_process() as process:
            per_id = process.apply(_scratch_bytes_per_id, (weighted,))
        yield f"scratch bytes per id in backward, {label}", f"{per_id:.1f}"


CHECKS = {check.__name__: check for check in [features, sizes]}
PROCESSOR_CHECKS = {check.__name__: check for check in [threads, instruction_sets, memory]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checks", nargs="+", choices=CHECKS | PROCESSOR_CHECKS, help="default: all for the device"
    )
    devices.add_flag(parser)
    arguments = parser.parse_args()
    device = arguments.device
    checks: dict[str, Any] = {name: partial(check, device) for name, check in CHECKS.items()}
    if device.type == "cpu":
        checks |= PROCESSOR_CHECKS
    for name in set(arguments.checks or []) - set(checks):
        parser.error(f"{name} measures the processor, so it needs --device cpu")
    torch.manual_seed(0)
    rows = [list(row) for name in arguments.checks or checks for row in checks[name]()]
    print(report.describe_machine(device), markdown_table(["", "result"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
