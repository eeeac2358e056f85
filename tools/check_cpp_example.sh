#!/usr/bin/env bash
# Installs a finished build, builds examples/cpp against that copy, and compares it with Python.
set -euo pipefail

if [[ $# -ne 1 || ! -f $1/CMakeCache.txt ]]; then
  echo "usage: $0 BUILD_DIR, a CMake build of this project" >&2
  exit 2
fi
build=$(realpath "$1")
work=$build/cpp_example
cd "$(dirname "$0")/.."

cmake --install "$build" --prefix "$work/install" >/dev/null
cmake -S examples/cpp -B "$work/build" -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$work/install/torch_tbe" -DCMAKE_CXX_FLAGS="-Wall -Wextra" \
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
cmake --build "$work/build"

TBE_CPP_EXAMPLE=$work/build/train PYTHONPATH=$build/package${PYTHONPATH:+:$PYTHONPATH} \
  "${PYTHON:-.venv/bin/python}" -m pytest -q -m cpp_example test/python/tooling/test_cpp_example.py
