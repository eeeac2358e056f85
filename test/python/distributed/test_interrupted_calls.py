"""Ctrl-C at any line leaves the state of before the call or of after it, in memory and on disk.

`make test-crashes` tries every line; other runs try a seeded sample.
"""

import contextlib
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

from support import recipes, whole_job
from support.interrupts import IS_THOROUGH, CtrlC
from support.ranks import on_ranks
from support.recipes import make, rows_of, torch_adagrad, torch_twin, train
from support.sharded_jobs import ALONE
from support.whole_job import ON_SSD, Job
from torch_tbe import pack_bags
from torch_tbe.distributed import load_checkpoint, load_unsharded, save_checkpoint
from torch_tbe.ssd import SSDTableBatchedEmbeddingBags

SAMPLE = 12


def at_each_point(trial, folder):
    """`trial(ctrl_c, folder)` makes the call within `ctrl_c`, and checks what it has left."""
    trial(counted := CtrlC(), folder / "trial")
    for point in counted.points(SAMPLE):
        shutil.rmtree(folder / "trial", ignore_errors=True)
        trial(ctrl_c := CtrlC(point), folder / "trial")
        assert ctrl_c.was_raised == ctrl_c.was_sent, point
    print(len(counted.points(SAMPLE)), "points")


def step_of(bags):
    """Its step, after checking that its rows and states are those of that step."""
    step, twin = bags.get_optimizer_step(), torch_twin()
    train(twin, range(step), adagrad := torch_adagrad(twin))
    torch.testing.assert_close(rows_of(bags), twin.weight)
    squares = bags.split_optimizer_states()[0][0][:].clone()
    torch.testing.assert_close(squares, adagrad.state[twin.weight]["sum"])
    return step


def stored_step(folder):
    options = recipes.ADAGRAD | {"table_names": ["item"]}
    bags = SSDTableBatchedEmbeddingBags([(recipes.ROWS, recipes.DIM)], None, 2, folder, **options)
    with contextlib.closing(bags):
        return step_of(bags)


def flushed_at_1_and_at_3(folder):
    bags = train(make("on SSD", folder), [0])
    bags.flush()
    return train(bags, [1, 2])


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_flush(call, tmp_path):
    def trial(ctrl_c, folder):
        bags = flushed_at_1_and_at_3(folder)
        with ctrl_c:
            getattr(bags, call)()
        bags.close(flush=False)
        assert stored_step(folder) in ([1, 3] if ctrl_c.was_sent else [3])

    at_each_point(trial, tmp_path)


def test_a_snapshot(tmp_path):
    def trial(ctrl_c, folder):
        bags = flushed_at_1_and_at_3(folder / "own")
        with ctrl_c:
            bags.snapshot(folder / "snapshot")
        assert step_of(bags) == 3
        with contextlib.suppress(FileExistsError):
            bags.snapshot(folder / "snapshot")
        bags.close(flush=False)
        assert stored_step(folder / "snapshot") == stored_step(folder / "own") == 3

    at_each_point(trial, tmp_path)


@pytest.mark.parametrize("kind", ["on SSD", "in a hash store"])
@pytest.mark.parametrize("call", ["load_snapshot", "load_checkpoint"])
def test_a_load_of_stored_rows(call, kind, tmp_path):
    source = train(make(kind, tmp_path / "source"), range(5))
    source.snapshot(tmp_path / "load_snapshot")
    save_checkpoint({"bags": source}, tmp_path / "load_checkpoint")

    def trial(ctrl_c, folder):
        bags = flushed_at_1_and_at_3(folder) if kind == "on SSD" else train(make(kind), range(3))
        with ctrl_c:
            if call == "load_snapshot":
                bags.load_snapshot(tmp_path / call)
            else:
                load_checkpoint({"bags": bags}, tmp_path / call)
        assert (step := step_of(bags)) in ([3, 5] if ctrl_c.was_sent else [5])
        bags.close(flush=False)
        assert kind != "on SSD" or stored_step(folder) == {3: 1, 5: 5}[step]

    at_each_point(trial, tmp_path)


@pytest.mark.parametrize("kind", ["in memory", "cached"])
@pytest.mark.parametrize("call", ["load_state_dict", "load_unsharded"])
def test_a_load_into_buffers(call, kind, tmp_path):
    saved = train(make(kind), range(5)).state_dict()
    save_checkpoint({"bags": train(make("sharded"), range(5))}, tmp_path / "saved")

    def trial(ctrl_c, folder):
        bags = train(make(kind), range(3))
        with ctrl_c:
            if call == "load_state_dict":
                bags.load_state_dict(saved)
            else:
                load_unsharded(bags, tmp_path / "saved", optimizer_state=True)
        assert step_of(bags) in ([3, 5] if ctrl_c.was_sent else [5])

    at_each_point(trial, tmp_path)


def gathered(world, value):
    """Every rank's value."""
    values = [value] * world.size
    if world.size > 1:
        dist.all_gather_object(values, value, world.group)
    return values


