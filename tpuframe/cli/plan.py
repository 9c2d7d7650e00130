"""`tpuframe plan`."""

import argparse
import contextlib
import json
import math

from tpuframe.cli import train
from tpuframe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--dump", metavar="DIR", help="write the program here and, with the compiler, its profile"
    )
    parser.add_argument(
        "--price",
        type=_price,
        metavar="USD",
        help="the price of one chip for an hour, to give the cost in money",
    )
    parser.add_argument(
        "--generate", action="store_true", help="plan decoding, as `generate` runs it, not training"
    )
    parser.add_argument(
        "--fit",
        action="store_true",
        help="search mesh, remat and microbatches for the fastest setting that fits",
    )
    parser.add_argument(
        "--measure", action="store_true", help="also time the step on this machine's TPU"
    )


def _price(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected US dollars a chip-hour, such as 1.20, got {text!r}")


def run(args: argparse.Namespace) -> None:
    from tpuframe import hub

    with hub.fetching("headers"):
        _plan(args)


def _plan(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod
    from tpuframe.plan import generation
    from tpuframe.plan.dump import prepare_folder, write_dump
    from tpuframe.plan.text import as_text
    from tpuframe.plan.workflow import load_for_planning, plan_run
    from tpuframe.run.foresight import warn_of_refusals

    if args.generate and (args.fit or args.measure):
        raise UserError("--fit and --measure are for the train step; drop them or --generate.")
    config = load_for_planning(args.config, args.overrides, args.measure)
    folder = prepare_folder(args.dump) if args.dump is not None else None
    if args.generate:
        decoding = generation.plan_generation(config, args.price)
        print(json.dumps(decoding.summary) if args.json else generation.as_text(decoding.summary))
        if folder:
            generation.write_dump(folder, decoding)
        return
    plan, summary = plan_run(config, fit=args.fit, measured=args.measure, price=args.price)
    if pod.is_leader():
        print(json.dumps(summary) if args.json else as_text(plan, summary), flush=True)
        if folder:
            write_dump(folder, plan, summary)
        # A plan of a preset needs no network. One of a pretrained model has used it already.
        has_model = any(named.is_model and named.value for named in config.named_paths())
        warn_of_refusals(config, "headers" if has_model else "nothing")
