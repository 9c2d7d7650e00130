"""The estimated cost of tpuframe's T5 training step, beside that of T5X's network.

Each case is a `tpuframe plan` command, which compiles for a TPU without one and takes minutes.

    python benchmarks/train_step.py [CASE ...] [--dump DIR] [section.key=value ...]
"""

import argparse
import json
import subprocess
import sys
from typing import Any, NamedTuple

from tpuframe.parallel.offline import has_tpu_compiler

GIB = 2**30


class Case(NamedTuple):
    description: str
    arguments: str
    """Of `tpuframe plan`."""
    t5x_cycles: float | None = None
    t5x_hbm_gib: float | None = None


def base(chip: str, batch: int, memory: str, lengths: tuple[int, int] | None = None) -> str:
    arguments = (
        f"t5_1_1_base tpu.tpu_version={chip} tpu.pod_topology=2x4 "
        f"tpu.batch_size_per_core={batch} tpu.memory_optimization={memory}"
    )
    if lengths:
        arguments += " data.objective=seq2seq"
        arguments += f" data.input_length={lengths[0]} data.target_length={lengths[1]}"
    return arguments


# T5X's figures are for its network at commit cc342d4 in the best of the forms tried, data parallel
# with replicated optimizer state, compiled with jax 0.12.1 and libtpu 0.0.53.3.
CASES = {
    "A": Case("v5e 2x4, 16 a chip, 512/114", base("v5e", 16, "speed"), 176.9e6, 5.27),
    "B": Case("v5e 2x4, 4 a chip, 2048/456", base("v5e", 4, "speed", (2048, 456)), 490.4e6, 9.71),
    "C": Case("v5e 2x4, 1 a chip, 8192/1024", base("v5e", 1, "speed", (8192, 1024)), 3038e6, 6.92),
    "D": Case("v5e 2x4, 1 a chip, 16384/1024", base("v5e", 1, "memory", (16_384, 1024))),
    "D-long": Case("v5e 2x4, 1 a chip, 65536/1024", base("v5e", 1, "memory", (65_536, 1024))),
    "E": Case("v6e 2x4, 16 a chip, 512/114", base("v6e", 16, "speed"), 83.4e6, 5.35),
    # The meshes are those on which the figures in docs/benchmarks.md were compiled.
    "XXL-v5e": Case("T5 1.1 XXL, v5e 16x16", "t5_1_1_xxl_v5e_256 mesh.fsdp=32 mesh.tensor=1"),
    "XXL-v5p": Case("T5 1.1 XXL, v5p 4x4x4", "t5_1_1_xxl_v5p_128 mesh.fsdp=4 mesh.tensor=1"),
}
COLUMNS = ("Case", "Setup", "M cycles", "T5X", "Ratio", "HBM, GiB", "T5X", "Collectives, MB")


def plan(arguments: list[str]) -> dict[str, Any]:
    """In a process of its own, so that the compiler's memory is returned between cases."""
    command = [sys.executable, "-m", "tpuframe", "plan", *arguments, "--json"]
    print("tpuframe plan", *arguments, file=sys.stderr)
    finished = subprocess.run(command, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


def row(name: str, report: dict[str, Any]) -> list[str]:
    case = CASES[name]
    cycles = report["cycles"] and report["cycles"]["total"]
    return [
        name,
        case.description,
        f"{cycles / 1e6:,.1f}" if cycles else "does not fit",
        f"{case.t5x_cycles / 1e6:,.1f}" if case.t5x_cycles else "",
        f"{case.t5x_cycles / cycles:.2f}x" if case.t5x_cycles and cycles else "",
        f"{report['peak_hbm_bytes'] / GIB:.2f}",
        str(case.t5x_hbm_gib or ""),
        f"{report['collective_bytes'] / 1e6:,.0f}" if cycles else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help=f"cases ({', '.join(CASES)}) and overrides")
    parser.add_argument("--dump", metavar="DIR", help="keep each case's dump in DIR/CASE")
    args = parser.parse_intermixed_args()
    overrides = [word for word in args.words if "=" in word]
    names = [word for word in args.words if "=" not in word] or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if not has_tpu_compiler():
        parser.error("these figures need the TPU compiler; on Linux x86-64: pip install 'jax[tpu]'")

    print("|", " | ".join(COLUMNS), "|\n|---|---|" + "--:|" * (len(COLUMNS) - 2), flush=True)
    for name in names:
        dump = ["--dump", f"{args.dump}/{name}"] if args.dump else []
        report = plan([*CASES[name].arguments.split(), *overrides, *dump])
        print("|", " | ".join(row(name, report)), "|", flush=True)


if __name__ == "__main__":
    main()
