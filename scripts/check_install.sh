#!/usr/bin/env bash
# usage: [PYTHON=...] check_install.sh [wheel] [sdist] [git] [cmake] [comm]
#
# Installs the last commit in each way that users can, outside the checkout, and trains with the result. Every way
# gets a fresh virtual environment that holds only links to the torch of $PYTHON and to what that torch requires.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
python=$(command -v "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$root/tests/install" samples
unset PYTHONPATH SHOAL_TORCH_DIR
# With the development build's depth of folders and its flags, ccache has already seen most of the work.
export SKBUILD_BUILD_DIR=build/wheel SKBUILD_CMAKE_DEFINE=SHOAL_WARNINGS_AS_ERRORS=ON
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1

new_environment() {
  "$python" -m venv "$1"
  "$python" samples/link_torch.py "$("$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")"
}

# Runs a command that gets a copy of the sources, and removes the copy so that nothing installed can lean on it.
from_sources() {
  git clone -q "$root" sources
  "$@"
  rm -rf sources
}

train_from_python() {
  "$1/bin/shoal" run -n 2 "$1/bin/python" samples/train.py "$1.checkpoint"
  "$1/bin/shoal" checkpoint verify "$1.checkpoint"
}

build_project() {
  cmake -S "samples/$1" -B "$1" -DCMAKE_PREFIX_PATH="$2" --log-level=WARNING >/dev/null
  cmake --build "$1" >/dev/null
}

install_wheel() {
  [ ! -d wheel ] || return 0
  new_environment wheel
  from_sources wheel/bin/pip wheel --no-deps --wheel-dir wheels ./sources
  wheel/bin/pip install wheels/*.whl
}

check_wheel() {
  install_wheel
  train_from_python wheel
}

check_sdist() {
  "$python" -m venv packer
  packer/bin/pip install build
  from_sources packer/bin/python -m build --sdist --outdir archives sources >/dev/null 2>&1
  new_environment sdist
  sdist/bin/pip install --no-cache-dir archives/*.tar.gz
  train_from_python sdist
}

check_git() {
  new_environment git
  from_sources git/bin/pip install --no-cache-dir "git+file://$work/sources"
  train_from_python git
}

check_cmake() {
  install_wheel
  build_project with_torch "$(echo "$work"/wheel/lib/python3.*[0-9][0-9]/site-packages/shoal)"
  wheel/bin/shoal run -n 2 with_torch/train
}

install_comm() {
  (cd sources && cmake --preset comm -DSHOAL_BUILD_TESTS=OFF -DSHOAL_WARNINGS_AS_ERRORS=ON && cmake --build build/comm)
  cmake --install sources/build/comm --prefix comm
}

check_comm() {
  from_sources install_comm >/dev/null
  build_project comm_only "$work/comm"
  if ldd comm_only/all_reduce | grep -E 'libtorch|libc10|not found'; then return 1; fi
  comm_only/all_reduce meeting 1 2 &
  comm_only/all_reduce meeting 0 2
  wait $!
}

[ $# -gt 0 ] || set -- wheel sdist git cmake comm
for way in "$@"; do
  echo "== $way"
  "check_$way"
done
echo "Passed with torch $("$python" -c "import importlib.metadata as m; print(m.version('torch'))"): $*"
