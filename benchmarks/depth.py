"""The scanned step at 4+4 and 24+24 layers, beside a release, in one run.

It gives the length of the lowered step, the CPU seconds of its compile and of creating the state,
and how far losses stray when scanned and unrolled runs resume each other's checkpoints and the
release's. The model is narrow, since a compile costs by the operation and not by its size.
"""

import argparse
import io
import json
import os
import pathlib
import subprocess
import sys
import tarfile
import tempfile
import time
import types
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[1]
MODEL = """model.d_model=128 model.d_ff=128 model.num_heads=2 model.d_kv=16 model.dropout_rate=0.1
    data.input_length=32 data.eval=null train.global_batch_size=4 tpu.memory_optimization=custom"""
STEPS = 6


def config(depth: int, scan: bool, *words: str) -> Any:
    from tpuframe.run import load_config

    layers = [f"model.num_{stack}_layers={depth}" for stack in ("encoder", "decoder")]
    return load_config(
        "quickstart", [*MODEL.split(), *layers, f"memory.scan_layers={scan}", *words]
    )


def costs(depth: int, compiles: bool, words: list[str]) -> dict[str, float]:
    import jax

    from tpuframe.run import lower_train_step

    lowered = lower_train_step(config(depth, True, *words), jax.devices()).lowered
    text, began = lowered.as_text(), time.process_time()
    if compiles:
        lowered.compile()
    return {"lines": text.count("\n"), "bytes": len(text), "compile": time.process_time() - began}


def creation(depth: int) -> float:
    import jax
    from flax import nnx

    from tpuframe import Trainer
    from tpuframe.models.t5 import T5, T5Config
    from tpuframe.training.optimizer import OptimizerConfig, make_optimizer

    shape = T5Config.preset("tiny", num_encoder_layers=depth, num_decoder_layers=depth)
    task: Any = types.SimpleNamespace(build=lambda rngs: T5(shape, rngs=rngs))
    began = time.process_time()
    jax.block_until_ready(nnx.state(Trainer(task, make_optimizer(OptimizerConfig())).model))
    return time.process_time() - began


def losses(run_dir: str, legs: list[tuple[bool, int]]) -> list[float]:
    """Trains to each step in turn, scanned or not."""
    from tpuframe.run.train import train

    for scan, steps in legs:
        train(config(2, scan, f"run_dir={run_dir}", f"train.steps={steps}", "train.log_every=1"))
    lines = pathlib.Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def ask(source: pathlib.Path, folder: str, devices: int, function: str, *arguments: Any) -> Any:
    """Calls a function of this file in a new process that imports tpuframe from `source`."""
    settings = {"PYTHONPATH": source, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices}
    if function == "losses":
        settings["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/cache"
    result = subprocess.run(
        [sys.executable, os.path.abspath(__file__), "--call", json.dumps([function, *arguments])],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in settings.items()},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def unpacked(release: str, folder: str) -> pathlib.Path:
    if os.path.isdir(release):
        return pathlib.Path(release).resolve()
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(f"{folder}/release", filter="data")
    return pathlib.Path(folder, "release")


def compare_costs(
    release: pathlib.Path, folder: str, devices: int, depths: list[int], words: list[str]
) -> None:
    seconds = []
    for name, source in (("this tree", ROOT), ("release", release)):
        found = [ask(source, folder, devices, "costs", n, n == depths[-1], words) for n in depths]
        lengths = ", ".join(f"{x['lines']} at {n}+{n}" for n, x in zip(depths, found, strict=True))
        lines, size = (found[-1][key] / found[0][key] for key in ("lines", "bytes"))
        seconds.append(found[-1]["compile"])
        print(f"{name}: lines {lengths}: {lines:.3f}x, and {size:.3f}x in bytes")
        print(f"{name}: the deepest compiles in {seconds[-1]:.1f} s", flush=True)
    print(f"compile: {seconds[1] / seconds[0]:.1f}x as fast", flush=True)


def compare_creation(release: pathlib.Path, folder: str, devices: int, depth: int) -> None:
    ours, theirs = (ask(source, folder, devices, "creation", depth) for source in (ROOT, release))
    print(f"creation at {depth}+{depth}: {ours:.1f} s, the release {theirs:.1f} s", flush=True)


def compare_losses(release: pathlib.Path, folder: str, devices: int) -> None:
    expected = ask(release, folder, devices, "losses", "unbroken", [(True, STEPS)])
    ask(release, folder, devices, "losses", "inherited", [(True, 2)])
    for name, run_dir, legs in [
        ("release, scanned, unrolled", "inherited", [(True, 4), (False, STEPS)]),
        ("unrolled, scanned", "own", [(False, 3), (True, STEPS)]),
    ]:
        found = ask(ROOT, folder, devices, "losses", run_dir, legs)
        gap = max(abs(a - b) for a, b in zip(found, expected, strict=True))
        print(f"{name}: {STEPS} losses within {gap:.1e} of the release's unbroken run", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="config keys for the lowered step")
    parser.add_argument("--release", default="5e62533", help="a commit, or a folder that holds it")
    parser.add_argument("--depths", type=int, nargs="+", default=[4, 24])
    parser.add_argument("--devices", type=int, default=2, help="simulated, for the collectives")
    parser.add_argument("--only", choices=["costs", "creation", "losses"])
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call:
        function = {"costs": costs, "creation": creation, "losses": losses}[args.call[0]]
        print(json.dumps(function(*args.call[1:])))
        return
    with tempfile.TemporaryDirectory() as folder:
        release = unpacked(args.release, folder)
        if args.only in (None, "costs"):
            compare_costs(release, folder, args.devices, args.depths, args.overrides)
        if args.only in (None, "creation"):
            compare_creation(release, folder, args.devices, args.depths[0])
        if args.only in (None, "losses"):
            compare_losses(release, folder, args.devices)


if __name__ == "__main__":
    main()
