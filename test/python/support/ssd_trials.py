"""Trials that need processes of their own. Prints a report for test_ssd_durability.py."""

import contextlib
import hashlib
import itertools
import json
import os
import random
import resource
import signal
import sys
import time
import traceback
from functools import partial

import torch

from support.lockstep import ADAM_WITH_DECAY, train
from support.stored import ROWS, assert_same_contents, contents, make_stored, make_twin
from torch_tbe import SparseType

OPTIONS = {**ADAM_WITH_DECAY, "weights_precision": SparseType.BF16}
STEPS_PER_FLUSH = 4


@contextlib.contextmanager
def files_limited_to(size):
    """A limit on the size of files stands in for a full disk: both fail a write."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def full_disk(directory):
    module = train(make_stored(directory, **OPTIONS), range(10, 40), ROWS)
    with files_limited_to(0):
        error = error_of(module.flush)
        module.close(flush=False)
        reopened = make_stored(directory, **OPTIONS)
        contents(reopened)
    return {"error": error, "step_while_full": reopened.get_optimizer_step()}


def retries(directory):
    """Each call fails under each limit, or does its work. Then it is tried again with room."""
    twin, errors = train(make_twin(**OPTIONS), range(10), ROWS), []
    for trial, limit in enumerate([0, 50, 200, 1000, 5000, 20_000]):
        module, snapshot = make_stored(directory, **OPTIONS), f"{directory}-{trial}"
        for step in range(first := module.get_optimizer_step(), first + 4):
            for call in (
                partial(train, module, [step], ROWS),
                module.flush,
                partial(module.snapshot, f"{snapshot}-{step}"),
                partial(module.load_snapshot, f"{snapshot}-{step}"),
            ):
                with files_limited_to(limit):
                    errors.append(error_of(call))
                if errors[-1] != "none":
                    call()
            assert_same_contents(module, train(twin, [step], ROWS))
        module.close(flush=False)
    assert_same_contents(make_stored(directory, **OPTIONS), twin)
    return errors


def error_of(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return str(error)
    return "none"


def digest(module):
    tensors = [tensor.flatten().view(torch.uint8).numpy() for tensor in contents(module)]
    return hashlib.sha256(b"".join(tensors)).hexdigest()


def start(work):
    """Forks, which saves importing torch again. Returns the child and what it says."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            work(lambda *words: os.write(writer, (json.dumps(words) + "\n").encode()))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writer)
    return child, open(reader)


def kills(directory):
    def train_until_killed(say):
        say("started")
        module = make_stored(directory, **OPTIONS)
        say("opened")
        for step in itertools.count(module.get_optimizer_step(), STEPS_PER_FLUSH):
            train(module, range(step, step + STEPS_PER_FLUSH), ROWS)
            say("flushing", step + STEPS_PER_FLUSH)
            module.flush()
            say("flushed", step + STEPS_PER_FLUSH)

    def inspect(more_steps):
        def work(say):
            module = make_stored(directory, **OPTIONS)
            step = module.get_optimizer_step()
            say(step + more_steps, digest(train(module, range(step, step + more_steps), ROWS)))

        child, lines = start(work)
        step, found = json.loads(lines.readline())
        os.waitpid(child, 0)
        return step, found == digest(train(twin, range(twin.get_optimizer_step(), step), ROWS))

    twin, moments, report, step = make_twin(**OPTIONS), random.Random(0), [], 0
    for kill in range(50):
        child, lines = start(train_until_killed)
        # Some kills hit the opening; the others follow a first flush, however slow the machine.
        said = [json.loads(lines.readline()) for _ in range(1 if kill % 5 == 0 else 4)]
        time.sleep(moments.uniform(0, 0.06))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        said += map(json.loads, lines)
        flushed = max([step] + [words[1] for words in said if words[0] == "flushed"])
        during_flush = said[-1][0] == "flushing"
        step, same_bits = inspect(0)
        report.append(
            {
                "possible_flushes": [flushed, *said[-1][1:]],
                "during_flush": during_flush,
                "opened_at": step,
                "same_bits": same_bits,
            }
        )
    return {"kills": report, "same_bits_at_the_end": inspect(20)[1]}


if __name__ == "__main__":
    torch.set_num_threads(1)  # forked children have no thread pool
    print(
        json.dumps(
            {"full_disk": full_disk, "retries": retries, "kills": kills}[sys.argv[1]](sys.argv[2])
        )
    )
