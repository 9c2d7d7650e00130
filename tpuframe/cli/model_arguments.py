"""What the commands that take a MODEL share. Each flag is short for a config override."""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpuframe.file_jobs.job import FileJob
    from tpuframe.tasks.config import TrainedModel

MakeJob = Callable[[argparse.Namespace], "FileJob"]

_PRECISION = "tpu.mixed_precision"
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
    "repetition_penalty": "generate.repetition_penalty",
    "no_repeat_ngram_size": "generate.no_repeat_ngram_size",
    "min_new_tokens": "generate.min_new_tokens",
    "seed": "seed",
}


def add_model(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    parser.add_argument(
        "model", metavar=metavar, help="a run directory, a Hugging Face folder or a hub name"
    )
    parser.add_argument(
        "--checkpoint",
        metavar="STEP",
        help="of a run: latest (the default), best, a step, or steps to average, as in 100,200",
    )
    parser.set_defaults(context=_keeping_compiled_programs)


def _keeping_compiled_programs() -> AbstractContextManager[None]:
    from tpuframe.checkpoint.compile_cache import caching_between_commands

    return caching_between_commands()


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a data file, a folder or a glob")


def add_out(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--out",
        metavar="OUT",
        required=required,
        help="a .jsonl or .parquet for each record and its result; the same command resumes it",
    )


def add_decoding(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding (by default as the model says, or greedy)")
    group.add_argument("--max-new-tokens", metavar="N", help="the longest output, EOS included")
    group.add_argument("--beams", metavar="N", help="search with this many beams")
    group.add_argument("--length-penalty", metavar="X", help="higher favours longer beams (1.0)")
    group.add_argument("--temperature", metavar="X", help="sample at this temperature")
    group.add_argument("--top-k", metavar="N", help="sample among the N likeliest tokens")
    group.add_argument("--top-p", metavar="X", help="sample among the likeliest that sum to X")
    group.add_argument("--repetition-penalty", metavar="X", help="above 1, repeats are less likely")
    group.add_argument("--no-repeat-ngram-size", metavar="N", help="no N tokens come twice")
    group.add_argument("--min-new-tokens", metavar="N", help="the fewest tokens before EOS")
    group.add_argument("--seed", metavar="N", help="the seed for sampling")


def open_model(args: argparse.Namespace) -> "TrainedModel":
    from tpuframe.file_jobs.result_files import noted_settings
    from tpuframe.run import loading

    given = {key: getattr(args, flag, None) for flag, key in _KEYS.items()}
    flags = [f"{key}={value}" for key, value in given.items() if value is not None]
    # A job goes on in the precision that it began with, whatever this machine's default is.
    noted = noted_settings(args.out) if getattr(args, "out", None) else {}
    resumed = [f"{_PRECISION}={noted[_PRECISION]}"] if _PRECISION in noted else []
    return loading.open_model(args.model, [*resumed, *args.overrides, *flags])


def check_job(args: argparse.Namespace, make_job: MakeJob) -> None:
    """Raises what would keep a job from starting, with no device and no write."""
    next(iter(_job(args, make_job).records), None)


def run_job(args: argparse.Namespace, make_job: MakeJob) -> None:
    from tpuframe.parallel import pod

    with pod.failing_together():
        _job(args, make_job).run(args.out)


def _job(args: argparse.Namespace, make_job: MakeJob) -> "FileJob":
    from tpuframe.file_jobs.result_files import check_unused

    if args.out is not None:
        source = getattr(args, "input", None) or getattr(args, "file", None)
        check_unused(args.out, source, also=getattr(args, "other_formats", ""))
    return make_job(args)
