"""Pins what programs may rely on: the names that the manual shows, and their help.

A line of public_api.txt may be added, or grow by arguments with defaults; none may go. Run as a
script, this file prints the present lines.
"""

import doctest
import enum
import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import torch_tbe
from support.lockstep import run_python
from support.paths import PAGES
from torch_tbe import TableBatchedEmbeddingBags

PINNED = Path(__file__).with_name("public_api.txt")
MADE_ONLY_BY_THE_LIBRARY = ("PendingEmbeddings", "RowsView", "ServedTables", "ShardingPlan")
MANUAL = "\n".join(page.read_text() for page in PAGES if page.name != "architecture.md")
SHOWN = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", MANUAL))))
# Torch documents these, except what a module's forward takes. embedding_bags only resolves keys.
NOT_OURS = {*dir(torch.nn.Module), *dir(torch.optim.Optimizer), "embedding_bags"} - {"forward"}


def public_packages():
    below = [each.name for each in pkgutil.iter_modules(torch_tbe.__path__)]
    names = [f"torch_tbe.{name}" for name in below if not name.startswith("_") and name != "lib"]
    return [torch_tbe, *map(importlib.import_module, names)]


def signature(function):
    """Names, order, kinds and defaults; annotations may change."""
    own = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in own.parameters.values() if p.name != "self"]
    return str(own.replace(parameters=bare, return_annotation=own.empty))


def public_names():
    for package in public_packages():
        for short in package.__all__:
            if not inspect.ismodule(value := getattr(package, short)):
                yield f"{package.__name__}.{short}", value


def shown_members(cls):
    """The methods and properties that the manual names."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("torch_tbe")]
    for name in sorted({name for each in ours for name in vars(each)} & SHOWN - NOT_OURS):
        found = inspect.getattr_static(cls, name)
        if name[0] != "_" and isinstance(found, property | functools.cached_property):
            yield name, found
        elif (
            name[0] != "_" and inspect.isroutine(found) and name not in getattr(cls, "_fields", ())
        ):
            yield name, getattr(cls, name)


def is_shown(member):
    return member.name.removeprefix("V2_") in SHOWN  # the manual names those modes as one


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in value if is_shown(each))
    else:
        yield name + ("" if value.__name__ in MADE_ONLY_BY_THE_LIBRARY else signature(value))
    for member, found in shown_members(value):
        yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def present_lines():
    for name, value in public_names():
        is_alias = not name.endswith(f".{value.__name__}")
        yield from [f"{name} = {value.__name__}"] if is_alias else describe(name, value)
    buffers = dict(TableBatchedEmbeddingBags([(1, 1)]).named_buffers())
    yield f"buffers of TableBatchedEmbeddingBags: {' '.join(sorted(buffers.keys() & SHOWN))}"
    yield f"keys of build_info(): {' '.join(sorted(torch_tbe.build_info()))}"
    ops = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tbe::"))
    yield from (str(getattr(torch.ops.tbe, op.removeprefix("tbe::")).default._schema) for op in ops)


def test_names_signatures_and_schemas_are_as_pinned():
    assert list(present_lines()) == PINNED.read_text().splitlines()


EACH_NAME = pytest.mark.parametrize(
    "value", dict(public_names()).values(), ids=dict(public_names())
)


def test_the_manual_shows_every_name():
    assert {name.rpartition(".")[2] for name, _ in public_names()} <= SHOWN


def unexplained_arguments(function):
    _, _, explained = (function.__doc__ or "").partition("Args:")
    names = set(inspect.signature(function).parameters) - {"self"}
    return names - set(re.findall(r"\w+", re.split(r"Shape:|Example:", explained)[0]))


@EACH_NAME
def test_help_explains_every_argument(value):
    is_enum = inspect.isclass(value) and issubclass(value, enum.Enum)
    if not is_enum and value.__name__ not in MADE_ONLY_BY_THE_LIBRARY:
        assert unexplained_arguments(value) == set()
    for name, member in shown_members(value) if inspect.isclass(value) else []:
        assert member.__doc__, name
        assert not callable(member) or unexplained_arguments(member) == set(), name
    assert "Shape:" in value.__doc__ or not hasattr(value, "forward")


@EACH_NAME
def test_the_example_in_the_help_runs(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(value.__doc__, {}, value.__name__, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner().run(example, out=report.append)
    assert (failed, attempted > 0) == (0, True), "".join(report)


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
