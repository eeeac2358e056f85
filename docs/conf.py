"""Sphinx's settings for `make docs`.

The pages are plain Markdown, which must also read well in the repository. So what only the site
has is appended here as a page is read: the table of contents, the docstrings and the charts.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

import torch_tbe

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "bench"))

from tbe_bench import charts  # noqa: E402

project = "torch-tbe"
release = torch_tbe.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The source folder is the repository, so that links to the README and the examples resolve.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build", "dist"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_custom_sections = ["Shape"]

html_theme = "furo"
html_title = f"torch-tbe {release}"
html_extra_path = ["index.html"]
html_show_copyright = False


def table_of_contents(index: str) -> str:
    """The pages that the index links to, in its order."""
    entries = re.findall(r"\[(.+?)\]\((.+?)\.md\)", index)
    lines = [f"{title[0].upper()}{title[1:]} <{page}>" for title, page in entries]
    return "\n".join(["```{toctree}", ":hidden:", *lines, "```"])


def public_names() -> dict[str, dict[str, list[str]]]:
    """Each package's names with their members, from the list that a test keeps current."""
    pinned = (ROOT / "test/python/compat/public_api.txt").read_text()
    packages: dict[str, dict[str, list[str]]] = {}
    # A package is in lower case, and what has members is a class.
    for package, name, member in re.findall(
        r"(?m)^(torch_tbe(?:\.[a-z]+)?)\.(\w+)\.?(\w*)", pinned
    ):
        packages.setdefault(package, {}).setdefault(name, []).extend([member] if member else [])
    return packages


def api_reference() -> str:
    blocks, documented = [], {}
    for package, names in public_names().items():
        blocks.append(f"## {package}")
        values = {name: getattr(importlib.import_module(package), name) for name in names}
        documented |= {
            value: f"{package}.{name}"
            for name, value in values.items()
            if name == value.__name__ and value not in documented
        }
        for name, value in values.items():
            if documented[value] != f"{package}.{name}":
                text = f".. py:class:: {package}.{name}\n\n"
                text += f"   Another name for :obj:`{documented[value]}`."
            elif inspect.isclass(value):
                text = f".. autoclass:: {package}.{name}"
                if names[name]:
                    text += f"\n   :members: {', '.join(names[name])}\n   :undoc-members:"
            else:
                text = f".. autofunction:: {package}.{name}"
            blocks.append(f"```{{eval-rst}}\n{text}\n```")
    return "\n\n".join(blocks)


def drawn_charts() -> str:
    folder = ROOT / "build/charts"
    return "\n\n".join(
        f"## {title}\n\n![{title}](../build/charts/{image.name})"
        for title, image in charts.draw_all(ROOT / "bench/results", folder)
    )


def append_to_page(app: Sphinx, page: str, source: list[str]) -> None:
    additions = {
        "docs/index": lambda: table_of_contents(source[0]),
        "docs/api": api_reference,
        "docs/charts": drawn_charts,
    }
    if page in additions:
        source[0] += f"\n{additions[page]()}\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_to_page)
