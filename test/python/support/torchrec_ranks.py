"""Two Gloo ranks that hold TorchRec jobs and run their methods on request.

Only the ranks import TorchRec, which takes seconds.
"""

import datetime
import itertools
import multiprocessing
import os
import pickle
import traceback
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist

WORLD_SIZE = 2
_TIMEOUT = datetime.timedelta(seconds=120)


class RankError(Exception):
    """Holds the tracebacks of the ranks that raised."""


@dataclass
class _Handle:
    number: int


def _serve(rank, store, connection):
    from support.torchrec_job import Job

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE, timeout=_TIMEOUT
    )
    jobs = {}
    while request := pickle.loads(connection.recv_bytes()):
        job, method, args, kwargs = request
        args = [jobs[each.number] if isinstance(each, _Handle) else each for each in args]
        try:
            if method is None:
                jobs[job.number], reply = Job(*args, **kwargs), None
            else:
                reply = getattr(jobs[job.number], method)(*args, **kwargs)
        except Exception:
            reply = RankError(traceback.format_exc())
        connection.send_bytes(pickle.dumps(reply))
    dist.destroy_process_group()


class Ranks:
    def __init__(self, store):
        context = multiprocessing.get_context("spawn")
        self._numbers = itertools.count()
        self._connections, self._processes = [], []
        # TorchRec's reshard tags its messages with the hash of a string, and Gloo matches tags.
        with mock.patch.dict(os.environ, PYTHONHASHSEED="0", GLOO_SOCKET_IFNAME="lo"):
            for rank in range(WORLD_SIZE):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
                process.start()
                theirs.close()
                self._connections.append(ours)
                self._processes.append(process)

    def job(self, *args, **kwargs):
        """A `torchrec_job.Job` on every rank. Its methods return a list, by rank."""
        handle = _Handle(next(self._numbers))
        self.call(handle, None, args, kwargs)
        return _RemoteJob(self, handle)

    def call(self, handle, method, args, kwargs):
        args = [each.handle if isinstance(each, _RemoteJob) else each for each in args]
        self._send((handle, method, args, kwargs))
        replies = [pickle.loads(connection.recv_bytes()) for connection in self._connections]
        if errors := [str(reply) for reply in replies if isinstance(reply, RankError)]:
            raise RankError("\n".join(errors))
        return replies

    def close(self):
        self._send(None)
        for process in self._processes:
            process.join(_TIMEOUT.total_seconds())
            process.kill()

    def _send(self, request):
        for connection in self._connections:
            connection.send_bytes(pickle.dumps(request))


@dataclass
class _RemoteJob:
    ranks: Ranks
    handle: _Handle

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.ranks.call(self.handle, method, args, kwargs)
