"""The `tpuframe` command."""

import argparse
import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tpuframe.errors import Preempted, RunError, UserError, suggestion


class Command(NamedTuple):
    summary: str
    takes_overrides: bool = True


# Each name is a module of this package, with `add_arguments(parser)` and `run(args)`.
# One that reads its words in its own way also has `parse(parser, words)`.
COMMANDS = {
    "train": Command("train a model; the same command resumes"),
    "rollback": Command("take a run back to an earlier checkpoint", takes_overrides=False),
    "config": Command("check a config and print it resolved"),
    "plan": Command("compile for a TPU slice and estimate memory and speed"),
    "doctor": Command("check this machine or pod, and a config on it"),
    "launch": Command("start a run on a local pod, TPU VMs or GKE"),
    "eval": Command("find a model's loss and metrics on a data file"),
    "generate": Command("generate text with a model"),
    "score": Command("find the likelihood of targets, or the best of some choices"),
    "embed": Command("write the encoder's output for each record"),
    "search": Command("rank a corpus for each query, or rerank candidates"),
    "predict": Command("score clicks, or rank items, with a recommender"),
    "export": Command("write a folder that transformers loads"),
    "data": Command("show a config's data summary and its first rows, without training"),
    "prepare": Command("tokenise a corpus once"),
    "tokenizer": Command("train a SentencePiece vocabulary", takes_overrides=False),
    "report": Command("compare runs in a table, and draw their curves", takes_overrides=False),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    name, args = _parse(list(sys.argv[1:] if argv is None else argv))
    from tpuframe import hub  # Only now, so that `--help` is quick.

    _log_to_stderr()
    try:
        # `add_arguments` may set a context.
        with hub.asking_once(), getattr(args, "context", contextlib.nullcontext)():
            return importlib.import_module(f"{__name__}.{name}").run(args) or 0
    except UserError as error:
        return _report(f"error: {error}", status=2)
    except Preempted as stop:
        return _report(str(stop), status=143)
    except KeyboardInterrupt:
        return _report("interrupted", status=1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exit flushes again.
        return 1
    except (RunError, OSError) as error:
        return _report(f"error: {error}", status=1)


def _parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    """Parses in two stages, so that only the chosen command's module is imported."""
    listing = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    top = argparse.ArgumentParser(
        prog="tpuframe",
        usage="tpuframe COMMAND [ARGUMENT ...] [section.key=value ...]",
        description=f"Train T5 on TPUs. Try: tpuframe train quickstart\n\ncommands:\n{listing}",
        epilog="`tpuframe COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="store_true", help="show the version and exit")
    if not argv or argv[0].startswith("-"):
        if top.parse_args(argv).version:
            print(importlib.import_module("importlib.metadata").version("tpuframe"))
            top.exit()
        top.print_help(sys.stderr)
        top.exit(2)
    name, *rest = argv
    if name not in COMMANDS:
        top.error(f"unknown command {name!r}.{suggestion(name, COMMANDS)}")

    parser = argparse.ArgumentParser(prog=f"tpuframe {name}", description=COMMANDS[name].summary)
    module = importlib.import_module(f"{__name__}.{name}")
    module.add_arguments(parser)
    if COMMANDS[name].takes_overrides:
        parser.add_argument(
            "overrides", nargs="*", default=[], metavar="section.key=value", help="config overrides"
        )
    parse = getattr(module, "parse", argparse.ArgumentParser.parse_known_intermixed_args)
    args, unknown = parse(parser, rest)
    if unknown:
        hint = "; config keys are set as in train.steps=5" if COMMANDS[name].takes_overrides else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return name, args


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, so that lines appear above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(label + record.getMessage(), file=sys.stderr, flush=True)


def _log_to_stderr() -> None:
    logger = logging.getLogger("tpuframe")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _report(message: str, status: int) -> int:
    print(f"tpuframe: {message}", file=sys.stderr, flush=True)
    return status
