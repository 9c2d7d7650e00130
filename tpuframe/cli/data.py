"""`tpuframe data CONFIG`."""

import argparse

from tpuframe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file or a bundled config's name")
    parser.add_argument(
        "--rows", metavar="N", type=int, default=3, help="rows to show (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    from tpuframe.run import load_config

    if args.rows < 0:
        raise UserError(f"--rows must be 0 or more, got {args.rows}.")
    for text in load_config(args.config, args.overrides).preview(args.rows):
        print(text, flush=True)
