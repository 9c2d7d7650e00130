"""`tpuframe train`."""

import argparse
import contextlib
import gc
import sys
import time
from collections.abc import Iterator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML or JSON file, or a bundled name")


def run(args: argparse.Namespace) -> None:
    began = time.monotonic()
    is_first_import = "tpuframe.run" not in sys.modules
    with _never_collected() if is_first_import else contextlib.nullcontext():
        from tpuframe.parallel import pod
        from tpuframe.run import load_config
        from tpuframe.run.train import train
        from tpuframe.storage import naming_outages
        from tpuframe.training.startup import Stopwatch

    with pod.failing_together(), naming_outages():
        config = load_config(args.config, args.overrides)
        train(config, Stopwatch({"imports": time.monotonic() - began}))


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """Modules last for good, and a start would spend a second searching them for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
