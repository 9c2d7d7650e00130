"""The check before renting: refuses what the hosts would, as far as this machine can see."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from tpuframe import hub
from tpuframe.checkpoint.run_directory import refuse_foreign
from tpuframe.checkpoint.trackers import require_trackers
from tpuframe.config.imports import import_named
from tpuframe.config.sources import merge, parse_overrides
from tpuframe.data.records.builtin import BUILTIN
from tpuframe.data.records.indexed import GRAIN
from tpuframe.doctor import config_checks
from tpuframe.errors import ConfigError, UserError
from tpuframe.launch.local_files import LocalFiles, is_here, paths_in
from tpuframe.launch.request import FileJobRequest, Request
from tpuframe.plan.rough import absent_mesh
from tpuframe.run import RunConfig
from tpuframe.storage import is_remote, to_path
from tpuframe.tasks.config import NamedPath
from tpuframe.tasks.resolution import Hardware, Reading, resolve

logger = logging.getLogger(__name__)

Hidden = dict[str, dict[str, str]]
"""For each key, the paths that are not to be read here, each with the reason."""

_COMPRESSED = (".gz", ".zst", ".xz", ".bz2")
_TRACKER_LOGINS = {
    "wandb": ("WANDB_API_KEY", "they cannot log in"),
    "mlflow": ("MLFLOW_TRACKING_URI", "its store will be on their disk"),
}


@dataclasses.dataclass
class Preflight:
    request: Request
    target: str
    dry_run: bool
    check_job: Callable[[str | None], None]
    """A job over files checks itself, given its output if that may be read."""
    absent_packages: Sequence[str] = ()
    """What TPU VMs will install and this machine lacks."""
    processes: int = 1
    """The devices of a local pod that names no slice."""
    _checked: list[str] = dataclasses.field(default_factory=lambda: ["the keys"])
    _unchecked: list[str] = dataclasses.field(default_factory=list)
    _missing: list[str] = dataclasses.field(default_factory=list)
    """The keys that name something which only a pod's image may have."""

    def __call__(self, local: LocalFiles) -> None:
        jax.config.update("jax_platforms", "cpu")  # This machine's TPU may be in use.
        with hub.fetching("headers"):
            self._refuse_missing(local)
            if isinstance(self.request, FileJobRequest):
                self._check_file_job(self.request)
            elif self.request.config is not None:
                self._check_run(self.request.config)
        logger.info("checked: %s", "; ".join(self._checked))
        for what in self._unchecked:
            logger.info("left unchecked: %s", what)

    def _refuse_missing(self, local: LocalFiles) -> None:
        """What is not here may be in a pod's image, but a key that is not set is set nowhere."""
        paths = self.request.config.named_paths() if self.request.config else ()
        unset = [named.key for named in paths if named.is_data and named.value == ""]
        if missing := [p for p in local.missing if self.target != "gke" or p[0] in unset]:
            raise ConfigError(missing)
        self._missing = [key for key, _ in local.missing]

    def _check_file_job(self, request: FileJobRequest) -> None:
        hidden = [reason for named in request.paths for reason in self._hidden(named).values()]
        if hidden:
            self._unchecked.append(f"the model and the records, since {hidden[0]}")
            return
        reason = self._why_hidden(request.output, False) if is_remote(request.output) else None
        self._unchecked += [f"--out, since {reason}"] if reason else []
        with self._checking("the model and the first record"):
            self.check_job(None if reason else request.output)

    def _check_run(self, config: RunConfig) -> None:
        modules = dict(config.named_modules())
        if absent := [module for key, module in modules.items() if key in self._missing]:
            self._unchecked.append(f"the model, data and fit, since {absent[0]} is not here")
            return
        self._check_trackers(config)
        for key, module in config.named_modules():
            with self._checking(f"that {module} can be imported"):
                import_named(key, f"{module}:__name__")
        with tempfile.TemporaryDirectory() as nowhere:
            config = self._with_visible_run_dir(config, nowhere)
            if "task" in modules:  # A factory may do anything, and expect a worker.
                with self._checking(f"that {config.task} exists"):
                    import_named("task", config.task)
                self._unchecked.append("the model, data and fit, which your factory decides")
            else:
                self._check_sources(config, os.path.join(nowhere, "hidden"))

    def _check_trackers(self, config: RunConfig) -> None:
        trackers = config.train.trackers
        if trackers and (self.target == "gke" or self.absent_packages):
            self._unchecked.append("the trackers' packages, which only the hosts may have")
        elif trackers:
            try:
                require_trackers(trackers)
            except ConfigError as error:
                hint = "\nOn TPU VMs, --requirement installs it." if self.target != "local" else ""
                raise UserError(f"{error}{hint}") from None
        for name in trackers if self.target != "local" else ():
            variable, loss = _TRACKER_LOGINS[name]
            is_offline = name == "wandb" and os.environ.get("WANDB_MODE", "online") != "online"
            if not (os.environ.get(variable) or is_offline):
                logger.warning(
                    "%s: the hosts have no %s, so %s; add --env %s", name, variable, loss, variable
                )

    def _with_visible_run_dir(self, config: RunConfig, nowhere: str) -> RunConfig:
        is_ours = is_remote(config.run_dir) or self.target == "local"
        reason = self._why_hidden(config.run_dir, False) if is_ours else "it is on a worker"
        if reason is None:
            with self._checking("run_dir"):
                refuse_foreign(to_path(config.run_dir))
                return config
        else:
            self._unchecked.append(f"run_dir, since {reason}")
        return dataclasses.replace(config, run_dir=nowhere)

    def _check_sources(self, config: RunConfig, placeholder: str) -> None:
        hidden = {named.key: self._hidden(named) for named in config.named_paths()}
        data = [named for named in config.named_paths() if named.is_data and named.value]
        for key, reasons in hidden.items():
            self._unchecked += [f"{key}, since {reason}" for reason in list(reasons.values())[:1]]
        for named in data:
            self._advise(named, hidden[named.key])
        read, has_opened = None, False
        if not hidden.get(config_checks.PRETRAINED):
            with self._checking("the model"):
                read = config_checks.check_model(config, [key for key in hidden if hidden[key]])
        if read is None:
            self._unchecked.append("the fit and the tokenizer, which need the model")
        else:
            tpu = read.tpu.sized()
            devices = (tpu.devices_per_slice or self.processes) * tpu.num_slices
            placed = resolve(read, Reading.NOTHING, Hardware(devices, tpu.chip))
            visible = functools.cache(lambda: _without(placed, hidden, placeholder))
            if tpu.chip:
                with self._checking("the fit"), _short_of(placeholder):
                    logger.info("%s", config_checks.check_fit(visible(), devices, tpu.chip))
            with self._checking("the data as `train` opens it"), _short_of(placeholder):
                resolved = resolve(visible(), Reading.EVERYTHING)
                config_checks.check_data(resolved, absent_mesh(placed, tpu.chip))
                has_opened = True
        for named in () if has_opened else data:
            if set(paths_in(named.value)) - hidden[named.key].keys():
                with self._checking(f"the first record of {named.key}"):
                    config_checks.check_first_records(config, named.key, hidden[named.key])

    def _advise(self, named: NamedPath, hidden: dict[str, str]) -> None:
        for path in hidden:
            if path.startswith(GRAIN) and named.key not in self._missing:
                with self._checking(f"that {path} exists"):
                    import_named(named.key, path.removeprefix(GRAIN))
            elif path.endswith(_COMPRESSED):
                logger.warning(
                    "%s: compressed files are read whole into memory, so a large corpus is "
                    "refused; run `tpuframe prepare` on it first",
                    named.key,
                )

    def _hidden(self, named: NamedPath) -> dict[str, str]:
        reasons = {path: self._why_hidden(path, named.is_data) for path in paths_in(named.value)}
        return {path: reason for path, reason in reasons.items() if reason}

    def _why_hidden(self, path: str, is_data: bool) -> str | None:
        if is_remote(path) and self.dry_run:
            return f"a dry run does not read {path}"
        if is_remote(path) and not _has_credentials():
            return f"reading {path} here needs `gcloud auth application-default login`"
        if path.startswith(GRAIN):
            return f"{path} is your own code"
        if "://" in path or path.startswith(BUILTIN) or self.target == "local" or is_here(path):
            return None
        if path.startswith(("/", "~")) or (is_data and self.target == "gke"):
            return f"{path} is not here, and must be on the hosts"
        return None

    @contextlib.contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        """An outage, or a package that only the hosts have, is no reason to refuse."""
        try:
            yield
            self._checked.append(what)
        except Exception as error:
            lacks_package = isinstance(error.__cause__, ModuleNotFoundError)
            hosts_may_have_it = self.target == "gke" or self.absent_packages
            if isinstance(error, UserError) and not (lacks_package and hosts_may_have_it):
                raise
            refuse_what_hosts_lack(error, self.target, self.absent_packages)
            self._unchecked.append(f"{what}, since {str(error) or type(error).__name__}")


