# Sourced by the other scripts. `use_environment EXTRAS` creates a virtual environment with the
# locked versions, unless it is up to date, and puts it first on PATH.
#   PYTHON  the interpreter to build it from (default: python3)
#   VENV    where it goes (default: .venv in the checkout)
#   LOCK    the versions to install (default: requirements.lock)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
lock=${LOCK:-$root/requirements.lock}
test_extras=dev,plots,sparsecore,wandb,mlflow

# Creates the environment in the folder $1, with nothing installed, and puts it first on PATH.
use_venv() {
  local python=${PYTHON:-python3}
  if [ ! -x "$1/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "tpuframe needs Python 3.11 or later; set PYTHON to one." >&2
      exit 2
    }
    "$python" -m venv "$1" || {
      echo "Could not create $1. On Debian and Ubuntu, install python3-venv." >&2
      exit 2
    }
  fi
  PATH="$(cd "$1" && pwd)/bin:$PATH"
}

# uv takes seconds where pip takes minutes. Neither compiles bytecode: Python compiles what it
# imports, which is a small part of what is installed.
pip_install() {
  if command -v uv >/dev/null; then
    uv pip install --quiet --python "$(command -v python)" "$@" >&2
  else
    python -m pip install --quiet --disable-pip-version-check --no-compile "$@" >&2
  fi
}

use_environment() {
  local extras=$1 venv=${VENV:-$root/.venv}
  local stamp="$venv/.installed-${extras:-base}" wanted
  wanted="$root $(cat "$root/pyproject.toml" "$lock" | cksum)"

  use_venv "$venv"
  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing tpuframe into $venv ..." >&2
    pip_install --constraint "$lock" --editable "$root${extras:+[$extras]}"
    echo "$wanted" >"$stamp"
  fi
  unset PYTHONDONTWRITEBYTECODE # Or every process would compile its imports again.
}

# Adds libtpu, the TPU runtime and compiler, for the JAX that is installed, where pip can get it.
try_tpu_compiler() {
  local jax
  jax=$(python -c 'from importlib.metadata import version; print(version("jax"))')
  pip_install "jax[tpu]==$jax" 2>/dev/null ||
    echo "pip cannot install the TPU compiler (libtpu) here; going on without it." >&2
}
