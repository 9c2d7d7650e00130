"""`tpuframe report`."""

import argparse
import importlib.util
import logging
import os

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="a .png, .svg or .pdf (default: report.png, in the run directory if only one)",
    )


def run(args: argparse.Namespace) -> None:
    from tpuframe.run.comparison import comparison
    from tpuframe.run.report import write_report

    is_single = len(args.run_dirs) == 1
    draws = args.out or importlib.util.find_spec("matplotlib")
    if not (is_single and draws):
        print(comparison(args.run_dirs), flush=True)
    if not draws:
        logger.info("to draw the curves too, run: pip install matplotlib")
        return
    out = args.out or os.path.join(args.run_dirs[0] if is_single else "", "report.png")
    write_report(args.run_dirs, out)
    print(out)
