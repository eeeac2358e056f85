#!/usr/bin/env bash
# Builds examples/cpp against a finished build and against an installed copy of it, and compares
# each with Python.
set -euo pipefail

if [[ $# -ne 1 || ! -f $1/CMakeCache.txt ]]; then
  echo "usage: $0 BUILD_DIR, a CMake build of this project" >&2
  exit 2
fi
build=$(realpath "$1")
work=$build/cpp_example
python=${PYTHON:-.venv/bin/python}
cd "$(dirname "$0")/.."
export PYTHONPATH=$build/package${PYTHONPATH:+:$PYTHONPATH}

# build_example NAME PREFIX
build_example() {
  cmake -S examples/cpp -B "$work/$1" -G Ninja --log-level=WARNING \
    -DCMAKE_PREFIX_PATH="$2" -DCMAKE_CXX_FLAGS="-Wall -Wextra" \
    -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  cmake --build "$work/$1"
}

cmake --install "$build" --prefix "$work/install" >/dev/null
build_example from_install "$work/install" &
build_example from_build "$("$python" -c 'import torch_tbe; print(torch_tbe.__path__[0])')"
wait $!

for name in from_build from_install; do
  TBE_CPP_EXAMPLE=$work/$name/train \
    "$python" -m pytest -q -m cpp_example test/python/tooling/test_cpp_{example,serving}.py
done
