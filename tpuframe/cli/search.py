"""`tpuframe search MODEL CORPUS --queries FILE`."""

import argparse
from typing import TYPE_CHECKING

from tpuframe.cli import model_arguments
from tpuframe.errors import UserError

if TYPE_CHECKING:
    from tpuframe.file_jobs.job import FileJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    parser.add_argument(
        "file",
        metavar="CORPUS",
        help="the documents: a data file, a BEIR folder, or what `tpuframe embed` wrote",
    )
    parser.add_argument(
        "--queries", metavar="FILE", required=True, help="a data file or a BEIR folder of queries"
    )
    parser.add_argument(
        "--top", metavar="K", type=int, help="the results for each query: 10, or all candidates"
    )
    parser.add_argument(
        "--candidates", metavar="FILE", help="rerank these results of a first stage"
    )
    parser.add_argument(
        "--out",
        metavar="OUT",
        help="a .jsonl, a .parquet, or a .trec for a TREC run; the same command resumes it",
    )
    parser.set_defaults(other_formats=", or .trec for a TREC run")


def check(args: argparse.Namespace) -> None:
    model_arguments.check_job(args, _job)


def run(args: argparse.Namespace) -> None:
    model_arguments.run_job(args, _job)


def _job(args: argparse.Namespace) -> "FileJob":
    from tpuframe.file_jobs.result_files import check_unused

    if args.top is not None and args.top < 1:
        raise UserError(f"--top must be at least 1, got {args.top}.")
    if args.out is not None:
        check_unused(args.out, args.queries)
    model = model_arguments.open_model(args)
    return model.search(args.file, args.queries, args.candidates, args.top, args.out)
