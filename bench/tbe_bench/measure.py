"""One workload, timed for ours and each peer."""

from functools import partial
from typing import Any

import torch

import torch_tbe

from . import engines, limits
from .engines import Engine
from .timing import median_seconds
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
        **_limits(workload, ours, device),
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


def _limits(workload: Workload, ours: engines.TableBatched, device: torch.device) -> dict[str, Any]:
    """Useful bytes are the rows read in forward, and the distinct rows read and written after."""
    batch = workload.random_batch(device)
    useful = {
        "gather": limits.row_bytes(workload, batch.table_ids),
        "update": 2 * limits.row_bytes(workload, limits.distinct_ids(batch)),
    }
    if device.type == "cuda":
        seconds = {name: size / limits.copy_bandwidth(device) for name, size in useful.items()}
    else:
        bare = partial(limits.bare_seconds, ours.module.split_embedding_weights())
        draw = partial(workload.random_batch, device)
        seconds = {
            "gather": bare(lambda: draw().table_ids, write=False),
            "update": bare(lambda: limits.distinct_ids(draw()), write=True),
        }
    return {"useful_bytes": useful, "limit": seconds}
