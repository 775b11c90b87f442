#!/usr/bin/env bash
# usage: oldest.sh
#
# Installs the oldest supported releases of transformers, PEFT and Accelerate into a folder, after setup.sh, and prints
# it. On the PYTHONPATH they hide the newer ones.
set -euo pipefail
cd "$(dirname "$0")/.."
. build/env.sh
read -r transformers others < <("$PYTHON" -c "
import runpy
supported = runpy.run_path('python/shoal/checkpoint/_hugging_face/_versions.py')['SUPPORTED']
print(*(f'{name}=={major}.{minor}.0' for name, ((major, minor), _) in supported.items()))")
folder=$PWD/build/oldest/$(echo "$transformers $others" | tr -s ' =' -)

if [ ! -e "$folder/complete" ]; then
  install=("$PYTHON" -m pip install --disable-pip-version-check --upgrade --target "$folder")
  "${install[@]}" "$transformers" >&2
  # Newer releases depend on `kernels`. This one does not, and fails on the version that they bring.
  echo 'import sys; sys.modules["kernels"] = None' >"$folder/sitecustomize.py"
  # These would bring another torch than the one that Shoal was compiled against.
  # shellcheck disable=SC2086
  "${install[@]}" --no-deps $others >&2
  touch "$folder/complete"
fi
echo "$folder"
