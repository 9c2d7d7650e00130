"""Runs on TPU VMs: creates the slice, ships and starts the run, and on request keeps it going."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import pathlib
import re
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence

from tpuframe.errors import ConfigError, Preempted, RunError, UserError
from tpuframe.launch import bundle, gcloud, rehearsal, ssh_key, worker_commands
from tpuframe.launch.environment import Environment
from tpuframe.launch.local_files import LocalFiles
from tpuframe.launch.request import Check, Request
from tpuframe.launch.tools import ToolError, Tools
from tpuframe.storage import is_remote

logger = logging.getLogger(__name__)

POLL_SECONDS = 30.0
_MAX_FAILED_POLLS = 120
_REGION = re.compile(r"[a-z]+-[a-z]+\d+")
_ROLL_CALLS = 4  # A new host may take a minute to accept ssh.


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
    delete_when_done: bool = False
    max_restarts: int = 3
    include: Sequence[str] = ()
    requirement: Sequence[str] = ()
    gcloud_flag: Sequence[str] = ()
    label: Mapping[str, str] = dataclasses.field(default_factory=dict)
    env: Environment = dataclasses.field(default_factory=Environment)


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
        if zone and _REGION.fullmatch(zone):
            raise UserError(f"--zone: {zone} is a region; give one of its zones, as in {zone}-a.")
        if not zone:
            logger.info("ZONE is a placeholder; give --zone")
        self._name = request.resource_name(options.name)
        is_queued = options.queued or self._tpu.num_slices > 1  # Only a queue joins slices.
        self._resource = gcloud.Resource(
            self._name, zone or "ZONE", options.project, is_queued, options.gcloud_flag
        )
        self._hosts = self._tpu.hosts_per_slice * self._tpu.num_slices
        self._watches = options.watch or options.delete_when_done
        self._is_rented = False
        self._may_be_live = True
        """Whether deleting the slice might end a run."""

    def start(self, check: Check) -> None:
        """Uses the slice of this name if there is one, and otherwise creates it."""
        creation, local = self._creation(), self._checked_files()
        archive = worker_commands.archive_name(self._name)
        with tempfile.TemporaryDirectory() as folder:
            packed = functools.cache(lambda: self._pack(pathlib.Path(folder, archive), local))
            check(local, lambda: self._rehearse(packed(), local))
            if self._tools.dry_run:
                self._describe_dry_run(archive)
                for command in (creation, *self._deployment(archive, local)):
                    self._tools.run(command)
                return
            path = packed()
            ssh_key.make_usable(self._resource.key_file)
            self._announce_bill()
            has_failed = True
            try:
                self._run(self._deployment(str(path), local))
                has_failed = False
            finally:
                self._settle(has_failed)

    def status(self) -> None:
        if self._tools.dry_run:
            self._tools.run(self._resource.describe())
        else:
            state = self._state()
            print(f"{self._name}: {state or 'does not exist'}")
            if state not in gcloud.READY:
                return
        self._show(worker_commands.status(self._name))

    def logs(self) -> None:
        self._show(worker_commands.logs(self._name))

    def stop(self) -> None:
        self._show(worker_commands.stop(self._name))
        if not self._tools.dry_run:
            logger.info("the run has ended; %s is billed until you --delete it", self._name)

    def delete(self) -> None:
        self._tools.run(self._resource.delete())

    def _show(self, script: str) -> None:
        if not self._tools.dry_run:
            ssh_key.make_usable(self._resource.key_file)
        self._tools.show(self._resource.ssh(script), self._options.env.redact)

    def _checked_files(self) -> LocalFiles:
        self._options.env.require_all()
        if self._hosts > 1:
            self._request.require_bucket(f"the run's {self._hosts} hosts share no disk")
        if self._options.delete_when_done:
            self._request.require_bucket("--delete-when-done deletes the slice's disk")
        if self._options.spot or self._options.watch:
            self._request.require_bucket("a slice that is pre-empted loses its disk")
        if not is_remote(output := self._request.output):
            logger.warning("%s is on the slice's disk; copy it off before you --delete", output)
        if self._tpu.simulate:
            logger.warning("tpu.simulate is set, so the workers will train on their CPUs")
        local = self._request.local_files(self._options.include)
        if local.families and "PYTHONPATH" in self._options.env.secret:
            raise UserError("--env PYTHONPATH: give its value, so that your families can be added.")
        bundle.shipped_files(local.files)
        if local.files:
            logger.info("shipping %d local file(s) or folder(s)", len(local.files))
        return local

    def _pack(self, path: pathlib.Path, local: LocalFiles) -> pathlib.Path:
        config = self._request.config
        bundle.write_bundle(
            path,
            config,
            local.files,
            [*local.requirements, *self._options.requirement],
            self._options.env.secret,
            local.families,
            list(config.named_extras()) if config else [],
            local.rewritten,
        )
        return path

    def _rehearse(self, archive: pathlib.Path, local: LocalFiles) -> None:
        orders = rehearsal.Orders(self._words(local), "tpu-vm", self._tools.dry_run)
        env = dataclasses.replace(self._options.env, plain=self._variables(local))
        rehearsal.rehearse_bundle(archive, orders, env)

    def _words(self, local: LocalFiles) -> list[str]:
        return self._request.words_on_worker(f"../{bundle.CONFIG}", local)

    def _variables(self, local: LocalFiles) -> dict[str, str]:
        variables = dict(self._options.env.plain)
        if local.families:  # Entry points are looked for only on Python's path.
            variables["PYTHONPATH"] = ":".join(filter(None, [".", variables.get("PYTHONPATH")]))
        return variables

    def _describe_dry_run(self, archive: str) -> None:
        logger.info("a real launch packs %s from the package, config and files", archive)
        if secrets := self._options.env.secret:
            logger.info("its secrets (%s) are in a file that only you can read", ", ".join(secrets))
        logger.info("it adds %s to ssh-agent, if one is running", self._resource.key_file)
        self._announce_bill()

    def _announce_bill(self) -> None:
        tpu, end = self._tpu, "it is deleted: add --delete to this command"
        if self._options.delete_when_done:
            end = "this command deletes it at the run's end. If you interrupt that, add --delete"
        logger.info(
            "billing: %d x %s (%d chips in all%s) in %s is billed, busy or idle, until %s, "
            "or run: %s",
            tpu.num_slices,
            tpu.accelerator_type,
            tpu.num_slices * math.prod(self._shape),
            ", spot" if self._options.spot else "",
            self._resource.zone,
            end,
            shlex.join(self._resource.delete()),
        )

    def _creation(self) -> list[str]:
        options, size = self._options, (self._tpu, self._chip, self._shape)
        return self._resource.create(*size, options.spot, options.service_account, options.label)

    def _deployment(self, archive: str, local: LocalFiles) -> list[list[str]]:
        words, variables = self._words(local), self._variables(local)
        return [
            self._resource.copy(archive, worker_commands.archive_name(self._name)),
            self._resource.ssh(worker_commands.install(self._name, variables)),
            self._resource.ssh(worker_commands.start(self._name, words, variables)),
        ]

    def _run(self, deployment: list[list[str]]) -> None:
        self._provide()
        if worker_commands.RUNNING not in self._roll_call():
            self._deploy(deployment)
        elif not self._watches:
            raise UserError(f"{self._name} is running already; --stop it first, or --watch it.")
        if self._watches:
            self._watch(deployment)

    def _settle(self, has_failed: bool) -> None:
        """However the command ends, the slice is given back or the user hears that it is not."""
        if not self._is_rented:
            return
        if self._options.delete_when_done and not self._may_be_live:
            if has_failed:  # The logs go with the slice.
                with contextlib.suppress(ToolError):
                    self.logs()
            logger.info("deleting %s", self._name)
            try:
                self.delete()
            except ToolError as error:
                raise ToolError(f"{error} {self._name} may still be billed; --delete it.") from None
        else:
            logger.info("%s is billed until you add --delete to this command", self._name)

    def _state(self) -> str | None:
        try:
            return self._tools.read(self._resource.describe()).strip()
        except ToolError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def _statuses(self) -> list[str]:
        """One for each host. gcloud skips a node that it cannot prepare, and only warns."""
        output = self._tools.read(self._resource.ssh(worker_commands.status(self._name)))
        statuses = worker_commands.parse_statuses(output)
        if len(statuses) < self._hosts:
            raise ToolError(
                f"only {len(statuses)} of the {self._hosts} hosts of {self._name} answer; launch "
                "again in a minute or, if it is of another size than the config's, --delete it."
            )
        return statuses

    def _roll_call(self) -> list[str]:
        for _ in range(_ROLL_CALLS - 1):
            try:
                return self._connect()
            except ToolError as error:
                logger.info("%s Trying again.", error)
                time.sleep(POLL_SECONDS)
        return self._connect()

    def _connect(self) -> list[str]:
        if not ssh_key.exists(self._resource.key_file):  # gcloud makes it for its first ssh.
            self._tools.read(self._resource.ssh("true", hosts="0"))
            ssh_key.make_usable(self._resource.key_file)
        return self._statuses()

    def _provide(self) -> None:
        """Returns once the slice is ready, replacing one that has been lost."""
        state = self._state()
        if state in gcloud.LOST:
            self.delete()
        if state is None or state in gcloud.LOST:
            logger.info("creating %s", self._name)
            self._is_rented = True  # The request outlives a gcloud that is interrupted.
            try:
                self._tools.run(self._creation())
            except ToolError:
                self._is_rented = self._state() is not None
                raise
            self._may_be_live = False
        self._is_rented, announced = True, None
        while (state := self._state()) not in gcloud.READY:
            if state is None or state in (*gcloud.LOST, "STOPPED"):
                raise ToolError(f"{self._name} is {state or 'gone'}; --delete it and launch again.")
            if state != announced:
                logger.info("%s is %s; waiting", self._name, state)
                announced = state
            time.sleep(POLL_SECONDS)

    def _deploy(self, commands: list[list[str]]) -> None:
        *preparations, start = commands
        self._may_be_live = False
        for command in preparations:
            self._tools.run(command)
        self._may_be_live = True
        self._tools.run(start)
        if idle := self._statuses().count(worker_commands.IDLE):
            self._tools.run(self._resource.ssh(worker_commands.abandon(self._name)))
            self._may_be_live = False
            raise ToolError(f"gcloud skipped {idle} of the {self._hosts} hosts; launch again.")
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
                    self._is_rented = False
                    raise RunError(f"{self._name} has been deleted, so the watch ends.")
                if is_replacing or state in gcloud.LOST:
                    logger.warning("%s is %s; replacing it", self._name, state or "gone")
                    is_replacing = True
                    self._provide()
                    is_replacing = False
                    self._deploy(deployment)
                elif state in gcloud.READY:
                    statuses = self._statuses()
                    self._may_be_live = worker_commands.RUNNING in statuses
                    if set(statuses) == {"exited 0"}:
                        break
                    if not self._may_be_live:
                        restarts += self._counts_as_failure(statuses, restarts)
                        self._deploy(deployment)
                failed_polls = 0
            except ToolError as error:  # No capacity yet, or a host going down under the command.
                if (failed_polls := failed_polls + 1) == _MAX_FAILED_POLLS:
                    raise
                logger.warning("%s; trying again", error)
        logger.info("the run has ended")

    def _counts_as_failure(self, statuses: list[str], restarts: int) -> bool:
        """Whether a restart after these statuses is charged to the limit; raises if none is due."""
        summary = ", ".join(sorted(set(statuses)))
        see = "see the logs above" if self._options.delete_when_done else "see --logs"
        if worker_commands.STOPPED in statuses:
            raise Preempted(f"{self._name} was stopped; launch it again to resume")
        if "exited 2" in statuses:
            raise UserError(f"{self._name} refused its config or input; {see}.")
        is_failure = "exited 143" not in statuses
        if is_failure and restarts == self._options.max_restarts:
            raise RunError(f"workers: {summary}; giving up after {restarts} restart(s); {see}.")
        logger.warning("workers: %s; starting the run again", summary)
        return is_failure
