#!/usr/bin/env bash
# Cross-compiles the layers that need no torch for aarch64, and runs their tests under qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/install_packages.sh cmake ninja-build ccache g++-aarch64-linux-gnu qemu-user googletest
build=$PWD/build/aarch64
cross=(-G Ninja --log-level=WARNING --toolchain "$PWD/cmake/aarch64.cmake"
  -DCMAKE_CXX_COMPILER_LAUNCHER="$(command -v ccache || true)")

cmake -S /usr/src/googletest -B "$build/googletest" "${cross[@]}" -DCMAKE_INSTALL_PREFIX="$build/root"
cmake --build "$build/googletest" --target install >/dev/null

cmake -S . -B "$build/tbe" "${cross[@]}" -DCMAKE_FIND_ROOT_PATH="$build/root" \
  -DTBE_TESTS=ON -DTBE_TORCH=OFF -DTBE_CUDA=OFF -DTBE_ROCKSDB=OFF
cmake --build "$build/tbe"
ctest --test-dir "$build/tbe" --output-on-failure -j 2
