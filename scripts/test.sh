#!/usr/bin/env bash
# Sets up an environment and runs the first tier of tests. Arguments go to pytest:
# `-m slow` runs the second tier, and `-m ""` both.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

use_environment dev,plots,sparsecore,wandb,mlflow
try_tpu_compiler
cd "$root"
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow and not exhaustive" "$@"
