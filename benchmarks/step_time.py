"""The step time that `plan` gives with no TPU compiler, beside the compiler's estimates.

It counts each case of train_step.py, fits the factors of tpuframe/plan/roofline.py, and gives each
case's error with the factors in use and with factors that were fitted to the other cases alone.

    python benchmarks/step_time.py [--keep DIR]
"""

import argparse
import dataclasses
import pathlib
import tempfile

import numpy as np
from train_step import CASES

from tpuframe.plan.absent import absent_mesh
from tpuframe.plan.counts import count
from tpuframe.plan.partition import partition
from tpuframe.plan.roofline import FACTORS, plain_cycles
from tpuframe.plan.workflow import load_for_planning
from tpuframe.run.lowering import lower_step

# Millions of cycles and of collective bytes, compiled at 5e62533 with libtpu 0.0.53.3.
COMPILED = {
    "A": (80.9, 1044),
    "B": (110.6, 1044),
    "C": (208.1, 1044),
    "D": (709.8, 1735),
    "D-long": (10_787, 1735),
    "E": (42.0, 995),
    "XXL-v5e": (2161, 99_335),
    "XXL-v5p": (4377, 104_206),
}
# Other passes through HBM stay at the chip's bandwidth: these cases have too few to fit a factor.
IS_FITTED = np.array([kind != "memory" for kind in FACTORS])


def counted(case: str, folder: pathlib.Path) -> tuple[list[float], int]:
    """The plain roofline's cycles for each kind of operation, and the collectives' bytes."""
    name, *overrides = CASES[case].arguments.split()
    config = load_for_planning(name, overrides)
    config = dataclasses.replace(config, tpu=config.tpu.sized()).with_sources_read()
    chip, path = config.tpu.chip, folder / f"{case}.hlo.txt"
    assert chip and config.tpu.devices_per_slice
    if not path.exists():
        config = config.placed(config.tpu.devices_per_slice, chip)
        path.write_text(partition(lower_step(config, absent_mesh(config, chip)).lowered))
    counts = count(path.read_text())
    return list(plain_cycles(counts, chip).values()), counts.collective_bytes


def fit(shares: np.ndarray) -> np.ndarray:
    """Least squares. `shares` is [cases, kinds]: the roofline's cycles over the compiler's."""
    factors = np.ones(len(FACTORS))
    remainder = 1 - shares[:, ~IS_FITTED].sum(axis=1)
    factors[IS_FITTED] = np.linalg.lstsq(shares[:, IS_FITTED], remainder)[0]
    return factors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--keep", metavar="DIR", help="keep the partitioned programs, and reuse them"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(args.keep or temporary)
        folder.mkdir(parents=True, exist_ok=True)
        cycles, sizes = zip(*(counted(case, folder) for case in COMPILED), strict=True)

    compiled_cycles, compiled_sizes = 1e6 * np.array(list(COMPILED.values())).T
    shares = np.array(cycles) / compiled_cycles[:, None]
    left_out = [share @ fit(np.delete(shares, case, axis=0)) for case, share in enumerate(shares)]
    rows = {
        "Compute time, with no factors": shares.sum(axis=1),
        "Compute time, as `plan` gives it": shares @ list(FACTORS.values()),
        "Compute time, left out of the fit": left_out,
        "Collective bytes": np.array(sizes) / compiled_sizes,
    }
    print("| Error |", " | ".join(COMPILED), "|\n|---|" + "--:|" * len(COMPILED))
    for label, ratios in rows.items():
        print("|", label, "|", " | ".join(f"{ratio - 1:+.0%}" for ratio in ratios), "|")
    print("Best factors:", dict(zip(FACTORS, fit(shares).round(2).tolist(), strict=True)))


if __name__ == "__main__":
    main()
