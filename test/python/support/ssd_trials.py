"""Trials that need processes of their own. Prints a report for test_ssd_durability.py."""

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

import torch

from support.lockstep import ADAM_WITH_DECAY, train
from support.stored import ROWS, contents, make_stored, make_twin
from torch_tbe import SparseType

OPTIONS = {**ADAM_WITH_DECAY, "weights_precision": SparseType.BF16}
STEPS_PER_FLUSH = 4


def full_disk(directory):
    """A limit on the size of files stands in for a full disk: both fail a write."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    module = train(make_stored(directory, **OPTIONS), range(10, 40), ROWS)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    errors = {"error": error_of(module.flush), "next_step": error_of(train, module, [39], ROWS)}
    module.close(flush=False)
    reopened = make_stored(directory, **OPTIONS)
    contents(reopened)
    return errors | {"step_while_full": reopened.get_optimizer_step()}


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
    print(json.dumps({"full_disk": full_disk, "kills": kills}[sys.argv[1]](sys.argv[2])))
