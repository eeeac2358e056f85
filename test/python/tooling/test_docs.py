"""Runs the Python blocks of every Markdown page, those of one page in one namespace."""

import re

import pytest
import torch

from support.paths import BLOCK, PAGES, ROOT, TUTORIAL

# The tutorial also has files and commands, and a test of its own.
WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text()) and page != TUTORIAL]


def test_the_pages_are_found():
    assert {"README.md", "python.md"} <= {page.name for page in WITH_EXAMPLES}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point into the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), namespace)


def test_the_port_is_three_lines_and_trains_to_the_same_weights():
    (diff,) = re.findall(r"(?ms)^```diff\n(.*?)^```", (ROOT / "docs/tables.md").read_text())
    lines, models = diff.splitlines(), []
    for left_out in "+", "-":
        assert sum(line.startswith(left_out) for line in lines) == 3
        torch.manual_seed(0)
        program = "\n".join(line[1:] for line in lines if not line.startswith(left_out))
        exec(program, namespace := {})
        models.append(namespace["model"])
    before, after = models
    ported = torch.nn.ModuleDict(after.tables.to_modules())
    torch.testing.assert_close(ported.state_dict(), before.tables.state_dict())
    torch.testing.assert_close(after.top.state_dict(), before.top.state_dict())
