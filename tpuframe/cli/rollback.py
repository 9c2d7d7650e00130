"""`tpuframe rollback`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run that is not training now")
    parser.add_argument("step", metavar="STEP", type=int, help="the checkpoint to go back to")


def run(args: argparse.Namespace) -> None:
    from tpuframe.checkpoint.rollback import roll_back
    from tpuframe.storage import naming_outages, to_path

    with naming_outages():
        aside = roll_back(to_path(args.run_dir), args.step)
    moved = f"The later checkpoints are in {aside}" if aside else "There is no later checkpoint"
    print(f"{moved}. The run's command now resumes from step {args.step}.")
