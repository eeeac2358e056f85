"""Checks an installed torch-tbe from outside the checkout. It needs nothing but torch."""

import argparse
import importlib.metadata
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import torch_tbe
from torch_tbe import OptimType, TableBatchedEmbeddingBags
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

ROWS, DIM = 100, 20
ADAGRAD = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}
DATA_FILES = ["py.typed", "_native.pyi", "include/tbe/module.h", "lib/cmake/tbe/tbeConfig.cmake"]
TIME_THE_IMPORT = """
import time, torch
start = time.perf_counter()
import torch_tbe
print(time.perf_counter() - start)
"""


def check_files() -> None:
    distribution = importlib.metadata.distribution("torch-tbe")
    folder = Path(torch_tbe.__file__).parent
    assert folder.samefile(str(distribution.locate_file("torch_tbe"))), f"imported from {folder}"
    assert torch_tbe.__version__ == distribution.version
    for name in DATA_FILES:
        assert (folder / name).is_file(), f"{name} is missing"


def run_first_example_of_readme() -> None:
    readme = importlib.metadata.metadata("torch-tbe")["Description"]
    exec(re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)[0], {})


def check_training(module, forward=None) -> None:
    """Three steps give the outputs and weights of nn.EmbeddingBag with torch's Adagrad."""
    bag = torch.nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True)
    optimizer = torch.optim.Adagrad(bag.parameters(), lr=0.1, eps=0.1)
    module.split_embedding_weights()[0][:] = bag.weight.detach()
    for _ in range(3):
        batch, gradient = (torch.randint(ROWS, [24]), torch.arange(0, 25, 3)), torch.randn(8, DIM)
        actual, expected = (module if forward is None else forward)(*batch), bag(*batch)
        torch.testing.assert_close(actual, expected)
        optimizer.zero_grad()
        torch.autograd.backward([actual, expected], [gradient, gradient])
        optimizer.step()
    torch.testing.assert_close(module.split_embedding_weights()[0][:], bag.weight.detach())


def check_refusal() -> None:
    module = TableBatchedEmbeddingBags(
        [(ROWS, DIM)], bounds_check_mode=torch_tbe.BoundsCheckMode.FATAL
    )
    message = error_of(lambda: module(torch.tensor([ROWS]), torch.tensor([0, 1])))
    assert "outside the valid range" in message, message


def check_ssd(has_rocksdb: bool) -> None:
    check_training(
        SSDTableBatchedEmbeddingBags([(ROWS, DIM)], backend_type=BackendType.DRAM, **ADAGRAD)
    )
    with tempfile.TemporaryDirectory() as folder:

        def open_tables() -> SSDTableBatchedEmbeddingBags:
            return SSDTableBatchedEmbeddingBags(
                [(ROWS, DIM)], ssd_storage_directory=folder, **ADAGRAD
            )

        if not has_rocksdb:
            assert "built without RocksDB" in error_of(open_tables)
            return
        module = open_tables()
        check_training(module)
        trained = module.split_embedding_weights()[0][:]
        module.close()
        module = open_tables()
        assert torch.equal(module.split_embedding_weights()[0][:], trained)
        module.close()


def error_of(call) -> str:
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def import_seconds() -> float:
    command = [sys.executable, "-W", "ignore", "-c", TIME_THE_IMPORT]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for feature in ("cuda", "rocksdb"):
        parser.add_argument(
            f"--{feature}", action=argparse.BooleanOptionalAction, help="fail unless built so"
        )
    arguments = parser.parse_args()
    info = torch_tbe.build_info()
    built = {"cuda": bool(info["cuda"]), "rocksdb": bool(info["rocksdb"])}
    for feature, is_built in built.items():
        assert getattr(arguments, feature) in (None, is_built), f"{feature} is {is_built}"

    torch.manual_seed(0)
    check_files()
    run_first_example_of_readme()
    check_training(TableBatchedEmbeddingBags([(ROWS, DIM)], **ADAGRAD))
    module = TableBatchedEmbeddingBags([(ROWS, DIM)], **ADAGRAD)
    check_training(module, torch.compile(module, fullgraph=True, backend="aot_eager"))
    check_refusal()
    check_ssd(built["rocksdb"])
    print(f"passed under torch {torch.__version__} (CUDA {torch.version.cuda}), built with {built}")
    print(f"import torch_tbe adds {import_seconds():.3f} s")


if __name__ == "__main__":
    main()
