"""`tpuframe config`."""

import argparse

from tpuframe.cli.train import add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    from tpuframe.config import yaml_text
    from tpuframe.run import load_config
    from tpuframe.run.placement import place, with_placement

    config = load_config(args.config, args.overrides).resolved()
    tpu = config.tpu
    if tpu.devices_per_slice:
        devices = tpu.devices_per_slice * tpu.num_slices
        config = with_placement(config, place(config, devices, tpu.chip))
    print(yaml_text.dump(config.to_mapping()), end="")
