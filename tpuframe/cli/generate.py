"""`tpuframe generate MODEL`."""

import argparse
import json
from typing import TYPE_CHECKING

from tpuframe.cli import model_arguments
from tpuframe.errors import UserError

if TYPE_CHECKING:
    from tpuframe.file_jobs.job import FileJob


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    parser.add_argument(
        "--text", metavar="T", action="append", default=[], help="an input; may be repeated"
    )
    parser.add_argument("--input", metavar="FILE", help="read data.input_field from a data file")
    model_arguments.add_out(parser)
    parser.add_argument("--json", action="store_true", help="one JSON object a line, with the ids")
    parser.add_argument(
        "--n-best", metavar="N", type=int, help="add the N best beams and their scores, as JSON"
    )
    parser.add_argument("--allowed", metavar="FILE", help="write only the lines of this text file")
    model_arguments.add_decoding(parser)


def check(args: argparse.Namespace) -> None:
    model_arguments.check_job(args, _job)


def run(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod

    if args.out is not None:
        return model_arguments.run_job(args, _job)
    with pod.failing_together():
        for _, pair, new in _job(args).results():
            # One line for each input, so that the outputs can be pasted beside them.
            line = "\\n".join(new["output"].splitlines())
            if args.json or args.n_best:
                line = json.dumps({"input": pair.input, **new})
            if pod.is_leader():
                print(line, flush=True)


def _job(args: argparse.Namespace) -> "FileJob":
    if not args.text and args.input is None:
        raise UserError("there is nothing to generate from; give --text or --input.")
    for number, text in enumerate(args.text, start=1):
        if any("\ud800" <= character <= "\udfff" for character in text):
            remedy = "convert it, or put it in a file for --input"
            raise UserError(f"--text {number} is not UTF-8; {remedy}.")
    model = model_arguments.open_model(args)
    return model.generate(
        args.text, args.input, args.n_best, with_ids=args.json, allowed=args.allowed
    )
