"""What every launcher is asked to start: a command over a config, or a job over files."""

import abc
import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tpuframe.config import Section
from tpuframe.config.sources import parse_overrides
from tpuframe.errors import ConfigError, UserError
from tpuframe.launch.local_files import LocalFiles, find_files, find_local_files
from tpuframe.parallel.chips import Chip, Topology
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.run import RunConfig, load_config
from tpuframe.storage import is_remote
from tpuframe.tasks.config import NamedPath

_FILE_FLAGS = ("--allowed", "--queries", "--candidates")
COORDINATED = "tpu.enable_pod_coordination=true"

Check = Callable[[LocalFiles, Callable[[], None]], None]
"""The check before renting. Its second argument runs it as the hosts would, unless it is off."""

# Kubernetes allows 63 characters, and lengthens the name for each job and pod.
_MAX_NAME_LENGTH = 36
_NAME = re.compile(rf"[a-z]([a-z0-9-]{{0,{_MAX_NAME_LENGTH - 2}}}[a-z0-9])?")
_NEARLY_REMOTE = re.compile(r"\s*(gc?s(:|//)|\w+://)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Request(abc.ABC):
    command: str
    words: tuple[str, ...]
    """What follows the command on this machine."""
    tpu: TPUConfig
    output: str
    """Where it writes, and so where it resumes from."""
    config: RunConfig | None
    """What must travel as a file."""

    @abc.abstractmethod
    def local_files(self, include: Sequence[str] = ()) -> LocalFiles: ...

    @abc.abstractmethod
    def words_on_worker(self, config_file: str, shipped: LocalFiles) -> list[str]:
        """The arguments of `tpuframe` on a machine that has been sent these files."""

    @abc.abstractmethod
    def words_in_image(self, config_file: str) -> list[str]:
        """The arguments of `tpuframe` in a container."""

    def cloud_slice(self) -> tuple[TPUConfig, Chip, Topology]:
        """The slice to ask Google Cloud for."""
        if _NEARLY_REMOTE.match(self.output) and not is_remote(self.output):
            raise UserError(f"{self.output} is not in a bucket; write gs://BUCKET/FOLDER.")
        tpu = self.tpu.sized()
        if tpu.chip is None or tpu.topology is None:
            message = "name the slice to launch on, as in tpu.tpu_version=v5e tpu.pod_topology=4x4."
            raise ConfigError([("tpu.tpu_version", message)])
        return tpu, tpu.chip, tpu.topology

    def hosts_per_slice(self, chips_per_host: int | None) -> int:
        tpu = self.tpu.sized()
        if chips_per_host is None:
            return tpu.hosts_per_slice
        if tpu.chip is None or tpu.topology is None:
            raise UserError("--chips-per-host needs a slice; set tpu.tpu_version.")
        chips = math.prod(tpu.topology)
        sizes = [n for n in range(1, tpu.chip.single_host_chips + 1) if chips % n == 0]
        if chips_per_host not in sizes:
            raise UserError(
                f"--chips-per-host: a {tpu.accelerator_type} cannot have hosts of "
                f"{chips_per_host}; use {', '.join(map(str, sizes))}."
            )
        return chips // chips_per_host

    def require_bucket(self, reason: str) -> None:
        if not is_remote(self.output):
            message = f"is {self.output!r}, but {reason}; set run_dir=gs://BUCKET/FOLDER."
            raise ConfigError([("run_dir", message)])

    def resource_name(self, given: str | None) -> str:
        """By default one for each output, so that a later command finds the same run."""
        if given is None:
            output = self.output.rstrip("/")
            words = re.findall("[a-z0-9]+", output.rpartition("/")[2].lower())
            stem = "-".join(["tpuframe", *words])[: _MAX_NAME_LENGTH - 7].rstrip("-")
            return f"{stem}-{hashlib.sha256(os.fsencode(output)).hexdigest()[:6]}"
        if not _NAME.fullmatch(given):
            raise UserError(
                f"--name: {given!r} must be up to {_MAX_NAME_LENGTH} lower-case letters, digits "
                "and hyphens, starting with a letter and not ending with a hyphen."
            )
        return given


@dataclasses.dataclass(frozen=True)
class RunRequest(Request):
    """`train` or `doctor`, with a checked config."""

    config: RunConfig

    @classmethod
    def load(cls, command: str, source: str, overrides: Sequence[str]) -> Self:
        config = load_config(source, [*overrides, COORDINATED])
        return cls(command, (source, *overrides, COORDINATED), config.tpu, config.run_dir, config)

    def local_files(self, include: Sequence[str] = ()) -> LocalFiles:
        return find_local_files(self.config, include)

    def words_on_worker(self, config_file: str, shipped: LocalFiles) -> list[str]:
        run_dir = self.output
        if not is_remote(run_dir) and run_dir[0] not in "/~":
            run_dir = f"~/{run_dir}"  # Each launch replaces the folder that training starts in.
        overrides = [word for word in self.words[1:] if not word.startswith("run_dir=")]
        return [self.command, config_file, *overrides, *shipped.overrides, f"run_dir={run_dir}"]

    def words_in_image(self, config_file: str) -> list[str]:
        return [self.command, config_file]


@dataclasses.dataclass(frozen=True)
class _SliceSection(Section):
    tpu: TPUConfig = dataclasses.field(default_factory=TPUConfig)


@dataclasses.dataclass(frozen=True)
class FileJobRequest(Request):
    """A command that takes a model over the records of a file."""

    paths: tuple[NamedPath, ...]

    @classmethod
    def load(cls, command: str, words: Sequence[str], parsed: Mapping[str, Any]) -> Self:
        """`parsed` holds what the command's own parser made of `words`."""
        file = parsed.get("input") or parsed.get("file")
        if not file or not parsed["out"]:
            raise UserError(f"a launched {command} reads one file and writes another; give --out.")
        values = parse_overrides([*parsed["overrides"], COORDINATED])
        tpu = _SliceSection.from_mapping({"tpu": values["tpu"]}).tpu
        paths = (
            NamedPath("MODEL", parsed["model"], is_model=True),
            NamedPath("FILE", file, is_data=True),
            *(NamedPath(flag, parsed.get(flag[2:]), is_data=True) for flag in _FILE_FLAGS),
            NamedPath("data.tokenizer", (values.get("data") or {}).get("tokenizer")),
        )
        return cls(command, (*words, COORDINATED), tpu, parsed["out"], None, paths)

    def cloud_slice(self) -> tuple[TPUConfig, Chip, Topology]:
        if not is_remote(self.output):
            raise UserError(f"--out {self.output} would be lost with the slice; give a gs:// path.")
        return super().cloud_slice()

    def local_files(self, include: Sequence[str] = ()) -> LocalFiles:
        return find_files(self.paths, (), include)

    def words_on_worker(self, config_file: str, shipped: LocalFiles) -> list[str]:
        def moved(word: str) -> str:
            key, _, value = word.partition("=")
            if key in ("--input", *_FILE_FLAGS, "data.tokenizer") and value in shipped.moved:
                return f"{key}={shipped.moved[value]}"
            return shipped.moved.get(word, word)

        return [self.command, *map(moved, self.words)]

    def words_in_image(self, config_file: str) -> list[str]:
        return [self.command, *self.words]
