#!/usr/bin/env bash
# usage: build.sh PRESET [TARGET...]
#
# Configures and builds build/PRESET, after setup.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
. build/env.sh
preset=$1
shift

# A compiler that reads LibTorch's headers takes up to 2 GiB.
fit=$(awk '/^MemAvailable/ { print int($2 / 2097152) }' /proc/meminfo)
cores=$(env -u OMP_NUM_THREADS nproc)
jobs=${JOBS:-$((fit < 1 ? 1 : fit < cores ? fit : cores))}

cmake --preset "$preset" -DPython_EXECUTABLE="$PYTHON" --log-level=WARNING --no-warn-unused-cli >/dev/null
cmake --build "build/$preset" --parallel "$jobs" --target "${@:-all}"
