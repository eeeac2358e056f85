"""Runs the Python blocks of every Markdown page, those of one page in one namespace."""

import pytest

from support.paths import BLOCK, PAGES

WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text())]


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
