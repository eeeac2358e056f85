"""Our libraries share a process with torch's and FBGEMM's, so no symbol may be in both."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

import torch_tbe

FOLDER = Path(torch_tbe.__file__).parent
NOT_SHIPPED = ("libtbe_emulated.so", "libtbe_memory_limits.so")
OURS = [
    path
    for path in [*FOLDER.glob("_native*.so"), *FOLDER.glob("lib/*.so")]
    if path.name not in NOT_SHIPPED
]
# A wheel has these too: the compression libraries that RocksDB refers to.
BUNDLED = list(FOLDER.parent.glob("torch_tbe.libs/*"))
MADE_BY_THE_LINKER = {"_init", "_fini", "_edata", "_end", "__bss_start"}


def exported(libraries, *flags):
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", *flags, *libraries]
    lines = subprocess.check_output(command, text=True).splitlines()
    return {line.partition("@")[0] for line in lines} - MADE_BY_THE_LINKER


@pytest.mark.parametrize("library", OURS, ids=lambda path: path.name)
def test_a_library_exports_only_our_names(library):
    names = exported([library], "--demangle")
    ours = re.compile(r"((typeinfo|typeinfo name|vtable) for )?tbe::|tbe_|PyInit__native$")
    assert names
    assert {name for name in names if not ours.match(name)} == set()


@pytest.mark.parametrize("package", ["torch", "fbgemm_gpu"])
def test_no_symbol_is_also_exported_by(package):
    folder = Path(importlib.util.find_spec(package).origin).parent
    ours, theirs = exported(OURS + BUNDLED), exported(folder.rglob("*.so*"))
    assert "PyInit__native" in ours
    assert len(theirs) > 1000
    assert ours & theirs == set()
