"""The child process of `partition`: has XLA's CPU backend partition a program and dump it.

It is run by its path and imports nothing of tpuframe, so that it starts quickly. The compile that
it begins is not meant to finish: the parent ends the process once the dump is written.
"""

import pathlib
import sys

import jax
import numpy as np
from jax.extend import backend


def main(folder: pathlib.Path, devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    client = backend.get_backend()
    options = backend.get_compile_options(1, devices, np.arange(devices)[None])
    debug = options.executable_build_options.debug_options
    debug.xla_dump_to, debug.xla_dump_hlo_pass_re = str(folder), "spmd-partitioning"
    client.compile_and_load((folder / "program.mlir").read_bytes(), client.devices(), options)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
