#!/usr/bin/env bash
# Checks a distribution as a stranger gets it: in a new environment outside the checkout, with only
# its declared dependencies, and with no compiler on the PATH. Run `make dist` first.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: $0 wheel PYTHON TORCH   the smoke test, on the oldest system libraries: wheel 3.10 'torch==2.11.*'
       $0 cpp PYTHON TORCH     the manual's recipe for C++, from the wheel
       $0 git                  the smoke test, after a build of this checkout's HEAD from its URL
       $0 pytest ARGUMENTS     the checkout's tests, with the wheel in place of the development build
END
  exit 2
}

root=$(realpath "$(dirname "$0")/..")
made=$root/build/wheel
uv=$root/build/uv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

# install INTERPRETER REQUIREMENTS
install() {
  "$uv" venv --quiet --python "$1" venv
  "$uv" pip install --quiet --system-certs --python venv "${@:2}"
}

# smoke_test [LOADER AND ITS FLAGS]
smoke_test() {
  cp -r "$root/tools/smoke_test.py" "$root/examples/recommender" .
  env -i HOME="$work" PATH="$work/venv/bin" "$@" "$work/venv/bin/python" smoke_test.py
}

case ${1:-}:$# in
  wheel:3)
    install "$made/python$2/bin/python" "$root"/dist/*.whl "$3"
    # The loader of glibc 2.28 stands in for an old system. It sees that glibc, the C++ runtime of
    # GCC 7 and zlib, but none of this machine's libraries, and so no RocksDB.
    glibc=$made/toolchain/x86_64-conda-linux-gnu/sysroot/lib64
    mkdir system
    ln -s "$made"/oldest-runtime/lib/{libstdc++.so.6,libgcc_s.so.1} "$made/toolchain/lib/libz.so.1" system
    smoke_test "$glibc/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$work/system:$glibc"
    ;;
  cpp:3)
    install "$made/python$2/bin/python" "$root"/dist/*.whl "$3"
    cmake -S "$root/examples/cpp" -B example --log-level=WARNING \
      -DCMAKE_PREFIX_PATH="$(venv/bin/python -c 'import torch_tbe; print(torch_tbe.__path__[0])')"
    cmake --build example
    example/train
    ;;
  git:1)
    # The CUDA kernels would take most of the time, and the wheel has just built them.
    CMAKE_ARGS=-DTBE_CUDA=OFF install "$root/.venv/bin/python" \
      "git+file://$root@$(git -C "$root" rev-parse HEAD)"
    smoke_test
    ;;
  pytest:*)
    "$uv" pip install --quiet --no-deps --python "$root/.venv" --target wheel "$root"/dist/*.whl
    cd "$root"
    PYTHONPATH=$work/wheel OMP_WAIT_POLICY=passive GLOO_SOCKET_IFNAME=lo .venv/bin/python -m pytest "${@:2}"
    ;;
  *) usage ;;
esac
