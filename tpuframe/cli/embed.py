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
        help="the mean of the encoder's outputs, the first of them, or all. The default is an "
        "embedder's own vector, and otherwise the mean",
    )
    parser.add_argument(
        "--prompt", metavar="NAME", help="the prefix to use, such as query or document"
    )


def check(args: argparse.Namespace) -> None:
    model_arguments.check_job(args, _job)


def run(args: argparse.Namespace) -> None:
    model_arguments.run_job(args, _job)


def _job(args: argparse.Namespace) -> "FileJob":
    return model_arguments.open_model(args).embed(args.file, args.pool, args.prompt)
