#!/usr/bin/env bash
# Writes the two sets of versions that CI runs: the newest and the oldest that pyproject.toml allows.
# It needs uv. Pins that are still allowed stay, unless you pass --upgrade.
set -euo pipefail
cd "$(dirname "$0")/.."

# libtpu is left out: each JAX names its own, and an index may refuse it.
compile() {
  uv pip compile pyproject.toml --extra dev --extra plots --extra sparsecore --extra wandb --extra mlflow \
    --python-version 3.11 --no-annotate --no-header --quiet "$@"
}
compile --universal --output-file requirements.lock "$@"
compile --resolution lowest-direct --upgrade --output-file requirements-oldest.lock
