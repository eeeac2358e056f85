"""Times torch-tbe on a GPU beside FBGEMM, nn.EmbeddingBag, cuEmbed and a device copy."""

import argparse
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_tbe
from tbe_bench import cuda_timing, cuembed, engines, limits, report
from tbe_bench.markdown import markdown_table
from tbe_bench.measure import OURS, PEERS, require_agreement
from tbe_bench.workloads import GPU_WORKLOADS, WORKLOADS, Batch, Workload

CUDA = torch.device("cuda")
BATCHES = 8  # taken in turn, so that no batch finds its rows in the L2 cache
COLUMNS = ["no_grad", "forward", "backward", "step", "graph", "wall"]

Times = dict[str, float]  # milliseconds, by column


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(GPU_WORKLOADS | WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=list(GPU_WORKLOADS))
    parser.add_argument(
        "--optimizers",
        nargs="+",
        choices=torch_tbe.OptimType.__members__,
        default=["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "ADAM"],
        metavar="NAME",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cuembed", type=Path, help="a checkout of cuEmbed, to time it too")
    parser.add_argument("--kernels", action="store_true", help="list the time of each of ours")
    parser.add_argument("--one-step", action="store_true", help="time nothing: for ncu")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="for gpu.json")
    return parser.parse_args()


def time_engine(engine: engines.Engine, batches: list[Batch], gradient: Tensor) -> Times:
    def phases(batch: Batch) -> Iterator[Any]:
        yield (output := engine.lookup(batch))
        yield engine.backward(output, gradient)

    step = partial(engine.step, gradient=gradient)
    times = {"no_grad": cuda_timing.call_ms(engine.forward, batches)}
    times["forward"], times["backward"] = cuda_timing.device_ms(phases, batches)
    times["step"] = times["forward"] + times["backward"]
    times["wall"] = cuda_timing.wall_ms(step, batches)
    if engine.can_be_captured:
        times["graph"] = cuda_timing.graph_ms(step, batches)
    return times


def time_cuembed(
    checkout: Path, workload: Workload, batches: list[Batch], expected: Tensor
) -> Times:
    """``expected`` is the output for the first batch."""
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    library = Path(f"build/bench/libcuembed_{architecture}.so").resolve()
    cuembed.build(checkout, library, f"-arch={architecture}")
    peer = cuembed.CuEmbed(library, workload, CUDA)
    inputs = [(peer.shifted_ids(batch), batch.offsets) for batch in batches]
    output = peer.in_our_layout(peer.forward(*inputs[0]))
    if (output - expected).norm() > 10 * torch.finfo(workload.dtype).eps * expected.norm():
        raise SystemExit(f"{workload.name}: cuEmbed's output differs from ours")
    return {"no_grad": cuda_timing.call_ms(lambda each: peer.forward(*each), inputs)}


def time_copy(workload: Workload, ours: engines.TableBatched, batch: Batch) -> Times:
    """The time that a large copy needs for the fewest bytes that each direction must move."""
    distinct = limits.distinct_ids(batch)
    states = sum(
        len(ids) * state[0].nbytes
        for ids, table in zip(distinct, ours.module.split_optimizer_states(), strict=True)
        for state in table
    )
    rows, output = limits.row_bytes(workload, distinct), ours.forward(batch).nbytes
    bytes_per_ms = limits.copy_bandwidth(CUDA) / 1e3
    forward = (batch.indices.nbytes + rows + output) / bytes_per_ms
    backward = (output + 2 * (rows + states)) / bytes_per_ms
    return {
        "no_grad": forward,
        "forward": forward,
        "backward": backward,
        "step": forward + backward,
    }


def measure(workload: Workload, optimizer: str, arguments: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    batches = [workload.random_batch(CUDA) for _ in range(BATCHES)]
    gradient = torch.randn(workload.output_shape(), device=CUDA)
    ours = engines.TableBatched(torch_tbe, workload, optimizer, CUDA)

    times: dict[str, Times] = {}
    contenders: dict[str, engines.Engine] = {OURS: ours}
    for name in [*arguments.peers, *(["cuEmbed"] if arguments.cuembed else [])]:
        try:
            if name in PEERS:
                contenders[name] = PEERS[name](workload, optimizer, CUDA)
            elif optimizer == arguments.optimizers[0]:
                times[name] = time_cuembed(
                    arguments.cuembed, workload, batches, ours.forward(batches[0])
                )
        except engines.UnavailableError as error:
            print(f"{workload.name}, {optimizer}: {name} was left out: {error}")
    require_agreement(workload, contenders, gradient)
    times = {name: time_engine(e, batches, gradient) for name, e in contenders.items()} | times
    result: dict[str, Any] = {
        "times": times | {"device copy": time_copy(workload, ours, batches[0])}
    }
    if arguments.kernels:
        result["kernels"] = cuda_timing.kernel_ms(partial(ours.step, gradient=gradient), batches)
    return result


def tables(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield markdown_table(
        ["ms", "", *COLUMNS],
        [
            [case, name, *(f"{times[column]:.3f}" if column in times else "" for column in COLUMNS)]
            for case, result in results.items()
            for name, times in result["times"].items()
        ],
    )
    kernels = [
        [case, re.sub(r"void |\w+::|\(anonymous namespace\)::|[<(].*", "", name), f"{ms:.4f}"]
        for case, result in results.items()
        for name, ms in result.get("kernels", {}).items()
    ]
    if kernels:
        yield markdown_table(["", "kernel", "ms per step"], kernels)


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU; bench/compare.py times the CPU")
    title = report.describe_machine(CUDA)
    workloads = [(GPU_WORKLOADS | WORKLOADS)[name] for name in arguments.workloads]
    cases = list(product(workloads, arguments.optimizers))
    if arguments.one_step:
        for workload, optimizer in cases:
            ours = engines.TableBatched(torch_tbe, workload, optimizer, CUDA)
            ours.step(
                workload.random_batch(CUDA), torch.randn(workload.output_shape(), device=CUDA)
            )
        return

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for workload, optimizer in cases:
        results[f"{workload.name}, {optimizer}"] = measure(workload, optimizer, arguments)
        text = json.dumps({"title": title, "results": results}, indent=1)
        (arguments.out / "gpu.json").write_text(text)
    print(title, *tables(results), sep="\n\n")


if __name__ == "__main__":
    main()
