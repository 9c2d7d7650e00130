#!/usr/bin/env bash
# Sets up an environment and runs the first tier of tests. Arguments go to pytest:
# `-m slow` runs the second tier, `-m exhaustive` the third, and `-m ""` all three.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

use_environment "$test_extras"
try_tpu_compiler
cd "$root"
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow and not exhaustive" "$@"
