"""Times torch-tbe against FBGEMM and nn.EmbeddingBag, on standard workloads or on your own."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

import torch

from tbe_bench import devices, report
from tbe_bench.measure import PEERS, measure
from tbe_bench.workloads import MULTI_HOT, WORKLOADS, Workload
from torch_tbe import OptimType, SparseType

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
SHAPE_FLAGS = ["tables", "rows", "dims", "batch", "bag", "skew", "dtype"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: all")
    shape = parser.add_argument_group("your own workload (what is left out is as in multi-hot)")
    shape.add_argument("--tables", type=int)
    shape.add_argument("--rows", type=int, nargs="+", help="repeated over the tables")
    shape.add_argument("--dims", type=int, nargs="+", help="repeated over the tables")
    shape.add_argument("--batch", type=int)
    shape.add_argument("--bag", type=int, nargs="+", help="a length, or the least and the greatest")
    shape.add_argument("--skew", type=float, help="the exponent of Zipf's law; 0 is uniform")
    shape.add_argument("--dtype", choices=["fp32", "fp16", "bf16"])
    parser.add_argument(
        "--optimizer",
        default="EXACT_ROWWISE_ADAGRAD",
        choices=OptimType.__members__,
        metavar="NAME",
    )
    devices.add_flag(parser)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=4, help="of at least three batches each")
    parser.add_argument("--once", action="store_true", help=f"no second run with {HUGE_PAGES}=1")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for JSON and chart")
    arguments = parser.parse_args()
    arguments.has_shape = any(getattr(arguments, flag) is not None for flag in SHAPE_FLAGS)
    if arguments.has_shape and arguments.workloads:
        parser.error("give either --workloads or the flags of your own workload")
    if arguments.bag and (len(arguments.bag) > 2 or arguments.bag[0] > arguments.bag[-1]):
        parser.error("--bag takes one length, or the least and the greatest")
    return arguments


def own_workload(arguments: argparse.Namespace) -> Workload:
    rows = arguments.rows or [MULTI_HOT.tables[0][0]]
    dims = arguments.dims or [MULTI_HOT.tables[0][1]]
    listed = max(len(rows), len(dims))
    count = arguments.tables or (listed if listed > 1 else len(MULTI_HOT.tables))
    bag = arguments.bag or MULTI_HOT.bag
    return Workload(
        "yours",
        tuple(islice(zip(cycle(rows), cycle(dims)), count)),
        arguments.batch or MULTI_HOT.batch,
        (bag[0], bag[-1]),
        arguments.skew or 0,
        SparseType(arguments.dtype or "fp32").as_dtype(),
    )


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    workloads = [WORKLOADS[name] for name in arguments.workloads or WORKLOADS]
    results = []
    for workload in [own_workload(arguments)] if arguments.has_shape else workloads:
        print(f"timing {workload.name}", file=sys.stderr)
        results.append(
            measure(
                workload,
                arguments.optimizer,
                arguments.device,
                arguments.peers,
                arguments.rounds,
            )
        )

    on_huge_pages = os.environ.get(HUGE_PAGES) == "1"
    title = f"{report.describe_machine(arguments.device)}, {arguments.optimizer}"
    title += f", {HUGE_PAGES}=1" if on_huge_pages else ""
    tables = [report.phase_table(results, phase) for phase in ("step", "forward")]
    print(title, *tables, report.limit_table(results), sep="\n\n", end="\n\n")
    for peer, reason in dict.fromkeys(item for r in results for item in r["unavailable"].items()):
        print(f"{peer} was left out: {reason}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / ("compare-huge-pages" if on_huge_pages else "compare")
    path.with_suffix(".json").write_text(json.dumps({"title": title, "results": results}, indent=1))
    if importlib.util.find_spec("matplotlib"):
        report.draw_chart(results, title, path.with_suffix(".png"))
    print(f"Wrote {path}.*\n", flush=True)

    # Torch reads the setting once, so it takes a process of its own.
    if arguments.device.type == "cpu" and not (arguments.once or on_huge_pages):
        subprocess.run([sys.executable, *sys.argv], env={**os.environ, HUGE_PAGES: "1"}, check=True)


if __name__ == "__main__":
    main()
