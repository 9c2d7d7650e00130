"""`tpuframe launch`."""

import argparse
import importlib
import logging
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpuframe import cli
from tpuframe.cli import train
from tpuframe.config.sources import bundled_configs
from tpuframe.errors import UserError
from tpuframe.launch.environment import SECRET_NAME, Environment

if TYPE_CHECKING:
    from tpuframe.launch.local_files import LocalFiles

logger = logging.getLogger(__name__)

FILE_JOBS = ("generate", "score", "embed", "search", "predict")
_OTHER_COMMANDS = ("doctor", *FILE_JOBS)
_LOCAL, _TPU_VM, _GKE = ("local",), ("tpu-vm",), ("gke",)
_CLOUD = _TPU_VM + _GKE
_VARIABLE = re.compile(r"([A-Z][A-Z0-9_]+)=")
_TAKE_PAIRS = ("--env", "--label", "--node-selector")
_OVERRIDE = re.compile(r"[a-z_]+(\.[^=]+)?=")
_SWITCH = {"action": "store_true", "default": None}
_REPEATED = {"action": "append"}


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up")
        return int(text)

    return parse


def _pair(text: str) -> tuple[str, str]:
    key, is_pair, value = text.partition("=")
    if not is_pair:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, value


_PAIRS = {"type": _pair, "metavar": "K=V", **_REPEATED}

