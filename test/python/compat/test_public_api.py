"""Pins what programs may rely on. A line of public_api.txt may be added, or grow by arguments
with defaults; none may go. Run as a script, this file prints the present lines.
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

import torch_tbe
from support.lockstep import run_python
from support.stored import make_stored
from torch_tbe import TableBatchedEmbeddingBags

PINNED = Path(__file__).with_name("public_api.txt")
MADE_ONLY_BY_THE_LIBRARY = ("RowsView", "ShardingPlan")


def public_packages():
    below = [each.name for each in pkgutil.iter_modules(torch_tbe.__path__)]
    names = [f"torch_tbe.{name}" for name in below if not name.startswith("_") and name != "lib"]
    return [torch_tbe, *map(importlib.import_module, names)]


def signature(function):
    """Names, order, kinds and defaults; annotations may change."""
    own = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"]
    return str(own.replace(parameters=bare, return_annotation=own.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    else:
        yield name + ("" if value.__name__ in MADE_ONLY_BY_THE_LIBRARY else signature(value))
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("torch_tbe")]
    fields = getattr(value, "_fields", ())
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    for member in sorted({m for cls in ours for m in vars(cls) if m[0] != "_"} - set(fields)):
        found = inspect.getattr_static(value, member)
        if isinstance(found, property | functools.cached_property):
            yield f"{name}.{member}"
        elif inspect.isroutine(found):
            yield f"{name}.{member}{signature(getattr(value, member))}"


def present_lines():
    for package in public_packages():
        for short in package.__all__:
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            if not inspect.ismodule(value):
                is_alias = value.__name__ != short
                yield from [f"{name} = {value.__name__}"] if is_alias else describe(name, value)
    for module in TableBatchedEmbeddingBags([(1, 1)]), make_stored():
        names = [*vars(module), *module._non_persistent_buffers_set]
        attributes = sorted(name for name in names if name[0] != "_")
        yield f"attributes of {type(module).__name__}: {' '.join(attributes)}"
    yield f"keys of build_info(): {' '.join(sorted(torch_tbe.build_info()))}"
    ops = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tbe::"))
    yield from (str(getattr(torch.ops.tbe, op.removeprefix("tbe::")).default._schema) for op in ops)


def test_names_signatures_and_schemas_are_as_pinned():
    assert list(present_lines()) == PINNED.read_text().splitlines()


def test_all_lists_every_public_name():
    for package in public_packages():
        public = {
            n
            for n, v in vars(package).items()
            if n[0] != "_" and getattr(v, "__module__", "").startswith("torch_tbe")
        }
        assert public <= set(package.__all__), package.__name__


def test_every_package_is_an_attribute_after_a_bare_import():
    program = "import torch_tbe as t; t.ssd.RowsView, t.distributed.Table, t.optim, t.torchrec"
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr
    assert not hasattr(torch_tbe, "nothing")


@pytest.mark.parametrize("name", ["embedding_specs", "feature_table_map", "table_names", "total_D"])
def test_what_lookups_would_not_follow_cannot_be_assigned(name):
    module = TableBatchedEmbeddingBags([(1, 1)])
    with pytest.raises(AttributeError, match=name):
        setattr(module, name, getattr(module, name))


def test_the_package_is_typed():
    assert (Path(torch_tbe.__file__).parent / "py.typed").exists()


if __name__ == "__main__":
    print(*present_lines(), sep="\n")
