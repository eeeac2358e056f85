"""``python -m torch_tbe`` prints what a bug report needs, and checks that training works."""

import platform
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy
import torch
from torch import nn

from . import EmbeddingTables, OptimType, Table, build_info
from .ssd import BackendType

ROWS, DIM = 100, 20


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def facts() -> dict[str, object]:
    devices = {"cpu": f"{processor()}, {torch.get_num_threads()} threads"}
    for gpu in gpus():
        name, (major, minor) = (
            torch.cuda.get_device_name(gpu),
            torch.cuda.get_device_capability(gpu),
        )
        devices[str(gpu)] = f"{name}, sm_{major}{minor}"
    return {
        **build_info(),
        "folder": Path(__file__).parent,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": torch.__version__,
        "torch_cuda": torch.version.cuda,
        "numpy": numpy.__version__,
        "gpus": str(len(gpus())),
        **devices,
    }


def check_training(device: torch.device, storage: BackendType | str | None = None) -> None:
    """Raises unless three steps give the outputs of nn.EmbeddingBag under torch's Adagrad."""
    table = Table("table", ROWS, DIM, storage=storage)
    tables = EmbeddingTables([table], OptimType.EXACT_ADAGRAD, 0.1, eps=0.1, device=device)
    bag = nn.EmbeddingBag(ROWS, DIM, mode="sum")
    optimizers = tables.fused_optimizer, torch.optim.Adagrad(bag.parameters(), lr=0.1, eps=0.1)
    tables.load_pretrained("table", bag.weight.detach())
    ids = torch.randint(ROWS, [8, 3])
    try:
        for _ in range(3):
            actual, expected = tables({"table": ids.to(device)})["table"].cpu(), bag(ids)
            torch.testing.assert_close(actual, expected)
            (actual.square() + expected.square()).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    finally:
        tables.close()


def check_ssd() -> None:
    with tempfile.TemporaryDirectory() as folder:
        check_training(torch.device("cpu"), folder)


def checks() -> dict[str, Callable[[], None]]:
    """One for each device and kind of storage that this build supports."""
    cpu, build = torch.device("cpu"), build_info()
    return {
        "cpu": partial(check_training, cpu),
        "dram": partial(check_training, cpu, BackendType.DRAM),
        **({"ssd": check_ssd} if build["rocksdb"] else {}),
        **{str(gpu): partial(check_training, gpu) for gpu in gpus() if build["cuda"]},
    }


def show(name: str, value: object) -> None:
    text = " ".join(value) if isinstance(value, list) else "yes" if value is True else value
    print(f"{name:20}{text or 'none'}", flush=True)  # a check that crashes must not lose these


def main() -> int:
    for name, value in facts().items():
        show(name, value)
    torch.manual_seed(0)
    status = 0
    for name, check in checks().items():
        try:
            check()
            show(f"check_{name}", "passed")
        except Exception as error:  # the other checks help to place the fault
            show(f"check_{name}", f"FAILED with {type(error).__name__}")
            traceback.print_exc()
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
