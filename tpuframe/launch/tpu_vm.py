"""Runs on TPU VMs: creates the slice, ships and starts the run, and on request keeps it going."""

import dataclasses
import logging
import os
import pathlib
import tempfile
import time
from collections.abc import Sequence

from tpuframe.errors import ConfigError, Preempted, RunError, UserError
from tpuframe.launch import gcloud, worker_commands
from tpuframe.launch.bundle import write_bundle
from tpuframe.launch.local_files import LocalFiles, find_local_files
from tpuframe.launch.request import Request
from tpuframe.launch.tools import ToolError, Tools
from tpuframe.storage import is_remote

logger = logging.getLogger(__name__)

POLL_SECONDS = 30.0
_MAX_FAILED_POLLS = 120


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `tpuframe launch --on tpu-vm`."""

    name: str | None = None
    zone: str | None = None
    project: str | None = None
    service_account: str | None = None
    queued: bool = False
    spot: bool = False
    watch: bool = False
    max_restarts: int = 3
    include: Sequence[str] = ()
    requirement: Sequence[str] = ()


class TpuVmRun:
    def __init__(self, request: Request, options: Options, tools: Tools) -> None:
        self._request, self._options, self._tools = request, options, tools
        self._tpu, self._chip, self._shape = request.cloud_slice()
        if self._chip.name not in gcloud.RUNTIMES:
            message = f"{self._chip.name} is not offered as a TPU VM; use --on gke."
            raise ConfigError([("tpu.tpu_version", message)])
        zone = options.zone or os.environ.get("CLOUDSDK_COMPUTE_ZONE")
        if not zone and not tools.dry_run:
            raise UserError("--zone is required, as in --zone us-east5-a.")
        if not zone:
            logger.info("ZONE is a placeholder; give --zone")
        self._name = request.resource_name(options.name)
        is_queued = options.queued or self._tpu.num_slices > 1  # Only a queue joins slices.
        self._resource = gcloud.Resource(self._name, zone or "ZONE", options.project, is_queued)
        self._hosts = self._tpu.hosts_per_slice * self._tpu.num_slices

    def start(self) -> None:
        """Uses the slice of this name if there is one, and otherwise creates it."""
        local = self._checked_files()
        archive = worker_commands.archive_name(self._name)
        if self._tools.dry_run:
            logger.info("a real launch packs %s from the package, config and files", archive)
            for command in (self._creation(), *self._deployment(archive, local)):
                self._tools.run(command)
            return
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, archive)
            requirements = [*local.requirements, *self._options.requirement]
            write_bundle(path, self._request.config, local.files, requirements)
            deployment = self._deployment(str(path), local)
            self._provide()
            if worker_commands.RUNNING not in self._statuses():
                self._deploy(deployment)
            elif not self._options.watch:
                raise UserError(f"{self._name} is running already; --stop it first, or --watch it.")
            if self._options.watch:
                self._watch(deployment)

    def status(self) -> None:
        if self._tools.dry_run:
            self._tools.run(self._resource.describe())
        else:
            state = self._state()
            print(f"{self._name}: {state or 'does not exist'}")
            if state not in gcloud.READY:
                return
        self._tools.run(self._resource.ssh(worker_commands.status(self._name)), is_result=True)

    def logs(self) -> None:
        self._tools.run(self._resource.ssh(worker_commands.logs(self._name)), is_result=True)

    def stop(self) -> None:
        self._tools.run(self._resource.ssh(worker_commands.stop(self._name)))
        self._remind_of_bill()

    def delete(self) -> None:
        self._tools.run(self._resource.delete())

    def _checked_files(self) -> LocalFiles:
        if self._hosts > 1:
            self._request.require_bucket(f"the run's {self._hosts} hosts share no disk")
        if self._options.spot or self._options.watch:
            self._request.require_bucket("a slice that is pre-empted loses its disk")
        if self._tpu.simulate:
            logger.warning("tpu.simulate is set, so the workers will train on their CPUs")
        local = find_local_files(self._request.config, self._options.include)
        if local.missing and not self._tools.dry_run:
            raise ConfigError(local.missing)
        for key, message in local.missing:
            logger.warning("%s: %s", key, message)
        if local.files:
            logger.info("shipping %d local file(s) or folder(s)", len(local.files))
        return local

    def _creation(self) -> list[str]:
        spot, account = self._options.spot, self._options.service_account
        return self._resource.create(self._tpu, self._chip, self._shape, spot, account)

    def _deployment(self, archive: str, local: LocalFiles) -> list[list[str]]:
        run_dir = self._request.config.run_dir
        if not is_remote(run_dir) and run_dir[0] not in "/~":
            run_dir = f"~/{run_dir}"  # Each launch replaces the folder that training starts in.
        words = [word for word in self._request.overrides if not word.startswith("run_dir=")]
        overrides = [*words, *local.overrides, f"run_dir={run_dir}"]
        return [
            self._resource.copy(archive, worker_commands.archive_name(self._name)),
            self._resource.ssh(worker_commands.install(self._name)),
            self._resource.ssh(worker_commands.start(self._name, overrides)),
        ]

    def _state(self) -> str | None:
        try:
            return self._tools.read(self._resource.describe()).strip()
        except ToolError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def _statuses(self) -> list[str]:
        output = self._tools.read(self._resource.ssh(worker_commands.status(self._name)))
        return worker_commands.parse_statuses(output)

    def _provide(self) -> None:
        """Returns once the slice is ready, replacing one that has been lost."""
        state = self._state()
        if state in gcloud.LOST:
            self.delete()
        if state is None or state in gcloud.LOST:
            logger.info("creating %s", self._name)
            self._tools.run(self._creation())
        announced = None
        while (state := self._state()) not in gcloud.READY:
            if state is None or state in (*gcloud.LOST, "STOPPED"):
                raise ToolError(f"{self._name} is {state or 'gone'}; --delete it and launch again.")
            if state != announced:
                logger.info("%s is %s; waiting", self._name, state)
                announced = state
            time.sleep(POLL_SECONDS)

    def _deploy(self, commands: list[list[str]]) -> None:
        for command in commands:
            self._tools.run(command)
        logger.info(
            "started %s on %d host(s); add --status, --logs, --stop or --delete to this command",
            self._name,
            self._hosts,
        )

    def _watch(self, deployment: list[list[str]]) -> None:
        """Until the run ends, replaces a lost slice and restarts a run that has died."""
        restarts = failed_polls = 0
        is_replacing = False
        while True:
            time.sleep(POLL_SECONDS)
            try:
                state = self._state()
                if state is None and not is_replacing:
                    raise RunError(f"{self._name} has been deleted, so the watch ends.")
                if is_replacing or state in gcloud.LOST:
                    logger.warning("%s is %s; replacing it", self._name, state or "gone")
                    is_replacing = True
                    self._provide()
                    is_replacing = False
                    self._deploy(deployment)
                elif state in gcloud.READY:
                    statuses = self._statuses()
                    if statuses.count("exited 0") == self._hosts:
                        break
                    if statuses and worker_commands.RUNNING not in statuses:
                        restarts += self._counts_as_failure(statuses, restarts)
                        self._deploy(deployment)
                failed_polls = 0
            except ToolError as error:  # No capacity yet, or a host going down under the command.
                if (failed_polls := failed_polls + 1) == _MAX_FAILED_POLLS:
                    raise
                logger.warning("%s; trying again", error)
        self._remind_of_bill()

    def _counts_as_failure(self, statuses: list[str], restarts: int) -> bool:
        """Whether a restart after these statuses is charged to the limit; raises if none is due."""
        summary = ", ".join(sorted(set(statuses)))
        if worker_commands.STOPPED in statuses:
            raise Preempted(f"{self._name} was stopped; launch it again to resume")
        if "exited 2" in statuses:
            raise UserError(f"{self._name} refused its config or input; see --logs.")
        is_failure = "exited 143" not in statuses
        if is_failure and restarts == self._options.max_restarts:
            raise RunError(
                f"workers: {summary}; giving up after {restarts} restart(s). See --logs."
            )
        logger.warning("workers: %s; starting the run again", summary)
        return is_failure

    def _remind_of_bill(self) -> None:
        if not self._tools.dry_run:
            logger.info("the run has ended; %s is billed until you --delete it", self._name)
