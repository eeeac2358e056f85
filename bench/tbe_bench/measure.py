"""One workload, timed for ours and each peer."""

import statistics
from collections import defaultdict
from functools import partial
from typing import Any

import torch

import torch_tbe

from . import engines, limits
from .engines import Engine
from .timing import median_seconds, seconds_of
from .workloads import Workload

OURS = "torch-tbe"
PEERS = {"FBGEMM": engines.fbgemm, "EmbeddingBag": engines.EmbeddingBags}


def measure(
    workload: Workload,
    optimizer: str,
    device: torch.device,
    peers: list[str],
    rounds: int,
) -> dict[str, Any]:
    torch.manual_seed(0)
    ours = engines.TableBatched(torch_tbe, workload, optimizer, device)
    contenders: dict[str, Engine] = {OURS: ours}
    unavailable = {}
    for name in peers:
        try:
            contenders[name] = PEERS[name](workload, optimizer, device)
        except engines.UnavailableError as error:
            unavailable[name] = str(error)

    gradient = torch.randn(workload.output_shape(), device=device)
    require_agreement(workload, contenders, gradient)
    draw = partial(workload.random_batch, device)
    # Small batches come in longer turns, or each would find the interpreter out of the cache.
    per_turn = min(max(round(200_000 / max(workload.expected_ids(), 1)), 3), 100)
    forwards = {name: engine.forward for name, engine in contenders.items()}
    steps = {name: partial(engine.step, gradient=gradient) for name, engine in contenders.items()}
    return {
        "workload": workload.name,
        "forward": median_seconds(forwards, draw, device, 2 * rounds, per_turn),
        **_limits(workload, ours, gradient, 2 * rounds, per_turn),
        "step": median_seconds(steps, draw, device, rounds, per_turn),
        "unavailable": unavailable,
    }


def require_agreement(
    workload: Workload, contenders: dict[str, Engine], gradient: torch.Tensor
) -> None:
    """Compares the outputs for one batch, before and after a step on it."""
    batch = workload.random_batch(gradient.device)
    outputs = {}
    for name, engine in contenders.items():
        before = engine.forward(batch)
        engine.step(batch, gradient)
        outputs[name] = (before, engine.forward(batch))
    tolerance = max(1e-4, 10 * torch.finfo(workload.dtype).eps)
    for name, pair in outputs.items():
        for when, theirs, ours in zip(("before", "after"), pair, outputs[OURS], strict=True):
            error = float((theirs - ours).norm() / ours.norm().clamp(min=1e-30))
            if not error <= tolerance:
                raise SystemExit(f"{workload.name}: {name} differs by {error:.2g} {when} a step")


def _limits(
    workload: Workload,
    ours: engines.TableBatched,
    gradient: torch.Tensor,
    rounds: int,
    per_turn: int,
) -> dict[str, Any]:
    """Times our forward and backward, in turns with the least that each must do.

    Useful bytes are the rows read in forward, and the distinct rows read and written after.
    """
    device = gradient.device
    draw = partial(workload.random_batch, device)
    batch = draw()
    useful = {
        "gather": limits.row_bytes(workload, batch.table_ids),
        "update": 2 * limits.row_bytes(workload, limits.distinct_ids(batch)),
    }
    times: dict[str, list[float]] = defaultdict(list)
    if device.type == "cuda":
        times |= {name: [size / limits.copy_bandwidth(device)] for name, size in useful.items()}
    else:
        tables = ours.module.split_embedding_weights()
        gather = limits.BareLoop(tables, False, lambda: draw().table_ids)
        update = limits.BareLoop(tables, True, lambda: limits.distinct_ids(draw()))
    outputs: list[torch.Tensor] = []
    for _ in range(rounds):
        for batch in [draw() for _ in range(per_turn)]:
            times["forward"].append(
                seconds_of(lambda b: outputs.append(ours.lookup(b)), batch, device)
            )
            times["backward"].append(
                seconds_of(lambda g: ours.backward(outputs.pop(), g), gradient, device)
            )
        batches = [draw() for _ in range(0 if device.type == "cuda" else per_turn)]
        for read, written in [
            (gather.prepare(b.table_ids), update.prepare(limits.distinct_ids(b))) for b in batches
        ]:
            times["gather"].append(seconds_of(gather.run, read, device))
            times["update"].append(seconds_of(update.run, written, device))
    return {"useful_bytes": useful, "limit": {n: statistics.median(t) for n, t in times.items()}}
