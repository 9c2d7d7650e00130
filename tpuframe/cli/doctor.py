"""`tpuframe doctor`."""

import argparse
import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpuframe.doctor.examination import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help="also check its model, data and fit"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from tpuframe.doctor.examination import Examination
    from tpuframe.parallel import pod

    source, overrides = args.config, args.overrides
    if source is not None and "=" in source and not os.path.isfile(source):
        source, overrides = None, [source, *overrides]
    out = sys.stdout
    examination = Examination(
        lambda f: None if args.json else print(_line(f), file=out, flush=True)
    )
    with pod.failing_together(), contextlib.redirect_stdout(sys.stderr):  # A user's code may print.
        examination.run(source, overrides)
    failed = [finding.name for finding in examination.findings if not finding.ok]
    if examination.speaks and args.json:
        checks = [{"ok": finding.ok, **vars(finding)} for finding in examination.findings]
        print(json.dumps({"ok": not failed, "checks": checks}))
    elif examination.speaks:
        print(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    return 1 if failed else 0


def _line(finding: "Finding") -> str:
    detail = finding.detail.removeprefix(f"{finding.name}: ")
    text = "\n".join(filter(None, [f"{finding.name}: {detail}", finding.remedy]))
    result = finding.result if finding.ok else finding.result.upper()
    return f"{result:<8}" + text.replace("\n", "\n" + " " * 8)
