"""`tpuframe plan`."""

import argparse
import json

from tpuframe.cli import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--dump", metavar="DIR", help="write the optimised HLO, a profile and kernel schedules here"
    )
    parser.add_argument(
        "--fit",
        action="store_true",
        help="search mesh, remat and microbatches for the fastest setting that fits",
    )
    parser.add_argument(
        "--measure", action="store_true", help="also time the step on this machine's TPU"
    )


def run(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod
    from tpuframe.plan.dump import prepare_folder, write_dump
    from tpuframe.plan.text import as_text
    from tpuframe.plan.workflow import load_for_planning, plan_run

    config = load_for_planning(args.config, args.overrides, args.measure)
    folder = prepare_folder(args.dump) if args.dump is not None else None
    plan, summary = plan_run(config, fit=args.fit, measured=args.measure)
    if pod.is_leader():
        print(json.dumps(summary) if args.json else as_text(plan, summary), flush=True)
        if folder:
            write_dump(folder, plan, summary)
