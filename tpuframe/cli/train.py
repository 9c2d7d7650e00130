"""`tpuframe train`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML or JSON file, or a bundled name")


def run(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod
    from tpuframe.run import load_config
    from tpuframe.run.train import train

    with pod.failing_together():
        train(load_config(args.config, args.overrides))
