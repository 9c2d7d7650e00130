"""`tpuframe train`."""

import argparse
import time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML or JSON file, or a bundled name")


def run(args: argparse.Namespace) -> None:
    began = time.monotonic()
    from tpuframe.parallel import pod
    from tpuframe.run import load_config
    from tpuframe.run.train import train
    from tpuframe.storage import naming_outages
    from tpuframe.training.startup import Stopwatch

    with pod.failing_together(), naming_outages():
        config = load_config(args.config, args.overrides)
        train(config, Stopwatch({"imports": time.monotonic() - began}))
