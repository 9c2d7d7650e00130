#!/usr/bin/env bash
# Sets up an environment and trains a tiny T5. Arguments are config overrides.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

use_environment ""
# A TPU VM also needs the TPU runtime.
if compgen -G '/dev/accel[0-9]*' >/dev/null || compgen -G '/dev/vfio/[0-9]*' >/dev/null; then
  try_tpu_compiler
fi
exec tpuframe train quickstart "$@"
