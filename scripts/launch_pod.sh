#!/bin/sh
# The same as `tpuframe launch`: scripts/launch_pod.sh CONFIG --on local|tpu-vm|gke [...]
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
PATH="$PATH:$root/.venv/bin"
exec tpuframe launch "$@"
