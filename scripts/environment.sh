# Sourced by the other scripts. `use_environment EXTRAS` creates a virtual environment with the
# locked versions, unless it is up to date, and puts it first on PATH.
#   PYTHON  the interpreter to build it from (default: python3)
#   VENV    where it goes (default: .venv in the checkout)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local extras=$1 python=${PYTHON:-python3} venv=${VENV:-$root/.venv}
  local stamp="$venv/.installed-${extras:-base}" wanted
  wanted="$root $(cat "$root/pyproject.toml" "$root/requirements.lock" | cksum)"

  if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    if [ ! -x "$venv/bin/pip" ]; then
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "tpuframe needs Python 3.11 or later; set PYTHON to one." >&2
        exit 2
      }
      "$python" -m venv "$venv" || {
        echo "Could not create $venv. On Debian and Ubuntu, install python3-venv." >&2
        exit 2
      }
    fi
    echo "Installing tpuframe into $venv ..." >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --constraint "$root/requirements.lock" --editable "$root${extras:+[$extras]}" >&2
    echo "$wanted" >"$stamp"
  fi
  PATH="$(cd "$venv" && pwd)/bin:$PATH"
}
