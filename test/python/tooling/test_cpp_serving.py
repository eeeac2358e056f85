"""C++ reads what Python saved. tools/check_cpp_example.sh builds the example and runs these."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from support.serving import DTYPES, batch_of, train, trainer
from torch_tbe import PoolingMode, pack_bags
from torch_tbe.ssd import BackendType, SSDTableBatchedEmbeddingBags

pytestmark = pytest.mark.cpp_example


def program():
    return Path(os.environ["TBE_CPP_EXAMPLE"]).with_name("serve")


def serve(path, feature, bags):
    command = [program(), path, feature, *(" ".join(map(str, bag)) for bag in bags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if result.returncode != 0:
        raise ValueError(result.stderr)
    return torch.tensor([list(map(float, line.split())) for line in result.stdout.splitlines()])


def test_it_links_neither_libtorch_nor_python():
    names = [
        line.split()[0]
        for line in subprocess.check_output(["ldd", program()], text=True).splitlines()
    ]
    assert "libtbe_kernels.so" in names
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libpython"))]


@pytest.mark.parametrize("dtype", DTYPES)
def test_named_features_give_the_same_bits(dtype, tmp_path):
    served = train(trainer(), range(3)).for_inference(dtype, path=tmp_path / "tables")
    for name, rows in served(batch_of(2)).items():
        bags = batch_of(2)[name].view(6, -1).tolist()
        assert torch.equal(serve(tmp_path / "tables", name, bags), rows.flatten(0, -2))


def test_features_without_names_go_by_position(tmp_path):
    options = {"backend_type": BackendType.DRAM, "pooling_mode": PoolingMode.MEAN}
    module = SSDTableBatchedEmbeddingBags([(None, 4), (100, 9)], **options)
    module(*pack_bags([[-5], [7]])).sum().backward()
    served = module.for_inference("int4", path=tmp_path / "tables")
    expected = served(torch.tensor([-5, 6, 7, 8, -1]), torch.tensor([0, 2, 5]))
    found = [
        serve(tmp_path / "tables", "0", [[-5, 6]]),
        serve(tmp_path / "tables", "1", [[7, 8, -1]]),
    ]
    assert torch.equal(torch.cat(found, 1), expected)


def test_errors_name_their_cause(tmp_path):
    tables, path = trainer(), tmp_path / "tables"
    tables.for_inference(path=path)
    tables.save_changes(tmp_path / "changes", 0)
    (tmp_path / "short").write_bytes(path.read_bytes()[:-8])
    (tmp_path / "empty").touch()
    for arguments, message in [
        ((path, "usr", [[1]]), "no feature is named 'usr'"),
        ((path, "liked", [[1], [200]]), "feature 'liked' of table 'item': index 200 at position 1"),
        ((tmp_path / "changes", "user", []), "changes: the file holds changes"),
        ((tmp_path / "short", "user", []), "short: the file is cut short"),
        ((tmp_path / "empty", "user", []), "empty: the file holds no served tables"),
        ((tmp_path / "missing", "user", []), "No such file.*missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            serve(*arguments)
