"""The --device flag of every benchmark, and what follows from it."""

import argparse

import torch


def add_flag(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default, help=f"default: {default}")


def of_rank(device: torch.device, local_rank: int) -> tuple[torch.device, str]:
    """Gives each rank a GPU of its own. Returns its device, and the back end of its collectives."""
    if device.type != "cuda":
        return device, "gloo"
    if local_rank >= torch.cuda.device_count():
        raise SystemExit(f"rank {local_rank} has no GPU; start fewer ranks, or pass --device cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank), "nccl"
