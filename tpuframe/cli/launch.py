"""`tpuframe launch`."""

import argparse
from collections.abc import Callable
from typing import Any

from tpuframe.cli import train
from tpuframe.errors import UserError

_LOCAL, _TPU_VM, _GKE = ("local",), ("tpu-vm",), ("gke",)
_CLOUD = _TPU_VM + _GKE
_SWITCH = {"action": "store_true", "default": None}
_REPEATED = {"action": "append"}


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up")
        return int(text)

    return parse


# Each flag: the targets that take it, its help, and the rest of its definition.
_FLAGS: dict[str, tuple[tuple[str, ...], str, dict[str, Any]]] = {
    "processes": (_LOCAL, "default: the slice's hosts, or 2", {"type": _at_least(1)}),
    "max_restarts": (_LOCAL + _CLOUD, "default: 3, and 20 on GKE", {"type": _at_least(0)}),
    "name": (_CLOUD, "of the slice or JobSet; default: derived from run_dir", {}),
    "spot": (_CLOUD, "use spot capacity", _SWITCH),
    "service_account": (_CLOUD, "the identity that reaches the bucket", {}),
    "zone": (_TPU_VM, "such as us-east5-a", {}),
    "project": (_TPU_VM, "default: gcloud's", {}),
    "queued": (_TPU_VM, "wait for capacity as a queued resource", _SWITCH),
    "watch": (_TPU_VM, "stay, replace a pre-empted slice and resume", _SWITCH),
    "include": (_TPU_VM, "another file, folder or glob to ship", _REPEATED),
    "requirement": (_TPU_VM, "another package to install", _REPEATED),
    "image": (_GKE, "built from tpuframe's Dockerfile", {}),
    "namespace": (_GKE, "default: kubectl's", {}),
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
    parser.add_argument("--on", required=True, choices=_LOCAL + _CLOUD, help="where to run")
    parser.add_argument("--dry-run", action="store_true", help="print the commands or manifest")
    for name, (targets, summary, definition) in _FLAGS.items():
        parser.add_argument(_flag(name), help=f"{', '.join(targets)}: {summary}", **definition)
    actions = parser.add_mutually_exclusive_group()
    for name, summary in _ACTIONS.items():
        summary = f"{', '.join(_CLOUD)}: {summary}"
        actions.add_argument(
            _flag(name), dest="action", action="store_const", const=name, help=summary
        )


def run(args: argparse.Namespace) -> None:
    given = {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}
    for name in [*given, *filter(None, [args.action])]:
        targets = _FLAGS[name][0] if name in _FLAGS else _CLOUD
        if args.on not in targets:
            raise UserError(f"{_flag(name)} is for --on {' or '.join(targets)}, not {args.on}.")
    if args.on in _TPU_VM and "max_restarts" in given and not args.watch:
        raise UserError("--max-restarts needs --watch, which is what restarts a run on TPU VMs.")

    from tpuframe.launch import gke, local, tpu_vm
    from tpuframe.launch.request import Request
    from tpuframe.launch.tools import Tools

    if args.on in _LOCAL:
        local.launch(args.config, args.overrides, args.dry_run, **given)
        return
    request, tools = Request.load(args.config, args.overrides), Tools(args.dry_run)
    launched = (
        gke.GkeRun(request, gke.Options(**given), tools)
        if args.on in _GKE
        else tpu_vm.TpuVmRun(request, tpu_vm.Options(**given), tools)
    )
    getattr(launched, args.action or "start")()


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
