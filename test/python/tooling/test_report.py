"""``python -m torch_tbe``."""

import platform

import torch

import torch_tbe
from support.lockstep import run_python
from torch_tbe import __main__ as command


def parse(text):
    return dict(line.split(maxsplit=1) for line in text.splitlines())


def test_the_command_gives_versions_devices_and_checks():
    result = run_python("-m", "torch_tbe", TBE_CPU_ISA="baseline")
    assert result.returncode == 0, result.stderr
    expected = {
        "version": torch_tbe.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cpu_isa": "baseline",
        "gpus": str(torch.cuda.device_count()),
        **dict.fromkeys(["check_cpu", "check_dram", "check_ssd"], "passed"),
    }
    report = parse(result.stdout)
    assert {name: report[name] for name in expected} == expected
    assert report["cpu"].endswith("threads")


def test_a_wrong_update_fails_the_checks(monkeypatch, capsys):
    def at_another_rate(tables, optimizer, rate, **options):
        return torch_tbe.EmbeddingTables(tables, optimizer, 1.01 * rate, **options)

    monkeypatch.setattr(command, "EmbeddingTables", at_another_rate)
    assert command.main() == 1
    printed = capsys.readouterr()
    assert parse(printed.out)["check_cpu"] == "FAILED with AssertionError"
    assert "not close" in printed.err


def test_a_failed_check_does_not_stop_the_others(monkeypatch, capsys):
    def without_room():
        raise OSError("the disk is full")

    monkeypatch.setattr(command, "checks", lambda: {"ssd": without_room, "next": lambda: None})
    assert command.main() == 1
    printed = capsys.readouterr()
    assert parse(printed.out)["check_next"] == "passed"
    assert "the disk is full" in printed.err
