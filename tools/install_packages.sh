#!/usr/bin/env bash
# Installs those of the given Debian packages that are missing.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "No apt-get here: please install your system's equivalents of $*" >&2
  exit 0
fi
missing=()
for package in "$@"; do
  dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done
if ((${#missing[@]})); then
  as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
fi
