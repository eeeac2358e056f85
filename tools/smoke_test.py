"""Checks an installed torch-tbe with only its declared dependencies.

check_dist.sh runs it outside the checkout, beside a copy of examples/recommender.
"""

import importlib.metadata
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import torch_tbe
from recommender.data import LIKED
from recommender.features import Features
from recommender.model import Recommender
from recommender.synthetic import synthetic_ratings
from recommender.training import train
from torch_tbe import OptimType, TableBatchedEmbeddingBags
from torch_tbe import __main__ as report
from torch_tbe.distributed import load_checkpoint, save_checkpoint
from torch_tbe.ssd import SSDTableBatchedEmbeddingBags

ROWS, DIM = 100, 20
ADAGRAD = {"optimizer": OptimType.EXACT_ADAGRAD, "learning_rate": 0.1, "eps": 0.1}
DATA_FILES = ["py.typed", "_native.pyi", "include/tbe/module.h", "lib/cmake/tbe/tbeConfig.cmake"]
COMPILERS = ["cc", "c++", "gcc", "g++", "clang", "nvcc"]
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


def check_store_reopens() -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"ssd_storage_directory": folder, **ADAGRAD}
        module = SSDTableBatchedEmbeddingBags([(ROWS, DIM)], **options)
        check_training(module)
        trained = module.split_embedding_weights()[0][:]
        module.close()
        module = SSDTableBatchedEmbeddingBags([(ROWS, DIM)], **options)
        assert torch.equal(module.split_embedding_weights()[0][:], trained)
        module.close()


def check_serving() -> None:
    tables = torch_tbe.EmbeddingTables([torch_tbe.Table("t", None, DIM)], track_changes=True)
    with tempfile.TemporaryDirectory() as folder:
        served = tables.for_inference("int8", path=f"{folder}/tables")
        tables.load_pretrained("t", rows := torch.rand(ROWS, DIM), ids := torch.arange(ROWS) << 50)
        tables.save_changes(f"{folder}/changes", served.version, "int8")
        served.apply_changes(f"{folder}/changes")
    torch.testing.assert_close(served({"t": ids})["t"], rows, rtol=0, atol=0.51 / 255)


def make_recommender(features: Features, directory: str | None) -> Recommender:
    """The example's model. With a directory, its tables lie there, and start at the same rows."""
    torch.manual_seed(0)
    model = Recommender(torch_tbe, features.table_rows, torch.device("cpu"))
    if directory:
        in_memory = model.embeddings
        first_rows = in_memory.split_embedding_weights()
        group = in_memory.fused_optimizer.param_groups[0]
        model.embeddings = SSDTableBatchedEmbeddingBags(
            [tuple(rows.shape) for rows in first_rows],
            feature_table_map=in_memory.feature_table_map,
            pooling_mode=torch_tbe.PoolingMode.MEAN,
            optimizer=OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=group["lr"],
            eps=group["eps"],
            ssd_storage_directory=directory,
        )
        for view, rows in zip(model.embeddings.split_embedding_weights(), first_rows, strict=True):
            view[:] = rows
    return model


def train_example(on_ssd: bool) -> torch.Tensor:
    """Trains the recommender, and returns the scores of a new model that loads its checkpoint."""
    torch.manual_seed(0)
    ratings = synthetic_ratings()
    held_out, training = torch.randperm(len(ratings)).tensor_split([5000])
    features, liked = Features(ratings, training), (ratings.stars >= LIKED).float()
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    with tempfile.TemporaryDirectory() as folder:
        model, resumed = (make_recommender(features, on_ssd and f"{folder}/{n}") for n in "ab")
        torch.manual_seed(0)  # the same order of samples, though a store has drawn a seed
        train(model, features, training, ratings.stars[training], epochs=2, show_progress=False)
        save_checkpoint({"model": model}, f"{folder}/checkpoint")
        load_checkpoint({"model": resumed}, f"{folder}/checkpoint")
        with torch.no_grad():
            scores, expected = (each(*features.batch(held_out)) for each in (resumed, model))
        for each in (model, resumed) if on_ssd else ():
            each.embeddings.close()
    assert torch.equal(scores, expected)
    learned = loss(scores, liked[held_out])
    guessed = loss(liked.mean().logit().expand(len(held_out)), liked[held_out])
    print(f"example, {'on SSD' if on_ssd else 'in memory'}: loss {learned:.4f}, from {guessed:.4f}")
    assert learned < 0.9 * guessed
    return scores


def describe_system() -> str:
    """The libraries that this process has really loaded."""
    loaded = set(re.findall(r"/\S+\.so\S*", Path("/proc/self/maps").read_text()))
    names = sorted(Path(path).name for path in loaded)
    found = [name for name in names if name.startswith(("libstdc++", "librocksdb"))]
    return ", ".join([os.confstr("CS_GNU_LIBC_VERSION"), *found])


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
    assert not any(map(shutil.which, COMPILERS)), "a compiler is on the PATH"
    assert report.main() == 0
    check_files()
    run_first_example_of_readme()
    check_training(TableBatchedEmbeddingBags([(ROWS, DIM)], **ADAGRAD))
    module = TableBatchedEmbeddingBags([(ROWS, DIM)], **ADAGRAD)
    check_training(module, torch.compile(module, fullgraph=True, backend="aot_eager"))
    check_refusal()
    check_store_reopens()
    check_serving()
    assert torch.equal(train_example(on_ssd=False), train_example(on_ssd=True))
    print(f"import torch_tbe adds {import_seconds():.3f} s")
    print(
        f"PASSED: Python {sys.version.split()[0]}, torch {torch.__version__}, {describe_system()}"
    )


if __name__ == "__main__":
    main()
