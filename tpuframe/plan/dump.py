"""The files from which a plan's estimate can be checked."""

import json
import logging
import os
import tempfile
from typing import Any

from etils import epath

from tpuframe.errors import UserError
from tpuframe.plan.cost import Estimate, KernelCost
from tpuframe.plan.planner import Plan
from tpuframe.plan.profile import profile
from tpuframe.plan.report import kernel_summary
from tpuframe.plan.timing import with_program
from tpuframe.run.lowering import LoweredStep
from tpuframe.storage import is_remote, to_path, write_atomically

logger = logging.getLogger(__name__)

_PROFILED_OPERATIONS = 100


def prepare_folder(name: str) -> epath.Path:
    """Creates the folder at once, so that a bad name does not cost a compile."""
    folder = to_path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not is_remote(folder):
            tempfile.TemporaryFile(dir=os.fspath(folder)).close()
    except OSError as error:
        raise UserError(f"--dump needs a folder, and cannot write in {name}: {error}") from None
    return folder


def write_dump(folder: epath.Path, plan: Plan, report: dict[str, Any]) -> None:
    """Replaces an earlier dump's files, so that none of them passes for this plan's."""
    for pattern in ("step.mlir", "step.hlo.txt", "profile.txt", "kernel-*.schedule.txt"):
        for path in folder.glob(pattern):
            path.unlink()
    write_atomically(folder / "plan.json", json.dumps(report, indent=2) + "\n")
    step = plan.step if isinstance(plan.step, LoweredStep) else with_program(plan).step
    assert isinstance(step, LoweredStep)
    write_atomically(folder / "step.mlir", step.lowered.as_text())
    if plan.compiled is None or plan.estimate is None:
        cause = "the TPU compiler is not installed" if plan.is_rough else "the step does not fit"
        logger.info("%s, so %s holds plan.json and step.mlir, and no profile", cause, folder)
        return
    write_atomically(folder / "step.hlo.txt", plan.compiled.as_text() or "")
    write_atomically(folder / "profile.txt", profile(plan.estimate, _PROFILED_OPERATIONS) + "\n")
    for index, (kernel, runs) in enumerate(plan.estimate.kernel_runs):
        path = folder / f"kernel-{index}-{kernel.call.name}.schedule.txt"
        write_atomically(path, _schedule_text(plan.estimate, kernel, runs))


def _schedule_text(estimate: Estimate, kernel: KernelCost, runs: int) -> str:
    calls = (op for op in estimate.operations if op.kernel and op.kernel.call == kernel.call)
    facts = kernel_summary(kernel, runs) | {
        "instructions": " ".join(f"%{op.instruction.name}" for op in calls),
        "operands": " ".join(map(str, kernel.call.operands)),
        "results": " ".join(map(str, kernel.call.results)),
    }
    if kernel.schedule:
        shares = kernel.schedule.utilization.items()
        facts["slots filled"] = ", ".join(f"{unit} {share:.1%}" for unit, share in shares)
    lines = [kernel.schedule.summary if kernel.schedule else "No schedule could be read."]
    return "\n".join([*lines, *(f"{key}: {value}" for key, value in facts.items()), ""])
