#!/usr/bin/env bash
# Runs the tests on the newest release of every dependency, whatever pyproject.toml allows, and
# lists the bounds that those releases exceed. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"

use_venv "${VENV:-.venv-newest}"
python -m pip install --quiet --upgrade --upgrade-strategy eager --requirement <(
  python - <<'PYTHON'
import re
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = [line for name, lines in project["optional-dependencies"].items() if name != "tpu" for line in lines]
for line in project["dependencies"] + extras:
    print(re.sub(r"^([^<>=;]+)[^;]*", r"\1", line))  # Keeps the name and the marker.
PYTHON
)
pip_install --no-deps --editable .
try_tpu_compiler
python -m pip check || true
unset PYTHONDONTWRITEBYTECODE
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow and not exhaustive" "$@"
