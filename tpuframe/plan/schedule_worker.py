"""The child process of `schedules`: compiles Pallas calls alone, so that libtpu dumps them."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpuframe.parallel.chips import CHIPS, format_topology
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.plan.hlo import HBM, VMEM

_DTYPE_PREFIXES = {
    "pred": "bool",
    "bf": "bfloat",
    "f8": "float8_",
    "f": "float",
    "s": "int",
    "u": "uint",
}


def _abstract(array: dict[str, Any], sharding: Any = None) -> jax.ShapeDtypeStruct:
    name = array["dtype"]
    prefix = next(prefix for prefix in _DTYPE_PREFIXES if name.startswith(prefix))
    dtype = name.replace(prefix, _DTYPE_PREFIXES[prefix], 1)
    return jax.ShapeDtypeStruct(array["shape"], jnp.dtype(dtype), sharding=sharding)


def _pins(arrays: list[dict[str, Any]]) -> list[tuple[int, int]]:
    # The compiler places a single number itself, and refuses to be told otherwise.
    return [
        (index, array["memory_space"])
        for index, array in enumerate(arrays)
        if array["memory_space"] in (HBM, VMEM) and math.prod(array["shape"]) > 1
    ]


def _placed_config(call: dict[str, Any]) -> str:
    """The call's configuration, with each array pinned where it lies in the whole program."""
    config = json.loads(call["config"])
    is_tuple = len(call["results"]) > 1
    config["custom_call_config"] |= {
        "input_memory_space_colors": [
            {"operand_index": index, "color": space} for index, space in _pins(call["operands"])
        ],
        "output_memory_space_colors": [
            {"shape_index": [index] if is_tuple else [], "color": space}
            for index, space in _pins(call["results"])
        ],
    }
    return json.dumps(config)


def _compile(call: dict[str, Any], sharding: Any, options: dict[str, Any]) -> None:
    kernel = jax.ffi.ffi_call(
        "tpu_custom_call",
        [_abstract(result) for result in call["results"]],
        input_output_aliases=dict(call["aliases"]),
        custom_call_api_version=1,
        legacy_backend_config=_placed_config(call),
    )
    operands = [_abstract(operand, sharding) for operand in call["operands"]]
    jax.jit(kernel, out_shardings=sharding).lower(*operands).compile(options or None)


def main() -> None:
    job = json.load(sys.stdin)
    chip = CHIPS[job["chip"]]
    topology = format_topology(min(chip.small_slices, key=math.prod))
    device = offline_devices(TPUConfig(tpu_version=job["chip"], pod_topology=topology))[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("device",)), jax.P())
    jax.config.update("jax_enable_compilation_cache", False)
    dumps = Path(job["dumps"])
    for label, call in job["calls"].items():
        try:
            _compile(call, sharding, job["compiler_options"])
        except jax.errors.JaxRuntimeError as error:
            print(f"{call['name']}: {str(error).splitlines()[0]}", file=sys.stderr)
        for path in dumps.glob("*-ffi_call*.txt"):
            path.rename(dumps / f"{label}.{path.name.rpartition('-')[2]}")


if __name__ == "__main__":
    main()
