"""`tpuframe predict RUN_DIR FILE`."""

import argparse
from typing import TYPE_CHECKING

from tpuframe.cli import model_arguments
from tpuframe.errors import UserError

if TYPE_CHECKING:
    from tpuframe.file_jobs.job import FileJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser, metavar="RUN_DIR")
    model_arguments.add_file(parser)
    parser.add_argument("--top", metavar="K", type=int, help="items to list for each record (10)")
    parser.add_argument(
        "--events",
        metavar="LOG",
        help="for a sequential run, events to add to its users' histories",
    )
    model_arguments.add_out(parser)


def check(args: argparse.Namespace) -> None:
    model_arguments.check_job(args, _job)


def run(args: argparse.Namespace) -> None:
    model_arguments.run_job(args, _job)


def _job(args: argparse.Namespace) -> "FileJob":
    if args.top is not None and args.top < 1:
        raise UserError(f"--top must be at least 1, not {args.top}.")
    return model_arguments.open_model(args).predict(args.file, args.top, events=args.events)
