"""Digests of the Mosaic kernels in T5's train step.

`python -m tests.lowering.digests` records them in digests.json for the installed JAX.
"""

import functools
import hashlib
import json
from pathlib import Path

import jax

from tests.lowering.support import FLASH_GENERATIONS, kernels, lower_step

FILE = Path(__file__).with_name("digests.json")

_BASE = """model.num_encoder_layers=1 model.num_decoder_layers=1 model.num_heads=2 model.d_kv=64
    mesh.data=2 mesh.fsdp=2 mesh.tensor=2 tpu.mixed_precision=true data.input_length=512
    train.global_batch_size=64"""
# Heads are unrolled and slow to lower, so only v5e gets T5 base's 12 a device.
CASES = dict.fromkeys(FLASH_GENERATIONS, "") | {
    "v5e": "model.num_heads=24 model.dropout_rate=0.1",
    "v4-long": "data.input_length=32768 data.mean_span_length=64 train.global_batch_size=4",
    "v5e-fused_softmax": "model.spec=fused_softmax",
}


@functools.cache
def train_step(case):
    """For one of `CASES`, or any generation."""
    return lower_step(case.split("-")[0], f"{_BASE} {CASES.get(case, '')}")


def digests(lowered):
    """For each kernel's name, a digest of its distinct forms, in whatever order they are called."""
    hashes = {}
    for name, mosaic, options in sorted(set(kernels(lowered))):
        hashes.setdefault(name, hashlib.sha256()).update((mosaic + options).encode())
    return {name: value.hexdigest()[:16] for name, value in hashes.items()}


def recorded():
    """By JAX version, then by case."""
    return json.loads(FILE.read_text())


if __name__ == "__main__":
    current = {case: digests(train_step(case).lowered) for case in CASES}
    versions = recorded() | {jax.__version__: current}
    FILE.write_text(json.dumps(versions, indent=2, sort_keys=True) + "\n")
