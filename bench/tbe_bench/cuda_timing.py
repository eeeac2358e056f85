"""Three clocks for work on a GPU: the device's, a CUDA graph's and the host's."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch

Input = TypeVar("Input")

_ROUNDS = 4  # over the inputs; the first warms up
_HEAD_START_CYCLES = 3_000_000  # per input: about 1.5 ms, more than the host needs to queue a step


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def device_ms(phases: Callable[[Input], Iterator[Any]], inputs: Sequence[Input]) -> list[float]:
    """The median time of each phase by CUDA events. ``phases(input)`` yields after each.

    The device first sleeps while the host queues the work, so the host's speed does not count,
    except in a call that waits for the device or takes the host longer than that sleep.
    """
    marks = []
    for _ in range(_ROUNDS):
        torch.cuda._sleep(_HEAD_START_CYCLES * len(inputs))  # noqa: SLF001, as it has no public name
        marks += [[_now(), *(_now() for _ in phases(each))] for each in inputs]
        torch.cuda.synchronize()
    times = [[a.elapsed_time(b) for a, b in pairwise(each)] for each in marks[len(inputs) :]]
    return [statistics.median(phase) for phase in zip(*times, strict=True)]


def call_ms(call: Callable[[Input], Any], inputs: Sequence[Input]) -> float:
    """Like ``device_ms``, for a single phase."""

    def phases(each: Input) -> Iterator[Any]:
        yield call(each)

    return device_ms(phases, inputs)[0]


def graph_ms(call: Callable[[Input], Any], inputs: Sequence[Input]) -> float:
    """The time per input when the calls for all inputs are replayed as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(inputs[0])
    with torch.cuda.graph(graph, stream=stream):
        for each in inputs:
            call(each)
    return call_ms(lambda _: graph.replay(), range(2)) / len(inputs)


def wall_ms(call: Callable[[Input], Any], inputs: Sequence[Input]) -> float:
    """The time per input of a plain loop, in which the slower of host and device counts."""
    times = []
    for _ in range(2 * _ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for each in inputs:
            call(each)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / len(inputs))
    return statistics.median(times)


def kernel_ms(call: Callable[[Input], Any], inputs: Sequence[Input]) -> dict[str, float]:
    """The time per input that each kernel takes, by torch's profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for each in inputs:
            call(each)
        torch.cuda.synchronize()
    events = [event for event in profile.key_averages() if event.device_time_total]
    return {event.key: event.device_time_total / 1e3 / len(inputs) for event in events}
