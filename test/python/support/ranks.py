"""Real processes on Gloo, on loopback. They start once, and run the scenarios sent to them."""

import atexit
import faulthandler
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist

PROCESSES = 4
COLLECTIVE_TIMEOUT = timedelta(seconds=60)  # so that a fault fails a test and does not hang it


class World(NamedTuple):
    rank: int
    size: int
    group: Any  # None for all processes


def on_ranks(size, scenario, *arguments):
    """Runs `scenario(world, *arguments)` on `size` ranks, and returns each rank's result."""
    if not _pool:
        _start()
    # The last processes, so that a rank in the group is not the rank in the world.
    pipes = [pipe for _, pipe in _pool[-size:]]
    for pipe in pipes:
        pipe.send((size, scenario, arguments))
    results = {}
    while len(results) < size:
        waiting = [pipe for pipe in pipes if pipe not in results]
        ready = multiprocessing.connection.wait(waiting, 3 * COLLECTIVE_TIMEOUT.seconds)
        try:
            failure, result = ready[0].recv() if ready else ("the ranks hang", None)
        except EOFError:
            failure = "a rank has died"
        if failure:
            _stop()  # the others may be waiting in a collective
            pytest.fail(failure, pytrace=False)
        results[ready[0]] = result
    return [results[pipe] for pipe in pipes]


@contextmanager
def counting_bytes(world):
    """Yields a list with the bytes that this rank sends to others in each all-to-all."""
    sent, all_to_all = [], dist.all_to_all_single

    def counted(output, data, receive_sizes, send_sizes, group, async_op):
        row_bytes = data.nbytes // max(len(data), 1)
        sent.append((sum(send_sizes) - send_sizes[world.rank]) * row_bytes)
        return all_to_all(output, data, receive_sizes, send_sizes, group, async_op)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", counted)
        yield sent


_pool = []


def _start():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint", "pytest"])
    descriptor, meeting_point = tempfile.mkstemp(prefix="tbe-ranks-")
    os.close(descriptor)
    for rank in range(PROCESSES):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, meeting_point, theirs), daemon=True)
        process.start()
        theirs.close()
        _pool.append((process, ours))
    for _, pipe in _pool:
        pipe.recv()
    os.remove(meeting_point)


@atexit.register
def _stop():
    while _pool:
        process, _ = _pool.pop()
        process.kill()
        process.join()


def _serve(rank, meeting_point, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    faulthandler.enable()
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{meeting_point}", COLLECTIVE_TIMEOUT, world_size=PROCESSES, rank=rank
    )
    groups = {
        size: dist.new_group(list(range(PROCESSES))[-size:], COLLECTIVE_TIMEOUT)
        for size in range(1, PROCESSES)
    }
    pipe.send("ready")
    while True:
        size, scenario, arguments = pipe.recv()
        torch.manual_seed(rank)  # nothing may rely on the ranks' generators being in step
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*(has no effect|are left here)")
                world = World(rank - (PROCESSES - size), size, groups.get(size))
                pipe.send((None, scenario(world, *arguments)))
        except BaseException:
            pipe.send((f"process {rank}: {traceback.format_exc()}", None))
