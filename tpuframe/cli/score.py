"""`tpuframe score MODEL FILE`."""

import argparse
import csv
from typing import TYPE_CHECKING

from tpuframe.cli import model_arguments
from tpuframe.errors import UserError

if TYPE_CHECKING:
    from tpuframe.file_jobs.job import FileJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    model_arguments.add_file(parser)
    parser.add_argument(
        "--choices",
        metavar="A,B,...",
        help='score these instead of each record\'s target; one with a comma goes in "quotes"',
    )
    model_arguments.add_out(parser)


def check(args: argparse.Namespace) -> None:
    model_arguments.check_job(args, _job)


def run(args: argparse.Namespace) -> None:
    model_arguments.run_job(args, _job)


def _job(args: argparse.Namespace) -> "FileJob":
    choices = () if args.choices is None else _choices(args.choices)
    return model_arguments.open_model(args).score(args.file, choices)


def _choices(text: str) -> list[str]:
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    choices = [choice.strip() for row in rows for choice in row]
    if not choices or not all(choices):
        raise UserError(f"--choices {text!r} has an empty choice; write them as in yes,no.")
    return choices