def sharded_trial(world, call, ctrl_c, folder, saved):
    """The job is at step 3, its last flush at 1, and the checkpoint in `saved` at 5."""
    job = Job(folder / "tables", world).train([0])
    job.bags.flush()
    own, group = folder / "checkpoint", {"process_group": world.group}
    if call == "save_checkpoint":
        save_checkpoint(job.state, own, **group)
    job.train([1, 2])
    plans = [dict(job.bags.plan), whole_job.plan(1, world.size)]
    calls = {
        "flush": job.bags.flush,
        "reshard": lambda: job.bags.reshard(plans[1]),
        "save_checkpoint": lambda: save_checkpoint(job.state, own, overwrite=True, **group),
        "load_checkpoint": lambda: load_checkpoint(job.state, saved, **group),
    }
    if ctrl_c is not None:
        with ctrl_c:
            calls[call]()

    step = job.state["step"]
    assert step == 3 or (step, call) == (5, "load_checkpoint")
    job.check(step)
    assert (
        gathered(world, (step, dict(job.bags.plan))) == [(step, dict(job.bags.plan))] * world.size
    )
    job.bags.close(flush=False)

    reopened = Job(folder / "tables", world)
    on_disk = {"flush": [1, 3], "load_checkpoint": [{3: 1, 5: 5}[step]], "save_checkpoint": [1]}
    on_disk["reshard"] = [3 if job.bags.plan != plans[0] else 1] if world.size > 1 else [1, 3]
    stored = reopened.steps()["user"]
    assert stored in on_disk[call]
    reopened.check(stored, ON_SSD)
    if call == "save_checkpoint":
        load_checkpoint(reopened.state, own, **group)
        reopened.check(stored := reopened.state["step"])
        assert len(list(own.glob("*.distcp"))) == world.size
    reopened.bags.close(flush=False)
    return step, stored


def interrupt_the_last_rank(world, call, folder, share, shares):
    saved, is_last = folder / "saved", world.rank == world.size - 1
    source = Job(folder / "source", world, 2).train(range(5))
    save_checkpoint(source.state, saved, process_group=world.group)
    source.bags.close()

    whole = sharded_trial(world, call, counted := CtrlC(), folder / "whole", saved)
    assert whole == ((5, 5) if call == "load_checkpoint" else (3, 3))
    points = [(point, point in counted.before_guard) for point in counted.points(SAMPLE)]
    points = gathered(world, points)[-1][share::shares]
    for number, (point, is_early) in enumerate(points):
        # A rank that stops before the call has begun has not made it, so neither may the others.
        ctrl_c = CtrlC(point) if is_last else None if is_early else CtrlC()
        sharded_trial(world, call, ctrl_c, folder / str(number), saved)
        assert not is_last or ctrl_c.was_raised == ctrl_c.was_sent, point
        shutil.rmtree(folder / str(number) / "tables" / f"rank_{world.rank}")
    return len(points)


@pytest.mark.parametrize("call", ["flush", "reshard", "save_checkpoint", "load_checkpoint"])
def test_a_call_on_two_ranks_of_which_one_is_interrupted(call, tmp_path):
    shares = 20 if IS_THOROUGH else 1  # so that none is taken for a hang
    counts = [
        on_ranks(2, interrupt_the_last_rank, call, tmp_path / str(share), share, shares)[0]
        for share in range(shares)
    ]
    print(sum(counts), "points")


def test_the_state_dict_of_sharded_tables(tmp_path):
    saved = train(make("sharded"), range(5)).state_dict()

    def trial(ctrl_c, folder):
        bags, twin = train(make("sharded"), range(3)), torch_twin()
        with ctrl_c:
            bags.load_state_dict(saved)
        step = int(bags.state_dict()["embedding_bags.item.step"])
        assert step in ([3, 5] if ctrl_c.was_sent else [5])
        train(twin, range(step), torch_adagrad(twin))
        torch.testing.assert_close(rows_of(bags), twin.weight)

    at_each_point(trial, tmp_path)


def test_a_backward_updates_all_groups_or_none(tmp_path):
    def trial(ctrl_c, folder):
        job = Job(folder, ALONE)
        batch = pack_bags([whole_job.ids_of(0, 0)] * 3)
        loss = whole_job.loss_of(job.bags(*batch), 0)
        with ctrl_c:
            loss.backward()
        job.check(job.steps()["user"], list(whole_job.RATES))
        job.bags.close(flush=False)

    at_each_point(trial, tmp_path)


def test_a_handler_of_sigterm_runs_after_the_last_change(tmp_path):
    job, seen = Job(tmp_path / "tables", ALONE).train([0]), []
    save_checkpoint(job.state, tmp_path / "saved")
    job.train([1]).top.register_load_state_dict_pre_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    )
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(job.state["step"]))
    try:
        load_checkpoint(job.state, tmp_path / "saved")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [1]
