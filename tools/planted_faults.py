"""Tests the tests: plants faults in a copy of cuda/, one at a time, and expects each to be caught.

Run through ``make planted-faults``, which configures the build folder that this takes.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "backward does not wait for the sort",
        "side_work.cu",
        'check(cudaStreamWaitEvent(caller_, event_, 0), "order two streams");',
        "",
    ),
    Fault(
        "the sort does not wait for its entries",
        "side_work.cu",
        'check(cudaStreamWaitEvent(side_, event_, 0), "order two streams");',
        "",
    ),
    Fault(
        "the scratch of a dropped output is released while its sort may still run",
        "side_work.cu",
        "      cudaStreamWaitEvent(caller_, event_, 0);",
        "",
    ),
    Fault(
        "no barrier between listing a chunk's terms and reading them",
        "long_runs.cuh",
        "__syncwarp();\n      if (columns.count <= 0) continue;",
        "if (columns.count <= 0) continue;",
    ),
    Fault(
        "a row's state is stored before all lanes have read it",
        "lanes.cuh",
        "__syncwarp();",
        "",
    ),
    Fault(
        "a group's sum reaches into the next group",
        "warp.cuh",
        "if (distance >= size) break;",
        "if (distance > size) break;",
    ),
    Fault(
        "16-byte loads from a table that is not aligned",
        "vector.cuh",
        "array.aligned_to(lesser(width, kWidthOf<T>) * sizeof(T)) && ",
        "",
    ),
    Fault(
        "a row's sum depends on the width of the lanes' vectors",
        "vector.cuh",
        "sum<kFirst, kCount / 2>() + sum<kFirst + kCount / 2, kCount / 2>()",
        "sum<kFirst, kCount - 1>() + values[kFirst + kCount - 1]",
    ),
    Fault(
        "the gradient is read as if it had the output's stride",
        "output_rows.cuh",
        "gap == 0 ?",
        "true ?",
    ),
    Fault(
        "the sort leaves out the highest bit",
        "group.cu",
        "bit_width(groups_.no_row)",
        "bit_width(groups_.no_row) - 1",
    ),
    Fault(
        "a run of one more than a chunk gets no partial sums",
        "long_runs.cuh",
        "run_end - run_begin <= kRunChunk",
        "run_end - run_begin <= kRunChunk + 1",
    ),
    Fault(
        "a tile of offsets forgets the maximum of those before it",
        "device_batch.cu",
        "before < tile;",
        "before < 0;",
    ),
    Fault(
        "a prefetch evicts rows that await their update",
        "cache_ways.cu",
        "if (age <= policy.pinned_calls) return 0;",
        "",
    ),
    Fault(
        "a prefetch copies a row that lies in the overflow",
        "cache_ways.cu",
        "if (slots.counts->overflow_rows == 0) return false;",
        "return false;",
    ),
    Fault(
        "a lookup does not wait for the prefetch before it",
        "cache.cu",
        "    work->side.end();\n    return work;",
        "    work->side.end();\n    return (work.release(), std::make_unique<StartedWork>());",
    ),
    Fault(
        "a bad batch updates its rows",
        "sink.cuh",
        "allowed & __ballot_sync",
        "__ballot_sync",
    ),
    Fault(
        "a lane leaves before its group's shuffle",
        "sample_weights.cu",
        "const float product =",
        "if (position >= ids && group.rank > 0) return;\nconst float product =",
    ),
]


# A kernel that reads poison may never end.
STOP_A_HANG = ["-o", "faulthandler_timeout=45", "-o", "faulthandler_exit_on_timeout=true"]


def first_failing_test(build: Path) -> str | None:
    targets = ["tbe_ops", "_native", "tbe_emulated"]
    command = ["cmake", "--build", str(build), "--target", *targets]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    environment = {
        "PYTHONPATH": str(build / "package"),
        "TBE_BACKEND": "cuda-emulated",
        "OMP_WAIT_POLICY": "passive",
    }
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qx",
            "-m",
            "kernels or emulator",
            "--tb=no",
            *STOP_A_HANG,
        ],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    if run.returncode == 0:
        return None
    if failed := re.search(r"^FAILED test/python/(\S+)", run.stdout, re.MULTILINE):
        return failed[1]
    if hung := re.search(
        r'^Timeout .*?test/python/(\S+)", line \d+ in (test_\w+)', run.stderr, re.M | re.S
    ):
        return f"a hang in {hung[1]}::{hung[2]}"
    if run.returncode < 0:
        return f"a crash (signal {-run.returncode})"
    sys.exit(f"the tests did not run:\n{run.stdout}{run.stderr}")


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    if test := first_failing_test(build):
        sys.exit(f"{test} fails without any planted fault")
    missed = 0
    for fault in FAULTS:
        path = build / "cuda" / fault.file
        original = path.read_text()
        if original.count(fault.right) != 1:
            sys.exit(f"{fault.file} no longer has exactly one {fault.right!r}")
        path.write_text(original.replace(fault.right, fault.wrong))
        try:
            test = first_failing_test(build)
        finally:
            path.write_text(original)
        print(f"{fault.what}: {f'caught by {test}' if test else 'MISSED'}", flush=True)
        missed += test is None
    return missed


if __name__ == "__main__":
    sys.exit(main())
