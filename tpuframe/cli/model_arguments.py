"""What the commands that take a MODEL share. Each flag is short for a config override."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpuframe.tasks.config import TrainedModel

_KEYS = {
    "checkpoint": "model.checkpoint",
    "metrics": "eval.metrics",
    "samples": "eval.samples",
    "beams": "generate.beams",
    "max_new_tokens": "generate.max_new_tokens",
    "length_penalty": "generate.length_penalty",
    "temperature": "generate.temperature",
    "top_k": "generate.top_k",
    "top_p": "generate.top_p",
    "seed": "seed",
}


def add_model(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    parser.add_argument(
        "model", metavar=metavar, help="a run directory, a Hugging Face folder or a hub name"
    )
    parser.add_argument(
        "--checkpoint", metavar="STEP", help="of a run: latest (the default), best or a step"
    )


def add_decoding(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding (greedy by default)")
    group.add_argument("--max-new-tokens", metavar="N", help="the longest output, EOS included")
    group.add_argument("--beams", metavar="N", help="search with this many beams")
    group.add_argument("--length-penalty", metavar="X", help="higher favours longer beams (1.0)")
    group.add_argument("--temperature", metavar="X", help="sample at this temperature")
    group.add_argument("--top-k", metavar="N", help="sample among the N likeliest tokens")
    group.add_argument("--top-p", metavar="X", help="sample among the likeliest that sum to X")
    group.add_argument("--seed", metavar="N", help="the seed for sampling")


def open_model(args: argparse.Namespace) -> "TrainedModel":
    from tpuframe.run import loading

    given = {key: getattr(args, flag, None) for flag, key in _KEYS.items()}
    flags = [f"{key}={value}" for key, value in given.items() if value is not None]
    return loading.open_model(args.model, [*args.overrides, *flags])
