"""Tables and the chart of a comparison."""

import platform
import statistics
from pathlib import Path
from typing import Any

import torch

import torch_tbe

from .markdown import markdown_table
from .measure import OURS, PEERS

Result = dict[str, Any]


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    build = torch_tbe.build_info()
    kernels = build["cpu_isa"] if build["backend"] == "cpu" else build["backend"]
    info = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in info if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{kernels}, torch {torch.__version__}"
    )


def ratio(result: Result, phase: str, peer: str | None) -> float | None:
    """How many times as fast ours is as ``peer``, or as the fastest peer."""
    times: dict[str, float] = result[phase]
    theirs = [times[name] for name in ([peer] if peer else PEERS) if name in times]
    return min(theirs) / times[OURS] if theirs else None


def _geometric_mean(ratios: list[float | None]) -> float | None:
    known = [each for each in ratios if each is not None]
    return statistics.geometric_mean(known) if len(known) == len(ratios) else None


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}x"


def limit_table(results: list[Result]) -> str:
    rows = []
    for result in results:
        times = result["limit"]
        shares = times["gather"] / times["forward"], times["update"] / times["backward"]
        rows.append([result["workload"], *(f"{share:.0%}" for share in shares)])
    return markdown_table(["share of the limit", "forward", "backward"], rows)


def phase_table(results: list[Result], phase: str) -> str:
    peers = [peer for peer in PEERS if any(peer in result[phase] for result in results)]
    versus: list[str | None] = [*peers, None] if len(peers) > 1 else [*peers]
    parts = ["gather"] if phase == "forward" else ["gather", "update"]
    rows = []
    for result in results:
        times = result[phase]
        gigabytes = sum(result["useful_bytes"][part] for part in parts) / 1e9
        limit = sum(result["limit"][part] for part in parts)
        rows.append(
            [result["workload"]]
            + [f"{times[name] * 1e3:.3f}" if name in times else "-" for name in [OURS, *peers]]
            + [_times(ratio(result, phase, peer)) for peer in versus]
            + [f"{gigabytes / times[OURS]:.1f}", f"{gigabytes / limit:.1f}"]
        )
    means = [_geometric_mean([ratio(r, phase, peer) for r in results]) for peer in versus]
    rows.append(["geometric mean", *[""] * (len(peers) + 1), *map(_times, means), "", ""])
    header = [phase, *(f"{name} ms" for name in [OURS, *peers])]
    header += [f"vs {peer or 'the faster'}" for peer in versus]
    return markdown_table([*header, "GB/s", "limit GB/s"], rows)


def draw_chart(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # only here, so that the rest runs without it

    figure = Figure(figsize=(9, 1.6 + 0.36 * len(results)), layout="constrained")
    figure.suptitle(f"Speed of torch-tbe over its peers\n{title}", fontsize=10)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, phase in zip(panels, ["step", "forward"], strict=True):
        for shift, peer in zip([-0.2, 0.2], PEERS, strict=True):
            known = {i: r for i, each in enumerate(results) if (r := ratio(each, phase, peer))}
            bars = axes.barh([i + shift for i in known], list(known.values()), 0.4, label=peer)
            axes.bar_label(bars, fmt="%.1fx", fontsize=7, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(x=0.12)
        axes.set_title("training step" if phase == "step" else "forward", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), [result["workload"] for result in results])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)
