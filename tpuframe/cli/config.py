"""`tpuframe config`."""

import argparse

from tpuframe.cli.train import add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    from tpuframe.config import yaml_text
    from tpuframe.run import load_config
    from tpuframe.run.foresight import warn_of_refusals
    from tpuframe.tasks.resolution import Hardware, Reading, resolve

    config = load_config(args.config, args.overrides)
    config = resolve(config, Reading.NOTHING, Hardware.named_by(config.tpu))
    values = config.to_mapping()
    if config.train.epochs:
        values["train"]["steps"] = None  # Only the data can tell.
    print(yaml_text.dump(values), end="", flush=True)
    warn_of_refusals(config, "nothing")
