#!/usr/bin/env bash
# Installs a wheel, an sdist or a git URL outside the checkout, and runs the smoke test on it.
set -euo pipefail

if [[ $# -lt 2 ]]; then
  echo "usage: $0 PACKAGE TORCH_REQUIREMENT [FLAGS OF smoke_test.py]" >&2
  exit 2
fi
root=$(realpath "$(dirname "$0")/..")
package=$1
[[ ! -e $package ]] || package=$(realpath "$package")
uv=${UV:-$root/build/uv/bin/uv}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

unset PYTHONPATH PYTHONDONTWRITEBYTECODE  # the import is timed with its bytecode cached
"$uv" venv --quiet --python "${PYTHON:-$root/.venv/bin/python}" venv
"$uv" pip install --quiet --system-certs --python venv "$package" "$2"
venv/bin/python "$root/tools/smoke_test.py" "${@:3}"