# Each flag: the targets that take it, its help, and the rest of its definition.
_FLAGS: dict[str, tuple[tuple[str, ...], str, dict[str, Any]]] = {
    "processes": (_LOCAL, "default: the slice's hosts, or 2", {"type": _at_least(1)}),
    "max_restarts": (_LOCAL + _CLOUD, "default: 3, and 20 on GKE", {"type": _at_least(0)}),
    "env": (
        _LOCAL + _CLOUD,
        "a variable for the hosts; with no value, this shell's, which is kept secret",
        {"metavar": "KEY[=VALUE]", **_REPEATED},
    ),
    "chips_per_host": (_LOCAL + _GKE, "4 where xpk made a v5e-8 or v6e-8", {"type": _at_least(1)}),
    "label": (_CLOUD, "of the slice or JobSet, such as a Kueue queue", _PAIRS),
    "delete_when_done": (_CLOUD, "give the slice back at the end; on tpu-vm, watches", _SWITCH),
    "name": (_CLOUD, "of the slice or JobSet; default: derived from run_dir", {}),
    "spot": (_CLOUD, "use spot capacity", _SWITCH),
    "service_account": (_CLOUD, "the identity that reaches the bucket", {}),
    "zone": (_TPU_VM, "such as us-east5-a", {}),
    "project": (_TPU_VM, "default: gcloud's", {}),
    "queued": (_TPU_VM, "wait for capacity as a queued resource", _SWITCH),
    "watch": (_TPU_VM, "stay, replace a pre-empted slice and resume", _SWITCH),
    "gcloud_flag": (_TPU_VM, "such as --reserved", {"metavar": "FLAG", **_REPEATED}),
    "include": (_TPU_VM, "another file, folder or glob to ship", _REPEATED),
    "requirement": (_TPU_VM, "another package to install", _REPEATED),
    "image": (_GKE, "built from tpuframe's Dockerfile", {}),
    "namespace": (_GKE, "default: kubectl's", {}),
    "node_selector": (_GKE, "another label that the nodes must have", _PAIRS),
    "placement_policy": (_GKE, "the node pool's, for v7x", {}),
}
_ACTIONS = {
    "status": "show the state of the slice and the run",
    "logs": "show the end of each host's log",
    "stop": "save a checkpoint and end the run",
    "delete": "give the slice back",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.epilog = (
        f"To launch another command, put it first: {', '.join(_OTHER_COMMANDS)}. For example: "
        "tpuframe launch generate MODEL --input FILE --out OUT.jsonl --on local"
    )
    _add_flags(parser)


def parse(
    parser: argparse.ArgumentParser, words: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """With another command in front, the words that are not `launch`'s are that command's."""
    joined: list[str] = []
    for word in words:  # argparse would take this flag's value for a flag.
        joined += [f"{joined.pop()}={word}" if joined[-1:] == ["--gcloud-flag"] else word]
    _refuse_stray_secrets(parser, joined)
    parser.set_defaults(command="train")
    if not joined or joined[0] not in _OTHER_COMMANDS or os.path.isfile(joined[0]):
        return parser.parse_known_intermixed_args(joined)
    command, *rest = joined
    parser.set_defaults(command=command)
    if command not in FILE_JOBS:
        return parser.parse_known_intermixed_args(rest)
    own = argparse.ArgumentParser(prog=f"{parser.prog} {command}", allow_abbrev=False)
    own.epilog = f"The other arguments are those of `tpuframe {command}`."
    _add_flags(own)
    args, rest = own.parse_known_args(rest)
    args.command, args.words, args.job = command, rest, cli._parse([command, *rest])[1]
    return args, []


def _refuse_stray_secrets(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Any later error would repeat the word."""
    for earlier, before, word in zip(["", "", *words], ["", *words], words, strict=False):
        if word.startswith(("-", "gs://")) or _OVERRIDE.match(word) or os.path.exists(word):
            continue
        stray = _VARIABLE.match(word)
        if stray and SECRET_NAME.search(stray[1]) and before not in _TAKE_PAIRS:
            parser.error(f"{stray[1]} is no config key; give each variable an --env of its own")
        name = before if earlier == "--env" else before.partition("--env=")[2]
        is_model = words[0] in FILE_JOBS and "/" in word  # It may be on the hub.
        is_config = word.removesuffix(".yaml") in bundled_configs()
        if name and "=" not in name and not is_model and not is_config:
            parser.error("the word after `--env KEY` is no config or file; write --env KEY=VALUE")


def run(args: argparse.Namespace) -> None:
    given = _given_flags(args)

    from tpuframe.doctor.preflight import Preflight
    from tpuframe.launch import gke, local, tpu_vm
    from tpuframe.launch.rehearsal import NOTHING_STARTED
    from tpuframe.launch.request import FileJobRequest, Request, RunRequest
    from tpuframe.launch.tools import Tools

    given["env"] = env = Environment.parse(given.get("env", ()))
    simulated = ["tpu.simulate=true"] if args.on in _LOCAL else []
    request: Request
    if args.command in FILE_JOBS:
        parsed = vars(args.job) | {"overrides": [*args.job.overrides, *simulated]}
        request = FileJobRequest.load(args.command, [*args.words, *simulated], parsed)
    else:
        request = RunRequest.load(args.command, args.config, [*args.overrides, *simulated])

    def check(files: "LocalFiles", as_the_hosts: Callable[[], None]) -> None:
        if given.get("spot") and request.config and not request.config.train.checkpoint_seconds:
            logger.warning(
                "spot capacity ends too abruptly for a save; set train.checkpoint_seconds"
            )
        if args.no_check:
            for key, message in files.missing:
                logger.warning("%s: %s", key, message)
        else:
            as_the_hosts()

    def check_here(files: "LocalFiles") -> None:
        """A local pod's workers have all that this process has."""
        check_job = job_check(args.command, getattr(args, "job", args))
        processes = args.processes or local.DEFAULT_PROCESSES
        try:
            with env.for_the_hub():
                Preflight(request, args.on, args.dry_run, check_job, processes=processes)(files)
        except UserError as error:
            raise UserError(f"{error}\n{NOTHING_STARTED}") from None

    if args.on in _LOCAL:
        local.launch(request, args.dry_run, lambda x: check(x, lambda: check_here(x)), **given)
        return
    launched = (
        gke.GkeRun(request, gke.Options(**given), Tools(args.dry_run))
        if args.on in _GKE
        else tpu_vm.TpuVmRun(request, tpu_vm.Options(**given), Tools(args.dry_run))
    )
    if args.action:
        getattr(launched, args.action)()
    else:
        launched.start(check)


def job_check(command: str, args: argparse.Namespace) -> Callable[[str | None], None]:
    """How a job over files checks itself, given its output if that may be read."""

    def check(out: str | None) -> None:
        job = argparse.Namespace(**vars(args) | {"out": out})
        importlib.import_module(f"{cli.__name__}.{command}").check(job)

    return check


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--on", required=True, choices=_LOCAL + _CLOUD, help="where to run")
    parser.add_argument("--dry-run", action="store_true", help="print the commands or manifest")
    parser.add_argument(
        "--no-check", action="store_true", help="do not check the model, data and fit first"
    )
    for name, (targets, summary, definition) in _FLAGS.items():
        parser.add_argument(_flag(name), help=f"{', '.join(targets)}: {summary}", **definition)
    actions = parser.add_mutually_exclusive_group()
    for name, summary in _ACTIONS.items():
        summary = f"{', '.join(_CLOUD)}: {summary}"
        actions.add_argument(
            _flag(name), dest="action", action="store_const", const=name, help=summary
        )


def _given_flags(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    for name in [*given, *filter(None, [args.action])]:
        targets = _FLAGS[name][0] if name in _FLAGS else _CLOUD
        if args.on not in targets:
            raise UserError(f"{_flag(name)} is for --on {' or '.join(targets)}, not {args.on}.")
    is_watched = args.watch or args.delete_when_done
    if args.on in _TPU_VM and "max_restarts" in given and not is_watched:
        raise UserError("--max-restarts needs --watch, which is what restarts a run on TPU VMs.")
    for name in given.keys() & {"label", "node_selector"}:
        pairs, given[name] = given[name], dict(given[name])
        if len(pairs) > len(given[name]):
            raise UserError(f"{_flag(name)}: a key is given twice; keep one.")
    return ({"max_restarts": 0} if args.command == "doctor" else {}) | given


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
