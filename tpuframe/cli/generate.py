"""`tpuframe generate MODEL`."""

import argparse
import json

from tpuframe.cli import model_arguments
from tpuframe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    parser.add_argument(
        "--text", metavar="T", action="append", default=[], help="an input; may be repeated"
    )
    parser.add_argument("--input", metavar="FILE", help="read data.input_field from a data file")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    model_arguments.add_decoding(parser)


def run(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod

    if not args.text and args.input is None:
        raise UserError("there is nothing to generate from; give --text or --input.")
    for number, text in enumerate(args.text, start=1):
        if any("\ud800" <= character <= "\udfff" for character in text):
            remedy = "convert it, or put it in a file for --input"
            raise UserError(f"--text {number} is not UTF-8; {remedy}.")
    with pod.failing_together():
        results = model_arguments.open_model(args).generate(args.text, args.input)
    for result in results if pod.is_leader() else ():
        # One line for each input, so that the outputs can be pasted beside them.
        print(json.dumps(result) if args.json else "\\n".join(result["output"].splitlines()))
