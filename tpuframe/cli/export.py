"""`tpuframe export MODEL OUT_DIR`."""

import argparse

from tpuframe.cli import model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder, local or gs://")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="the type of the weights (default: %(default)s)",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write only a LoRA run's adapter, for PEFT"
    )


def run(args: argparse.Namespace) -> None:
    model_arguments.open_model(args).export(args.out_dir, dtype=args.dtype, adapter=args.adapter)
    print(f"Exported to {args.out_dir}")
