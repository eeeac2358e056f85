"""Kills one or both of two ranks at random moments. Prints a report for test_killed_ranks.py."""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which each child would otherwise do again.
import torch.distributed as dist
import torch.distributed.checkpoint

from support.ranks import World
from support.whole_job import ON_SSD, Job, plan
from torch_tbe._storage.store_group import Flush
from torch_tbe.distributed import load_checkpoint, save_checkpoint

PHASES = ["open", "train", "flush", "save", "reshard", "load"]


def open_and_check(folder, world, plan_number):
    """The job, and the steps of its SSD directory and of its checkpoint."""
    job = Job(folder / "tables", world, plan_number)
    job.check(stored := job.steps()["user"], ON_SSD)
    if (folder / "checkpoint" / ".metadata").exists():
        load_checkpoint(job.state, folder / "checkpoint")
    job.check(job.state["step"])
    return job, stored, job.state["step"]


def run(folder, world, life, say):
    """Each `say` has the phase that begins, and the step that the job is at."""
    say("open", None)
    job, stored, saved = open_and_check(folder, world, life)
    say("found", [stored, saved])
    with contextlib.closing(job.bags):  # as a rank does that outlives the other
        for turn in itertools.count(life + 1):
            say("train", step := job.state["step"])
            job.train([step])
            say("save", step + 1)
            save_checkpoint(job.state, folder / "checkpoint", overwrite=True)
            say("train", step + 1)
            job.train([step + 1])
            say("flush", step + 2)
            job.bags.flush()
            say("train", step + 2)
            job.train([step + 2])
            say("reshard", step + 3)
            job.bags.reshard(plan(turn, world.size))
            say("load", step + 3)
            load_checkpoint(job.state, folder / "checkpoint")


def start(folder, life):
    """Forks, which saves importing torch again. Returns the two ranks and what they say."""
    reader, writer = os.pipe()
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:

            def say(phase, value, rank=rank):
                os.write(writer, (json.dumps([rank, phase, value]) + "\n").encode())

            try:
                meeting = f"file://{folder}/meeting-{life}"
                dist.init_process_group("gloo", meeting, timedelta(seconds=30), 2, rank)
                run(folder, World(rank, 2, None), life, say)
            except BaseException as error:
                is_left_alone = isinstance(error, RuntimeError) and "gloo" in str(error)
                say("alone" if is_left_alone else "error", traceback.format_exc())
            os._exit(0)
        children.append(child)
    os.close(writer)
    return children, map(json.loads, open(reader))


def possible_steps(said, stored, saved):
    """What the directory and the checkpoint may hold, given what they might before this life."""
    for previous, (phase, value) in itertools.pairwise([("", None), *said]):
        if previous[0] == "save":
            saved = {previous[1]}
        if previous[0] in ("flush", "reshard"):
            stored = {previous[1]}
        if previous[0] == "load":
            stored = set(saved)
        if phase == "found":
            stored, saved = {value[1]}, {value[1]}
        elif phase == "save":
            saved = saved | {value}
        elif phase in ("flush", "reshard"):
            stored = stored | {value}
        elif phase in ("open", "load"):
            stored = stored | saved
    return stored, saved


def kill_often(folder, count):
    """Stops at the first life that finds something wrong. A last one checks the last kill."""
    chance, seconds = random.Random(0), dict.fromkeys(PHASES, 0.02)
    stored, saved, kills = {0}, {0}, []
    for life in range(count + 1):
        # The first life goes round once, to learn how long each phase takes.
        target = "train" if life == count else "load" if life == 0 else PHASES[life % len(PHASES)]
        children, lines = start(folder, life)
        said, began = [], {}
        for rank, phase, value in lines:
            said.append((rank, phase, value))
            if rank == 0:
                seconds |= {earlier: time.monotonic() - at for earlier, at in began.items()}
                began = {phase: time.monotonic()}
            if phase == "error" or (rank, phase) == (0, target):
                break
        time.sleep(chance.uniform(0, seconds[target]))
        victims = chance.choice([[0], [1], [0, 1]])
        for rank in victims:
            os.kill(children[rank], signal.SIGKILL)
        said += lines
        for child in children:
            os.waitpid(child, 0)

        own = [(phase, value) for rank, phase, value in said if rank == 0 and phase != "alone"]
        errors = [value for _, phase, value in said if phase == "error"]
        for found_stored, found_saved in (value for phase, value in own if phase == "found"):
            if found_stored not in stored or found_saved not in saved:
                errors.append(f"found {found_stored}, {found_saved}; possible: {stored}, {saved}")
        if errors:
            return {"kills": kills, "error": errors[0]}
        stored, saved = possible_steps(own, stored, saved)
        kills.append({"phase": own[-1][0], "ranks": victims})
    return {"kills": kills[:-1], "error": None, "last_step": min(saved)}


def commit_one_by_one(flush, write=Flush.write):
    """A planted fault: each store drops its last commit without waiting for the others."""
    for store in (stores := flush.stores):
        flush.stores = [store]
        write(flush)
        flush.confirm()
    flush.stores = stores


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # forked children have no thread pool
    warnings.simplefilter("ignore")
    if sys.argv[3:] == ["planted"]:
        Flush.write = commit_one_by_one
    print(json.dumps(kill_often(Path(sys.argv[1]), int(sys.argv[2]))))
