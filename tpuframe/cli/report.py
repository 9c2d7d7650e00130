"""`tpuframe report`."""

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="a .png, .svg or .pdf (default: report.png, in the run directory if only one)",
    )


def run(args: argparse.Namespace) -> None:
    from tpuframe.run.report import write_report

    out = args.out or os.path.join(
        args.run_dirs[0] if len(args.run_dirs) == 1 else "", "report.png"
    )
    write_report(args.run_dirs, out)
    print(out)
