"""Times a step of a sharded TorchRec collection, with our kernels and with FBGEMM's."""

import argparse
import dataclasses
import functools
import gc
import logging
import os
import tempfile
import warnings

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import DistributedModelParallel

import torch_tbe.torchrec
from tbe_bench import devices
from tbe_bench.markdown import markdown_table
from tbe_bench.timing import median_seconds
from tbe_bench.torchrec_models import as_features, make_model
from tbe_bench.workloads import WORKLOADS, Workload


def step(model: DistributedModelParallel, features: torchrec.KeyedJaggedTensor) -> torch.Tensor:
    result = model(features).wait()
    is_pooled = isinstance(result, torchrec.KeyedTensor)
    outputs = [result.values()] if is_pooled else [each.values() for each in result.values()]
    torch.autograd.backward(outputs, [each.detach() for each in outputs])
    return outputs[0]


def compare(
    workload: Workload, pooled: bool, sharding: str, rounds: int, device: torch.device
) -> dict[str, float]:
    models = {"fbgemm": make_model(workload, pooled, sharding, device)}
    torch_tbe.torchrec.install()
    models["ours"] = make_model(workload, pooled, sharding, device)
    torch_tbe.torchrec.uninstall()
    share = dataclasses.replace(workload, batch=workload.batch // dist.get_world_size())

    def make_features() -> torchrec.KeyedJaggedTensor:
        features = as_features(share.random_batch(device))
        dist.barrier()
        return features

    features = make_features()
    for _ in range(2):  # the second output shows the first update
        torch.testing.assert_close(*(step(model, features) for model in models.values()))
    calls = {name: functools.partial(step, model) for name, model in models.items()}
    return median_seconds(calls, make_features, device, rounds)


def run_rank(rank: int, arguments: argparse.Namespace, store: str) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(arguments.threads)
    device, backend = devices.of_rank(arguments.device, rank)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=arguments.ranks)
    rows = []
    for name in arguments.workloads:
        for collection in arguments.collections:
            for sharding in ("table-wise", "row-wise"):
                times = compare(
                    WORKLOADS[name], collection == "bags", sharding, arguments.rounds, device
                )
                gc.collect()  # the models have reference cycles, and hold gigabytes
                fbgemm, ours = 1000 * times["fbgemm"], 1000 * times["ours"]
                figures = f"{fbgemm:.0f}", f"{ours:.0f}", f"{fbgemm / ours:.1f}x"
                rows.append([name, collection, sharding, *figures])
    if rank == 0:
        header = ["workload", "collection", "sharding", "FBGEMM, ms", "ours, ms", "ratio"]
        print(markdown_table(header, rows))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = ["one-hot", "multi-hot", "skewed", "narrow", "small"]
    collections = ["bags", "sequences"]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads[:2])
    parser.add_argument("--collections", nargs="+", choices=collections, default=collections)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="per rank")
    parser.add_argument("--rounds", type=int, default=3, help="of three batches each")
    devices.add_flag(parser)
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (arguments, f"{folder}/store"), arguments.ranks)


if __name__ == "__main__":
    main()
