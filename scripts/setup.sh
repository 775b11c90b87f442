#!/usr/bin/env bash
# usage: setup.sh build|llama|test|lint|bench|launchers|verbs
#
# Installs, or names, what the goal needs, and writes build/env.sh, which sets PYTHON and PATH for it.
# The active Python ($PYTHON, or python3) is never changed: what it lacks goes into a virtual environment ($VENV).
set -euo pipefail
cd "$(dirname "$0")/.."
goal=$1
python=${PYTHON:-python3}
venv=$(realpath -ms "${VENV:-.venv}")

fail() { echo "setup: $*" >&2; exit 1; }
has_program() { command -v "$1" >/dev/null; }
has_header() { has_program c++ && echo "#if !__has_include(<$1>)
#error
#endif" | c++ -E -x c++ - >/dev/null 2>&1; }
python_says() { "$python" -c "import importlib.util, os, site, sys, sysconfig; $1" 2>/dev/null; }
has_module() { python_says "sys.exit(importlib.util.find_spec('$1') is None)"; }
only_builds_programs() { [ "$goal" = build ] || [ "$goal" = llama ]; }
has_recent_cmake() { has_program cmake && printf 'cmake version 3.25\n%s\n' "$(cmake --version | head -n 1)" | sort -CV; }

install_system_packages() {
  local required=() optional=()
  has_program c++ || required+=(g++)
  if has_program "$python"; then
    has_module ensurepip || has_module torch || required+=(python3-venv)
    only_builds_programs || python_says "sys.exit(not os.path.exists(sysconfig.get_path('include') + '/Python.h'))" ||
      required+=(python3-dev)
  else
    [ -z "${PYTHON:-}" ] || fail "PYTHON is $PYTHON, which is not a program."
    required+=(python3 python3-venv python3-dev)
  fi
  has_program ccache || optional+=(ccache)
  has_header CLI/CLI.hpp || optional+=(libcli11-dev)
  has_header nlohmann/json.hpp || optional+=(nlohmann-json3-dev)
  has_header xxhash.h || optional+=(libxxhash-dev)
  has_header rdma/fi_tagged.h || optional+=(libfabric-dev)
  if ! only_builds_programs; then
    has_header gtest/gtest.h || optional+=(libgtest-dev)
    has_header gmock/gmock.h || optional+=(libgmock-dev)
    has_program ip || optional+=(iproute2)
    has_program nft || optional+=(nftables)
    has_program openssl || optional+=(openssl)
  fi
  if [ "$goal" = launchers ]; then
    has_program slurmctld || required+=(slurmctld slurmd slurm-client)
    has_program mpiexec.hydra || required+=(mpich)
  fi
  if [ "$goal" = verbs ]; then
    has_program qemu-system-x86_64 || required+=(qemu-system-x86)
    has_program busybox || required+=(busybox-static)
    [ -e /etc/libibverbs.d/rxe.driver ] || required+=(ibverbs-providers)
  fi
  if [ "$goal" = lint ]; then
    has_program clang-format-14 || required+=(clang-format-14)
    has_program clang-tidy-22 || required+=(clang-tidy-22)
  fi

  local missing=("${required[@]}" "${optional[@]}")
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" = 0 ] && has_program apt-get; then
    echo "setup: installing ${missing[*]}"
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "${missing[@]}" >/dev/null && return 0
  fi
  [ ${#required[@]} = 0 ] || fail "missing ${required[*]}. On Debian or Ubuntu: sudo apt-get install ${missing[*]}"
  echo "setup: going on without ${optional[*]} (Debian's names). CMake downloads the libraries that it needs."
}

missing_python_packages() {
  local modules=(torch numpy)
  case $goal in
    build | verbs) modules=(torch) ;;
    llama) modules=(torch huggingface_hub tokenizers) ;;
    test) modules+=(pytest safetensors transformers accelerate peft torchao spmd_types psutil s3fs moto flask_cors) ;;
    lint) modules+=(pytest safetensors transformers accelerate peft torchao spmd_types matplotlib ruff mypy) ;;
    launchers) modules+=(pytest) ;;
    bench) modules+=(safetensors matplotlib transformers accelerate torchft s3fs psutil) ;;
    *) fail "unknown goal $goal" ;;
  esac
  # torchft 0.2 needs a class that later versions of OpenTelemetry lack.
  for module in "${modules[@]}"; do has_module "$module" || echo "$module"; done |
    sed 's/^torch$/torch>=2.11/; s/^moto$/&[s3]/; s/^torchft$/&\nopentelemetry-sdk<1.40\nopentelemetry-exporter-otlp-proto-http<1.40/'
  has_recent_cmake || echo cmake
  has_program ninja || echo ninja
}

# Switches to the virtual environment. If the active Python has torch, the environment sees all its packages.
enter_virtual_environment() {
  local inherited="" base
  if has_module torch; then
    inherited=$(python_says "print('import site', *(f'site.addsitedir({p!r})' for p in sys.path if p.endswith('-packages')), sep='; ')")
  fi
  base=$(python_says "print(sys.base_prefix)")
  if [ ! -x "$venv/bin/pip" ]; then
    "$python" -m venv "$venv" || fail "cannot make a virtual environment. On Debian or Ubuntu, install python3-venv."
  fi
  [ "$(python_says "print(sys.prefix)")" != "$venv" ] || return 0
  python=$venv/bin/python
  [ "$(python_says "print(sys.base_prefix)")" = "$base" ] ||
    fail "$venv belongs to another Python than the active one. Remove it, or set VENV to another folder."
  local site
  site=$(python_says "print(sysconfig.get_path('purelib'))")
  if [ -z "$inherited" ]; then
    rm -f "$site/active-python.pth"
  elif [ -d "$site/torch" ]; then
    fail "$venv has a torch that would hide the active Python's. Remove it, or set VENV to another folder."
  else
    echo "$inherited" >"$site/active-python.pth"
  fi
}

install_system_packages
python_says "sys.exit(sys.version_info < (3, 10))" || fail "$python is older than 3.10. Set PYTHON to a newer one."
path=""
if [ -n "$(missing_python_packages)" ]; then
  enter_virtual_environment
  path=$venv/bin:
  PATH=$path$PATH
  mapfile -t missing < <(missing_python_packages)
  if [ ${#missing[@]} -gt 0 ]; then
    echo "setup: installing ${missing[*]} into $venv"
    "$python" -m pip install --disable-pip-version-check "${missing[@]}"
  fi
fi

mkdir -p build
printf 'export PYTHON=%q PATH=%q"$PATH"\n' "$(python_says "print(sys.executable)")" "$path" >build/env.sh
