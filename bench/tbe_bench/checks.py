"""The command line of a benchmark that is made of separate checks."""

import argparse
import subprocess
import sys
from collections.abc import Collection

import torch

from tbe_bench import devices, report


def parse_arguments(parser: argparse.ArgumentParser, checks: Collection[str]) -> argparse.Namespace:
    """Adds the flags that such benchmarks share, reads the command line, and seeds torch."""
    parser.add_argument("--check", choices=checks, help="by default all, each in its own process")
    parser.add_argument("--directory", default="build", help="on the disk to measure")
    devices.add_flag(parser)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    return arguments


def run_each(checks: Collection[str], arguments: argparse.Namespace) -> None:
    """Runs the script again for each check, so that none sees the memory that another used."""
    print(report.describe_machine(arguments.device), end="\n\n", flush=True)
    for name in checks:
        subprocess.run([sys.executable, *sys.argv, "--check", name], check=True)
