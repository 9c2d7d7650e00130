"""The gcloud commands for one TPU VM slice, or for the slices of a queued resource."""

import dataclasses
import math

from tpuframe.parallel.chips import Chip, Topology, format_topology
from tpuframe.parallel.tpu_config import TPUConfig

RUNTIMES = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}

# States of a node, then of a queued resource.
READY = ("READY", "ACTIVE")
LOST = ("PREEMPTED", "TERMINATED", "SUSPENDED", "FAILED")

_STABLE_TYPES = ("v2", "v3", "v4")  # For later generations, `--type` is in gcloud's alpha track.


@dataclasses.dataclass(frozen=True)
class Resource:
    name: str
    zone: str
    project: str | None
    is_queued: bool

    def create(
        self, tpu: TPUConfig, chip: Chip, shape: Topology, spot: bool, service_account: str | None
    ) -> list[str]:
        flags, track = [f"--accelerator-type={tpu.accelerator_type}"], []
        if shape != chip.slice_of(math.prod(shape)):  # A type stands for the most compact shape.
            flags = [f"--type={chip.accelerator_prefix}", f"--topology={format_topology(shape)}"]
            track = [] if chip.name in _STABLE_TYPES else ["alpha"]
        if self.is_queued:
            node = f"--node-id={self.name}"
            flags.append(f"--node-count={tpu.num_slices}" if tpu.num_slices > 1 else node)
            flags.append(f"--runtime-version={RUNTIMES[chip.name]}")
        else:
            flags.append(f"--version={RUNTIMES[chip.name]}")
        flags += ["--spot"] if spot else []
        flags += [f"--service-account={service_account}"] if service_account else []
        program, *rest = self._command("create", self.name, *flags)
        return [program, *track, *rest]

    def describe(self) -> list[str]:
        field = "state.state" if self.is_queued else "state"
        return self._command("describe", self.name, f"--format=value({field})")

    def delete(self) -> list[str]:
        return self._command("delete", self.name, *(["--force"] if self.is_queued else []))

    def copy(self, file: str, remote_name: str) -> list[str]:
        return self._command("scp", file, f"{self.name}:{remote_name}", *self._everywhere())

    def ssh(self, script: str) -> list[str]:
        return self._command("ssh", self.name, *self._everywhere(), f"--command={script}")

    def _everywhere(self) -> list[str]:
        """By default gcloud reaches one host, which would then wait for the others in vain."""
        return ["--node=all", "--worker=all"] if self.is_queued else ["--worker=all"]

    def _command(self, verb: str, *words: str) -> list[str]:
        group = "queued-resources" if self.is_queued else "tpu-vm"
        where = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        return ["gcloud", "compute", "tpus", group, verb, *words, *where, "--quiet"]
