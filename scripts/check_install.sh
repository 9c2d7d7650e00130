#!/usr/bin/env bash
# Installs as a user does, with no lock file and outside the checkout: from a wheel, and then from
# the last commit by a git URL. Each must train. PYTHON chooses the interpreter.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
use_venv venv
unset PYTHONDONTWRITEBYTECODE
export JAX_PLATFORMS=cpu

python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir . "$root"
for source in ./tpuframe-*.whl "git+file://$root"; do
  pip_install "$source"
  tpuframe train quickstart train.steps=2 eval.samples=0 data.eval=null
  test -d runs/quickstart/checkpoints/2
  python -m pip uninstall --quiet --yes tpuframe
  rm -r runs
done
