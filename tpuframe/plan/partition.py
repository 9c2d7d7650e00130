"""One device's share of a program that was lowered for a TPU, with no TPU compiler.

XLA's CPU backend runs the same SPMD partitioner as the TPU's, and can dump the program right after
it. The rest of that compile is slow and would fail on the Pallas kernels, so it runs in a child
process that is ended as soon as the dump is complete.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax

from tpuframe.errors import RunError

_WORKER = pathlib.Path(__file__).with_name("partition_worker.py")
_POLL_SECONDS = 0.05


def partition(lowered: jax.stages.Lowered) -> str:
    """The HLO text of one device's program, before the compiler's optimisations."""
    module: Any = lowered.compiler_ir()
    devices = module.operation.attributes["mhlo.num_partitions"].value
    # The partitioner does not run for a single device.
    pattern = "*after_spmd-partitioning*.txt" if devices > 1 else "*before_optimizations.txt"
    with tempfile.TemporaryDirectory(prefix="tpuframe-partition-") as name:
        folder = pathlib.Path(name)
        with open(folder / "program.mlir", "wb") as file:
            module.operation.write_bytecode(file)
        with open(folder / "log", "wb") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", _WORKER, name, str(devices)],
                env=os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"},
                stdout=log,
                stderr=log,
            )
        try:
            while True:
                has_ended = child.poll() is not None
                if text := _complete_dump(folder, pattern):
                    return text
                if has_ended:
                    cause = (folder / "log").read_text(errors="replace").strip()[-2000:]
                    status = child.returncode
                    raise RunError(
                        f"XLA could not partition the program (status {status}): {cause}"
                    )
                time.sleep(_POLL_SECONDS)
        finally:
            child.kill()
            child.wait()


def _complete_dump(folder: pathlib.Path, pattern: str) -> str | None:
    """The entry computation is written last, so a dump is complete once that is closed."""
    for path in folder.glob(pattern):
        text = path.read_text(errors="replace")
        if "\nENTRY " in text and text.endswith("\n}\n\n"):
            return text
    return None