def refuse_what_hosts_lack(error: Exception, target: str, absent_packages: Sequence[str]) -> None:
    """Raises if this error, met in the unpacked bundle, would be met on TPU VMs too."""
    if target != "tpu-vm":
        return
    if isinstance(error, ImportError) and not absent_packages:
        raise UserError(
            f"the hosts would fail with {type(error).__name__}: {error}. Add --requirement for a "
            "package, or --include for a module of your own."
        )
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | os.PathLike):
        file = os.fspath(error.filename)
        # A file outside the bundle may be on the hosts' own disk.
        if "://" not in file and pathlib.Path(file).absolute().is_relative_to(os.getcwd()):
            raise UserError(f"the hosts would not find {file}; send it with --include.")


@contextlib.contextmanager
def _short_of(placeholder: str) -> Iterator[None]:
    """What comes before the first hidden path is checked all the same."""
    try:
        yield
    except UserError as error:
        if placeholder not in str(error):
            raise
        raise LookupError("it needs a path that is left unchecked") from None


def _without(config: RunConfig, hidden: Hidden, placeholder: str) -> RunConfig:
    """The config less its hidden paths. A key that it cannot lose names `placeholder`."""

    def visible(value: Any, paths: dict[str, str]) -> Any:
        if isinstance(value, list | tuple):
            return [kept for item in value if (kept := visible(item, paths))]
        if isinstance(value, dict):
            return (kept := visible(value["path"], paths)) and value | {"path": kept}
        return None if value in paths else value

    def changed(config: RunConfig, key: str, value: Any) -> RunConfig:
        override = parse_overrides([f"{key}={json.dumps(value, ensure_ascii=False)}"])
        return type(config).from_mapping(merge(config.to_mapping(), override))

    for named in [named for named in config.named_paths() if hidden[named.key]]:
        value = visible(named.value, hidden[named.key]) or placeholder
        config = changed(config, named.key, value)
        if value == placeholder and named.key == "data.eval":
            with contextlib.suppress(ConfigError):
                config = changed(config, named.key, None)
    return config


def _has_credentials() -> bool:
    """Without them, the storage client would spend minutes asking for a metadata server."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    named = ("STORAGE_EMULATOR_HOST", "GOOGLE_APPLICATION_CREDENTIALS")
    saved = pathlib.Path(folder, "application_default_credentials.json")
    return any(map(os.environ.get, named)) or saved.exists()
