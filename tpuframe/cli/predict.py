"""`tpuframe predict RUN_DIR FILE`."""

import argparse

from tpuframe.cli import model_arguments
from tpuframe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser, metavar="RUN_DIR")
    parser.add_argument("file", metavar="FILE", help="a data file, a folder or a glob")
    parser.add_argument("--top", metavar="K", type=int, help="items to list for each record (10)")
    parser.add_argument("--out", metavar="OUT", help="write here; the same command resumes it")


def run(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod

    if args.top is not None and args.top < 1:
        raise UserError(f"--top must be at least 1, not {args.top}.")
    with pod.failing_together():
        model_arguments.open_model(args).predict(args.file, args.top).run(args.out)
