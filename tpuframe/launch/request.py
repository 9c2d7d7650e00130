"""What every launcher is asked to start."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence
from typing import Self

from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel.chips import Chip, Topology
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.run import RunConfig, load_config
from tpuframe.storage import is_remote

_COORDINATED = "tpu.enable_pod_coordination=true"

# Kubernetes allows 63 characters, and lengthens the name for each job and pod.
_MAX_NAME_LENGTH = 36
_NAME = re.compile(rf"[a-z]([a-z0-9-]{{0,{_MAX_NAME_LENGTH - 2}}}[a-z0-9])?")


@dataclasses.dataclass(frozen=True)
class Request:
    """A checked config, and the words that `tpuframe train` makes it from."""

    source: str
    overrides: tuple[str, ...]
    config: RunConfig

    @classmethod
    def load(cls, source: str, overrides: Sequence[str]) -> Self:
        words = (*overrides, _COORDINATED)
        return cls(source, words, load_config(source, words))

    def cloud_slice(self) -> tuple[TPUConfig, Chip, Topology]:
        """The slice to ask Google Cloud for."""
        tpu = self.config.tpu.sized()
        if tpu.chip is None or tpu.topology is None:
            message = "name the slice to launch on, as in tpu.tpu_version=v5e tpu.pod_topology=4x4."
            raise ConfigError([("tpu.tpu_version", message)])
        return tpu, tpu.chip, tpu.topology

    def require_bucket(self, reason: str) -> None:
        if not is_remote(self.config.run_dir):
            message = f"is {self.config.run_dir!r}, but {reason}; set run_dir=gs://BUCKET/FOLDER."
            raise ConfigError([("run_dir", message)])

    def resource_name(self, given: str | None) -> str:
        """By default one for each run directory, so that a later command finds the same run."""
        if given is None:
            run_dir = self.config.run_dir.rstrip("/")
            words = re.findall("[a-z0-9]+", run_dir.rpartition("/")[2].lower())
            stem = "-".join(["tpuframe", *words])[: _MAX_NAME_LENGTH - 7].rstrip("-")
            return f"{stem}-{hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:6]}"
        if not _NAME.fullmatch(given):
            raise UserError(
                f"--name: {given!r} must be up to {_MAX_NAME_LENGTH} lower-case letters, digits "
                "and hyphens, starting with a letter and not ending with a hyphen."
            )
        return given
