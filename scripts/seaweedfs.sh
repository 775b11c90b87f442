#!/usr/bin/env bash
# usage: seaweedfs.sh
#
# Prints a folder that holds weed, the program of SeaweedFS. If the PATH has none, it is installed from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/build/seaweedfs
program=$(command -v weed || echo "$prefix/bin/weed")

if [ ! -x "$program" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "seaweedfs.sh: this needs micromamba to install SeaweedFS, or SeaweedFS's weed on the PATH." >&2
    exit 1
  fi
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge 'seaweedfs>=4.18' >&2
fi
dirname "$program"
