#!/usr/bin/env bash
# Installs what development needs: missing Debian packages, and the virtual environment .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(g++ cmake ninja-build ccache libgtest-dev libgmock-dev libbenchmark-dev libboost-context-dev
  librocksdb-dev)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv python3-dev)
tools/install_packages.sh "${packages[@]}"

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
