"""`tpuframe export RUN_DIR OUT_DIR`."""

import argparse

from tpuframe.cli import model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser, metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder, local or gs://")


def run(args: argparse.Namespace) -> None:
    model_arguments.open_model(args).export(args.out_dir)
    print(f"Exported to {args.out_dir}")
