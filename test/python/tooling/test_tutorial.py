"""Follows the tutorial as a reader does: saves its files, and runs its code and its commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.paths import TUTORIAL

FENCE = re.compile(r"^```(\w+) ?(.*)\n((?s:.*?))^```", re.MULTILINE)


def test_every_block_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    text, namespace, printed = TUTORIAL.read_text(), {"__name__": "__main__"}, ""
    for block in FENCE.finditer(text):
        language, file, code = block.groups()
        if file:
            Path(file).write_text(code)
        elif language == "sh":
            printed += subprocess.check_output(["bash", "-ec", code], text=True, timeout=300)
        else:
            assert language == "python"
            # Blank lines in front make a traceback point into the page.
            source = "\n" * text.count("\n", 0, block.start(3)) + code
            exec(compile(source, TUTORIAL, "exec"), namespace)

    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.95
    assert re.search(r"(?m)^1 ", printed), "the plan has a line for the second rank"
