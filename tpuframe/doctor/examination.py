"""`tpuframe doctor`: runs every check that it can, and reports them together."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tpuframe.checkpoint.run_directory import refuse_foreign
from tpuframe.config import Section
from tpuframe.config.sources import parse_overrides
from tpuframe.doctor import config_checks, machine_checks
from tpuframe.errors import RunError, UserError
from tpuframe.kernels.dispatch import flash_is_preferred
from tpuframe.kernels.recording import recording
from tpuframe.launch.request import COORDINATED
from tpuframe.parallel import pod
from tpuframe.parallel.chips import Chip, chip_for_device_kind
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh import arrange_mesh
from tpuframe.parallel.mesh_config import MeshConfig
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.plan.rough import absent_mesh
from tpuframe.plan.workflow import load_for_planning
from tpuframe.run import RunConfig
from tpuframe.run.lowering import describe_step
from tpuframe.storage import to_path
from tpuframe.tasks.resolution import Hardware, Reading, resolve
from tpuframe.training import kernel_check

logger = logging.getLogger(__name__)

_BY_ITS_MESSAGE = "Mend what the message names, or report it with this output."
_REMEDIES = {
    "versions": "Run `pip install --upgrade tpuframe` in a new environment.",
    "devices": "Install the same 'tpuframe[tpu]' on every host, and start this command on each.",
    "collectives": "Check that the hosts reach each other's ports; if they do, replace the slice.",
    "storage": (
        "Set run_dir to a folder that every host may write. On gs://, the service account needs "
        "roles/storage.objectAdmin, and a GKE node pool the storage-rw scope or Workload Identity."
    ),
    "checkpoint": "Check the free space, and that files there may be renamed and deleted.",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["ok", "failed", "skipped"]
    detail: str
    remedy: str | None = None
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.result != "failed"


@dataclasses.dataclass(frozen=True)
class _Machine(Section):
    """The keys that apply without a config."""

    run_dir: str | None = None
    tpu: TPUConfig = dataclasses.field(default_factory=TPUConfig)


class _Skipped(Exception):
    pass


class Examination:
    """On a pod every host runs one, and a check that fails on any host fails on all."""

    def __init__(self, on_finding: Callable[[Finding], None]) -> None:
        self.findings: list[Finding] = []
        self._on_finding = on_finding
        self._mesh: Mesh | None = None
        self._has_its_devices = False

    def run(self, source: str | None, overrides: Sequence[str]) -> None:
        is_pod = pod.local_pod_size() > 1 or (pod.attached_tpu_chips() > 0 and _may_use_tpu())
        overrides = [*([COORDINATED] if is_pod else []), *overrides]
        machine: _Machine | RunConfig
        if source is None:
            machine = _Machine.from_mapping(parse_overrides(overrides))
        else:
            machine = load_for_planning(source, overrides)
        # The hosts must join before anything else starts JAX.
        devices = self._attempt("devices", functools.partial(self._start_devices, machine.tpu))
        self._check("versions", machine_checks.check_versions)
        self._report(devices)
        if self._mesh is None and not is_pod:
            self._attempt("devices", functools.partial(self._start_devices, TPUConfig(), False))
        for name in machine_checks.KERNELS:
            self._check(f"kernel {name}", functools.partial(self._kernel, name))
        self._check("collectives", lambda: machine_checks.check_collectives(self._devices))
        self._check_storage(machine.run_dir)
        if isinstance(machine, RunConfig):
            self._check_config(machine)

    @property
    def speaks(self) -> bool:
        """Host 0 does, and any host that could not join the others."""
        return self._mesh is None or pod.is_leader()

    @property
    def _devices(self) -> Mesh:
        if self._mesh is None:
            raise _Skipped("it needs the devices")
        return self._mesh

    def _start_devices(self, tpu: TPUConfig, are_its_own: bool = True) -> str:
        devices = find_devices(tpu)
        self._mesh, self._has_its_devices = arrange_mesh(tpu, MeshConfig(), devices), are_its_own
        if not pod.is_leader():
            logging.getLogger("tpuframe").setLevel(logging.WARNING)
        return machine_checks.check_devices(devices)

    def _kernel(self, name: str) -> str:
        device = self._devices.devices.flat[0]
        is_tpu = device.platform == "tpu"
        if name == "flash_attention" and is_tpu and not flash_is_preferred(_chip_of(self._devices)):
            raise _Skipped(f"no run uses it on {device.device_kind}")
        errors = [
            f"{kernel_check.compare(machine_checks.sample_call(name, dtype), self._devices):.0e} "
            f"in {jnp.dtype(dtype).name}"
            for dtype in ((jnp.bfloat16, jnp.float32) if is_tpu else (jnp.float32,))
        ]
        how = "compiled" if is_tpu else "interpreted"
        return f"{how}; forward and backward differ from XLA by {' and '.join(errors)}"

    def _check_storage(self, run_dir: str | None) -> None:
        reason = None
        if self._mesh is None:
            reason = "it needs the devices"
        elif run_dir is None and jax.process_count() > 1:
            reason = "give run_dir=gs://BUCKET/FOLDER, or a config"
        if reason:
            self._report(Finding("storage", "skipped", reason))
            self._report(Finding("checkpoint", "skipped", reason))
            return
        with machine_checks.scratch_folder(run_dir or os.curdir) as folder:
            if self._check("storage", lambda: machine_checks.check_storage(folder)):
                save = functools.partial(machine_checks.check_checkpoint, folder, self._devices)
                self._check("checkpoint", save)
            else:
                self._report(Finding("checkpoint", "skipped", "it needs the storage"))

    def _check_config(self, config: RunConfig) -> None:
        """Where the config's slice is not this machine, it is described and not used."""
        found: dict[str, Any] = {}

        def run_dir() -> str:
            refuse_foreign(to_path(config.run_dir))
            return f"{config.run_dir} is new, or holds a run"

        def model() -> str:
            read, tpu = config_checks.check_model(config), config.tpu.sized()
            if self._has_its_devices:
                devices = list(self._devices.devices.flat)
                read = resolve(read, Reading.EVERYTHING, Hardware.of(devices, read.tpu))
                found.update(config=read, mesh=arrange_mesh(read.tpu, read.mesh, devices))
            elif tpu.chip and tpu.devices_per_slice:
                read = resolve(read, Reading.EVERYTHING, Hardware.named_by(tpu))
                found.update(config=read, mesh=absent_mesh(read, tpu.chip))
            else:
                resolve(read, Reading.EVERYTHING)  # The tokenizer can still be checked.
                raise _Skipped("it needs the devices")
            count, axes = read.workload().parameters, dict(found["mesh"].shape)
            mesh = "mesh " + " ".join(f"{name}={size}" for name, size in axes.items())
            return f"{count:,} parameters; {mesh}" if count else mesh

        def placed() -> tuple[RunConfig, Mesh]:
            if not found:
                raise _Skipped("it needs the model")
            return found["config"], found["mesh"]

        def data() -> str:
            config_checks.check_data(*placed())
            found["data"] = True
            return "opens as `train` would open it"

        def traceable() -> tuple[RunConfig, Mesh]:
            if not (placed()[0].workload().parameters or "data" in found):
                raise _Skipped("it needs the data")
            return placed()

        def fit() -> str:
            config, mesh = traceable()
            if (chip := config.tpu.chip or _chip_of(mesh)) is None:
                raise _Skipped("there is no TPU here, and the config names none")
            return config_checks.check_fit(config, mesh.size, chip)

        def step() -> str:
            if not self._has_its_devices:
                raise _Skipped("it needs the config's devices")
            return _check_step(*traceable())

        for check in (run_dir, model, data, fit, step):
            self._check(check.__name__, check)

    def _check(self, name: str, check: Callable[[], str]) -> bool:
        finding = self._attempt(name, check)
        for host, other in enumerate(pod.gather(vars(finding)) if self._mesh else ()):
            if finding.ok and other["result"] == "failed":
                finding = Finding(**other | {"detail": f"host {host}: {other['detail']}"})
        self._report(finding)
        return finding.result == "ok"

    def _attempt(self, name: str, check: Callable[[], str]) -> Finding:
        started = time.monotonic()
        try:
            finding = Finding(name, "ok", check())
        except _Skipped as reason:
            finding = Finding(name, "skipped", str(reason))
        except Exception as error:  # The other checks may say why.
            is_ours = isinstance(error, UserError | RunError)
            detail = str(error) if is_ours else f"{type(error).__name__}: {error}"
            # A `UserError` names its own remedy.
            remedy = None if isinstance(error, UserError) else _REMEDIES.get(name, _BY_ITS_MESSAGE)
            finding = Finding(name, "failed", detail, remedy)
        return dataclasses.replace(finding, seconds=round(time.monotonic() - started, 2))

    def _report(self, finding: Finding) -> None:
        self.findings.append(finding)
        if self.speaks:
            self._on_finding(finding)


def _check_step(config: RunConfig, mesh: Mesh) -> str:
    _, program, batch = describe_step(config, mesh)
    with recording() as calls:
        try:
            program.lower(batch)
        finally:  # If a kernel is why the step does not lower, this names the remedy.
            errors = kernel_check.compare_all(calls, mesh)
    if not errors:
        return "traces, and calls no kernel"
    return f"traces; its {len(errors)} kernel call(s) differ from XLA by up to {max(errors):.0e}"


def _chip_of(mesh: Mesh) -> Chip | None:
    return chip_for_device_kind(mesh.devices.flat[0].device_kind)


def _may_use_tpu() -> bool:
    return "tpu" in (jax.config.jax_platforms or "tpu")
