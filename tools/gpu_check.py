"""Builds, benchmarks and tests on a GPU, offline and within a time limit.

The report and each command's whole log are written to --out as the steps go. The Python that runs
this needs torch, pybind11, pytest, pytest-xdist and Hypothesis, and the PATH needs nvcc,
CMake and Ninja.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "bench"))

from tbe_bench.markdown import markdown_table  # noqa: E402

BUILD = ROOT / "build/gpu"
REPORTED_LINES = 70
TEST_PROCESSES = 8  # each waits on its own Python far more than on the card

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
VALUE_TESTS = [f"test/python/kernels/test_{name}.py" for name in ("hot_rows", "steps")]
SANITIZED_TESTS = [
    f"test/python/kernels/test_{name}.py" for name in ("hot_rows", "variable_batch", "bad_input")
]
NCU_METRICS = [
    "gpu__time_duration.sum",
    "smsp__inst_executed.sum",
    "dram__bytes.sum",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "smsp__issue_active.avg.pct_of_peak_sustained_active",
]


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""


class Report:
    """Runs commands against one deadline, and rewrites report.md after each."""

    def __init__(self, title: str, folder: Path, seconds: float) -> None:
        self.title = title
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.outcomes: list[Outcome] = []
        self.lock = threading.Lock()

    def run(self, name: str, *command: str | Path, log: str = "", **environment: str) -> bool:
        """Appends the output to ``<log>.log``; by default, to the log of that name."""
        start, path = time.monotonic(), self.folder / f"{log or name}.log"
        with path.open("a+", errors="replace") as file:
            first_byte = file.tell()
            verdict = self._execute(command, file.fileno(), os.environ | environment)
            file.seek(first_byte)
            self.record(Outcome(name, verdict, time.monotonic() - start, file.read()))
        return verdict == "passed"

    def _execute(self, command: Sequence[str | Path], log: int, environment: dict[str, str]) -> str:
        if shutil.which(command[0]) is None:
            return f"FAILED: {command[0]} is not on the PATH"
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(max(self.deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too, which hold the card
        return "passed" if status == 0 else "FAILED"

    def record(self, outcome: Outcome) -> None:
        with self.lock:
            self.outcomes.append(outcome)
            print(f"{outcome.name}: {outcome.verdict} ({outcome.seconds:.0f} s)", flush=True)
            rows = [[each.name, each.verdict, f"{each.seconds:.0f}"] for each in self.outcomes]
            lines = [f"# {self.title}", "", markdown_table(["step", "result", "seconds"], rows)]
            for each in (o for o in self.outcomes if o.output):
                tail = each.output.splitlines()[-REPORTED_LINES:]
                lines += ["", f"## {each.name}", "", "```", *tail, "```"]
            (self.folder / "report.md").write_text("\n".join(lines) + "\n")

    @property
    def has_failed(self) -> bool:
        return any(each.verdict.startswith(("FAILED", "OUT")) for each in self.outcomes)


def build(report: Report, arguments: argparse.Namespace) -> None:
    rehearse = arguments.rehearse
    architecture = "90" if rehearse else "{}{}".format(*torch.cuda.get_device_capability())
    options = [
        "-DTBE_CUDA=ON",
        f"-DTBE_EMULATOR={'ON' if rehearse else 'OFF'}",
        f"-DCMAKE_CUDA_ARCHITECTURES={architecture}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    targets = ["tbe_ops", "_native", *(["tbe_emulated"] if rehearse else [])]
    if report.run("configure", "cmake", "-S", ".", "-B", BUILD, "-GNinja", *options, log="build"):
        report.run("build", "cmake", "--build", BUILD, "--target", *targets)
    paths = [str(BUILD / "package"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def values(report: Report, _: argparse.Namespace) -> None:
    report.run("values", *PYTEST, "-x", *VALUE_TESTS, log="tests")


def benchmark(report: Report, arguments: argparse.Namespace) -> None:
    peer = ["--cuembed", arguments.cuembed.resolve()] if arguments.cuembed else []
    command = [sys.executable, "bench/gpu.py", "--out", report.folder, *peer]
    report.run("benchmark", *command, *arguments.benchmark)


def cache(report: Report, arguments: argparse.Namespace) -> None:
    small = ["--batch", "1"] if arguments.rehearse else []
    report.run("cache", sys.executable, "bench/gpu_cache.py", *small)


def ncu(report: Report, arguments: argparse.Namespace) -> None:
    if shutil.which("ncu") is None:
        report.record(Outcome("ncu", "not run: it is not on the PATH"))
        return
    # Replaying the application spares ncu a copy of the tables for each pass over a kernel.
    options = ["--clock-control=none", "--replay-mode=application", "--kernel-name=regex:_rows$"]
    options += [f"--metrics={','.join(NCU_METRICS)}", "--print-kernel-base=function"]
    report.run(
        "ncu", "ncu", *options, sys.executable, "bench/gpu.py", "--one-step", *arguments.benchmark
    )


def tests(report: Report, arguments: argparse.Namespace) -> None:
    """Every file that follows TBE_TEST_DEVICE or is marked ``gpu``."""
    files = sorted(
        path
        for path in ROOT.glob("test/python/**/test_*.py")
        if any(sign in path.read_text() for sign in ("DEVICE", "mark.kernels", "mark.gpu"))
    )
    markers = "kernels" if arguments.rehearse else "not emulator and not large and not host"
    workers = str(min(TEST_PROCESSES, os.cpu_count() or 1))
    report.run("tests", *PYTEST, "-n", workers, "--dist=loadgroup", "-m", markers, *files)


def sanitize(report: Report, _: argparse.Namespace) -> None:
    with ThreadPoolExecutor() as pool:
        for tool in ("memcheck", "racecheck"):
            command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
            command += ["--kernel-name=kns=tbe", *PYTEST, *SANITIZED_TESTS]
            # Torch's cache of blocks would hide accesses past the end of a tensor.
            pool.submit(report.run, tool, *command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


# The sanitizer comes last, since its time is the least predictable.
STEPS = {step.__name__: step for step in [build, values, benchmark, cache, ncu, tests, sanitize]}
NEED_A_GPU = [benchmark, ncu, sanitize]
NEEDED_BY_THE_REST = [build, values]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps",
        nargs="+",
        choices=STEPS,
        default=list(STEPS),
        help="default: all, in this order. Without build, the torch_tbe that Python finds is used",
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for the report")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all steps")
    parser.add_argument("--cuembed", type=Path, help="a checkout of cuEmbed, to time it too")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, on the emulator")
    parser.add_argument(
        "--benchmark", nargs=argparse.REMAINDER, default=[], help="the rest goes to bench/gpu.py"
    )
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --rehearse runs what needs none")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    rehearse, out = arguments.rehearse, arguments.out.resolve()
    os.environ |= {"TBE_BACKEND": "cuda-emulated"} if rehearse else {"TBE_TEST_DEVICE": "cuda"}
    os.environ |= {"OMP_NUM_THREADS": "2", "PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo"}
    device = "the emulator (no GPU)" if rehearse else torch.cuda.get_device_name()
    out.mkdir(parents=True, exist_ok=True)
    report = Report(f"torch-tbe on {device}, torch {torch.__version__}", out, arguments.seconds)

    for name, step in STEPS.items():
        if name not in arguments.steps:
            continue
        if rehearse and step in NEED_A_GPU:
            report.record(Outcome(name, "not run: it needs a GPU"))
            continue
        step(report, arguments)
        if step in NEEDED_BY_THE_REST and report.has_failed:
            break
    print(f"Wrote {out / 'report.md'}")
    return report.has_failed


if __name__ == "__main__":
    sys.exit(main())
