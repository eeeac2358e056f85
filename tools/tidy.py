"""Runs clang-tidy on one file: ``tidy.py BUILD_DIR FILE``."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

# The C++ examples are a project of their own. Each takes the flags of a file with the same needs.
STAND_INS = {
    "examples/cpp/serve.cpp": "src/serving/tables.cpp",
    "examples/cpp/train.cpp": "test/cpp/torch_test.cpp",
}
ONLY_FOR_GCC = {"-fno-code-hoisting"}  # clang refuses it


def main() -> int:
    build, file = sys.argv[1:]
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    source = str(Path(STAND_INS.get(file, file)).resolve())
    flag_sets = [
        [flag for flag in shlex.split(entry["command"]) if flag not in ONLY_FOR_GCC]
        for entry in commands
        if entry["file"] == source
    ]
    if not flag_sets:
        sys.exit(f"{file} is in no target of {build}")
    clang_tidy = Path(sys.executable).with_name("clang-tidy")
    # A file that is compiled once per instruction set is checked as each.
    return max(
        subprocess.call([clang_tidy, "--quiet", file, "--", *flags[1 : flags.index("-o")]])
        for flags in flag_sets
    )


if __name__ == "__main__":
    sys.exit(main())
