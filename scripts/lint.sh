#!/usr/bin/env bash
# usage: lint.sh [--format]
#
# Runs every linter, and fails if any has a finding. With --format it formats the sources instead.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
mapfile -t cpp < <(find include src tests examples bench -name '*.[ch]pp' -o -name '*.c')

if [ "${1:-}" = --format ]; then
  clang-format-14 -i "${cpp[@]}" && "$PYTHON" -m ruff format
  exit
fi
status=0
clang-format-14 --dry-run --Werror "${cpp[@]}" || status=1
"$PYTHON" -m ruff format --check || status=1
"$PYTHON" -m ruff check || status=1
"$PYTHON" -m mypy || status=1
"$PYTHON" scripts/tidy.py || status=1
exit $status
