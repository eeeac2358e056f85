"""Runs examples/sharded_training.py under torchrun."""

import re

import pytest

from support.lockstep import run_python
from support.paths import ROOT

EXAMPLE = ROOT / "examples" / "sharded_training.py"


def torchrun(ranks, directory, steps):
    """The output, and by step the loss and the two rates."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}"]
    result = run_python(*launcher, EXAMPLE, directory, f"--steps={steps}", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    lines = re.findall(r"step +(\d+)  loss (\S+)  rates: users (\S+), items (\S+)", result.stdout)
    return result.stdout, {int(step): list(map(float, numbers)) for step, *numbers in lines}


def test_it_warms_up_reshards_and_resumes_on_fewer_ranks(tmp_path):
    text, first = torchrun(2, tmp_path, 30)
    assert "resharded" in text
    text, second = torchrun(1, tmp_path, 46)
    assert "resumed at step 30" in text
    assert list(first | second) == list(range(0, 46, 5))
    for step, (_, users, items) in (first | second).items():
        assert users == pytest.approx(0.05 * min(0.1 + 0.9 * step / 40, 1), abs=6e-5)
        assert items == pytest.approx(0.05 * (0.5 if step <= 10 else 3 / step**0.5), abs=6e-5)
    assert second[45][0] < second[30][0] < first[25][0] < first[0][0]
