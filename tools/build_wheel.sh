#!/usr/bin/env bash
# Builds an sdist and the manylinux_2_28 wheel into dist/. Needs micromamba on the PATH.
# The toolchain and the build stay in build/wheel, so a second run compiles only what has changed.
set -euo pipefail
cd "$(dirname "$0")/.."

pythons=(3.10 3.11 3.12 3.13 3.14 3.15)
platform=manylinux_2_28_x86_64
work=$PWD/build/wheel
tools=$(realpath .venv)/bin

# environment NAME ARGUMENTS: makes build/wheel/NAME, unless it was made from the same arguments.
environment() {
  local folder=$work/$1 arguments=("${@:2}")
  [[ -f $folder/.arguments && $(<"$folder/.arguments") == "${arguments[*]}" ]] && return
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    "${arguments[@]}"
  echo "${arguments[*]}" >"$folder/.arguments"
}

# GCC 14 is what this RocksDB was built with. CUDA 12 runs on older drivers than CUDA 13 does.
environment toolchain gxx_linux-64=14.4 sysroot_linux-64=2.28 cuda-nvcc=12.9 cuda-cudart-static \
  'rocksdb=11.8.1=*_default' zlib zstd-static patchelf
environment oldest-runtime --no-deps libstdcxx-ng=7.5 libgcc-ng=7.5
interpreters=() tags=()
for python in "${pythons[@]}"; do
  tag=cp${python/./}
  environment "python$python" "python=$python" "python_abi=*=*_$tag"  # not the free-threaded one
  interpreters+=("$work/python$python/bin/python")
  tags+=("$tag")
done

rm -rf dist "$work"/{plain,unpacked,repaired}
build=(build/uv/bin/uv build --no-build-isolation --python "$tools/python")
"${build[@]}" --sdist --out-dir dist
"${build[@]}" --wheel --out-dir "$work/plain" \
  -C build-dir="$work/cmake" \
  -C cmake.toolchain-file="$PWD/cmake/manylinux.cmake" \
  -C cmake.define.TBE_CUDA=ON \
  -C cmake.define.TBE_ROCKSDB=ON \
  -C cmake.define.TBE_PYTHONS="$(IFS=';' && echo "${interpreters[*]}")" \
  -C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache \
  -C cmake.define.CMAKE_CUDA_COMPILER_LAUNCHER=ccache

"$tools/wheel" unpack --dest "$work/unpacked" "$work"/plain/*.whl
cd "$work"/unpacked/*
# The compiler adds its own folder to each library's search path, and users have no such folder.
PATH=$PATH:$work/toolchain/bin
patchelf --set-rpath '$ORIGIN' torch_tbe/lib/*.so
patchelf --set-rpath '$ORIGIN/lib' torch_tbe/_native*.so
# Their code is in the wheel, so their licences must be too.
licenses=$(echo ./*.dist-info)/licenses
for name in rocksdb zstd zlib lz4-c snappy cuda-cudart-static cuda-cccl_linux-64; do
  record=$(echo "$work/toolchain/conda-meta/$name"-[0-9]*.json)
  package=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$record")
  cp -r "$package/info/licenses" "$licenses/$name"
done
cp -r "$tools"/../lib/python*/site-packages/pybind11-*.dist-info/licenses "$licenses/pybind11"
"$tools/wheel" pack --dest-dir "$work/plain" .
cd "$OLDPWD"

# This fails if a library needs more than the platform promises. LibTorch comes with torch.
AUDITWHEEL_LD_LIBRARY_PATH=$work/toolchain/lib \
  "$tools/auditwheel" repair --plat $platform --only-plat --exclude libtorch_cpu.so \
  --wheel-dir "$work/repaired" "$work"/plain/*.whl

tag=$(IFS=. && echo "${tags[*]}")
"$tools/wheel" tags --remove --python-tag "$tag" --abi-tag "$tag" "$work"/repaired/*.whl
mv "$work"/repaired/*.whl dist
ls -l dist
