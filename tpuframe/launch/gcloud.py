"""The gcloud commands for one TPU VM slice, or for the slices of a queued resource."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from tpuframe.errors import UserError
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

# Which commands take a flag of the user's. Any other flag goes to `create`.
_FOR_ALL = ("account", "billing-project", "configuration", "impersonate-service-account")
_ALPHA_SSH = ("tunnel-through-iap", "batch-size")
_FOR_SSH = (*_ALPHA_SSH, "internal-ip", "ssh-key-file", "strict-host-key-checking")
# What `launch` must know of, and what sets it.
_OURS = {
    **{name: f"--{name}" for name in ("zone", "project", "spot", "service-account")},
    **dict.fromkeys(("accelerator-type", "type", "topology"), "tpu.tpu_version and pod_topology"),
    **dict.fromkeys(("node-id", "node-count"), "--name and tpu.num_slices"),
    "labels": "--label",
}
_LABEL = re.compile(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}")


@dataclasses.dataclass(frozen=True)
class Resource:
    name: str
    zone: str
    project: str | None
    is_queued: bool
    flags: Sequence[str] = ()
    """The user's own, each `--name` or `--name=value`."""

    def __post_init__(self) -> None:
        for flag in self.flags:
            if not re.match(r"--[a-z][a-z0-9-]*(=|$)", flag):
                raise UserError(f"--gcloud-flag: expected --NAME or --NAME=VALUE, got {flag!r}.")
            if _name_of(flag) in _OURS:
                raise UserError(f"--gcloud-flag: in place of {flag}, use {_OURS[_name_of(flag)]}.")

    @property
    def key_file(self) -> str:
        given = [flag.partition("=")[2] for flag in self._among(["ssh-key-file"])]
        return given[-1] if given else "~/.ssh/google_compute_engine"

    def create(
        self,
        tpu: TPUConfig,
        chip: Chip,
        shape: Topology,
        spot: bool,
        service_account: str | None,
        labels: Mapping[str, str],
    ) -> list[str]:
        flags = [f"--accelerator-type={tpu.accelerator_type}"]
        if shape != chip.slice_of(math.prod(shape)):  # A type stands for the most compact shape.
            flags = [f"--type={chip.accelerator_prefix}", f"--topology={format_topology(shape)}"]
        if self.is_queued:
            node = f"--node-id={self.name}"
            flags.append(f"--node-count={tpu.num_slices}" if tpu.num_slices > 1 else node)
        runtime = "runtime-version" if self.is_queued else "version"
        flags += [] if self._among([runtime]) else [f"--{runtime}={RUNTIMES[chip.name]}"]
        # Without it, maintenance begins with no SIGTERM, and so with no save.
        flags += [] if self._among(["autocheckpoint-enabled"]) else ["--autocheckpoint-enabled"]
        flags += ["--spot"] if spot else []
        flags += [f"--service-account={service_account}"] if service_account else []
        flags += [f"--labels={_listed(labels)}"] if labels else []
        flags += [flag for flag in self.flags if _name_of(flag) not in _FOR_ALL + _FOR_SSH]
        return self._command("create", self.name, *flags, is_alpha=True)

    def describe(self) -> list[str]:
        field = "state.state" if self.is_queued else "state"
        return self._command("describe", self.name, f"--format=value({field})")

    def delete(self) -> list[str]:
        return self._command("delete", self.name, *(["--force"] if self.is_queued else []))

    def copy(self, file: str, remote_name: str) -> list[str]:
        return self._connection("scp", file, f"{self.name}:{remote_name}", *self._hosts("all"))

    def ssh(self, script: str, hosts: str = "all") -> list[str]:
        return self._connection("ssh", self.name, *self._hosts(hosts), f"--command={script}")

    def _hosts(self, which: str) -> list[str]:
        """By default gcloud reaches one host, which would then wait for the others in vain."""
        return [*([f"--node={which}"] if self.is_queued else []), f"--worker={which}"]

    def _connection(self, verb: str, *words: str) -> list[str]:
        flags = self._among(_FOR_SSH)
        if "--internal-ips" in self.flags and not self._among(["internal-ip", *_ALPHA_SSH[:1]]):
            flags.append("--internal-ip")  # The hosts have no other address.
        return self._command(verb, *words, *flags, is_alpha=bool(self._among(_ALPHA_SSH)))

    def _among(self, names: Sequence[str]) -> list[str]:
        return [flag for flag in self.flags if _name_of(flag) in names]

    def _command(self, verb: str, *words: str, is_alpha: bool = False) -> list[str]:
        group = "queued-resources" if self.is_queued else "tpu-vm"
        start = ["gcloud", *(["alpha"] if is_alpha else []), "compute", "tpus", group, verb]
        where = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        return [*start, *words, *where, *self._among(_FOR_ALL), "--quiet"]


def _name_of(flag: str) -> str:
    return flag.partition("=")[0].removeprefix("--").removeprefix("no-")


def _listed(labels: Mapping[str, str]) -> str:
    pairs = [f"{key}={value}" for key, value in labels.items()]
    for pair in pairs:
        if not _LABEL.fullmatch(pair):
            raise UserError(
                f"--label {pair}: a key and a value are each up to 63 lower-case letters, digits, "
                "hyphens and underscores, and a key starts with a letter."
            )
    return ",".join(pairs)
