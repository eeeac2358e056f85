#!/usr/bin/env bash
# Installs what development needs: missing Debian packages, and the virtual environment .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ cmake ninja-build ccache libgtest-dev libgmock-dev libbenchmark-dev libboost-context-dev
  librocksdb-dev)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv python3-dev)
if command -v apt-get >/dev/null; then
  missing=()
  for package in "${packages[@]}"; do
    dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  if ((${#missing[@]})); then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
  fi
else
  echo "No apt-get here: please install your system's equivalents of ${packages[*]}" >&2
fi

if [[ ! -x build/uv/bin/uv ]]; then
  python3 -m venv build/uv
  build/uv/bin/pip install --quiet uv
fi
[[ -x .venv/bin/python ]] || build/uv/bin/uv venv --system-certs --python 3.11 .venv
build/uv/bin/uv pip install --system-certs --quiet --python .venv -r requirements-dev.txt
build/uv/bin/uv pip install --system-certs --quiet --python .venv --no-deps -r requirements-no-deps.txt

# `import torch_tbe` finds the development build.
site_packages=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$PWD/build/dev/package" >"$site_packages/torch_tbe_dev.pth"
