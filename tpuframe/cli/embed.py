"""`tpuframe embed MODEL FILE`."""

import argparse
from typing import TYPE_CHECKING

from tpuframe.cli import model_arguments

if TYPE_CHECKING:
    from tpuframe.file_jobs.job import FileJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    model_arguments.add_file(parser)
    model_arguments.add_out(parser, required=True)
    parser.add_argument(
        "--pool",
        choices=("mean", "first", "none"),
        default="mean",
        help="the mean over an input's tokens (the default), the first one's vector, or all",
    )


def check(args: argparse.Namespace) -> None:
    model_arguments.check_job(args, _job)


def run(args: argparse.Namespace) -> None:
    model_arguments.run_job(args, _job)


def _job(args: argparse.Namespace) -> "FileJob":
    return model_arguments.open_model(args).embed(args.file, args.pool)
