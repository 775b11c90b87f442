#!/usr/bin/env bash
# Builds Shoal with NCCL and runs the tests that need a GPU. It needs no network after `make sources`.
# PYTHON names the interpreter whose torch to use. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$(command -v "${PYTHON:-python3}")
build=build/gpu

reason=$("$python" - <<'PY'
try:
    import torch
except ImportError:
    print("this Python has no torch")
else:
    if torch.version.cuda is None:
        print(f"torch {torch.__version__} was built without CUDA")
    elif not torch.cuda.is_available():
        print(f"torch {torch.__version__} finds no CUDA device")
PY
)
if [[ -n $reason ]]; then
  echo "SKIPPED the GPU tests: $reason."
  exit 0
fi

cmake -S . -B "$build" -G Ninja -DPython_EXECUTABLE="$python" \
  -DSHOAL_WITH_NCCL=ON -DSHOAL_BUILD_PYTHON=ON -DSHOAL_BUILD_TESTS=ON
cmake --build "$build" --target gpu_tests shoal_python -- -k 0

export PYTHONPATH=$PWD/$build/python:$PWD/tests/python${PYTHONPATH:+:$PYTHONPATH}
export OMP_NUM_THREADS=1

# One failure must not hide the other results.
status=0
"$build/bin/gpu_tests" || status=1
"$python" -m pytest tests/gpu "$@" || status=1
"$python" tests/gpu/beside_fsdp2.py || status=1
exit $status
