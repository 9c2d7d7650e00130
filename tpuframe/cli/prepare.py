"""`tpuframe prepare CONFIG OUT_DIR`: tokenises `data.train` once."""

import argparse
import logging
import time
from collections import Counter

from tpuframe.errors import ConfigError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file or a bundled config's name")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new folder, local or gs://")


def run(args: argparse.Namespace) -> None:
    from tpuframe.data.corpus.prepared import prepare
    from tpuframe.run import load_config
    from tpuframe.run.t5 import T5RunConfig, resolve_tokenizer

    config = load_config(args.config, args.overrides)
    if not isinstance(config, T5RunConfig):
        raise ConfigError(f"task: only t5 has text to tokenise, and this config is {config.task}")
    totals = prepare(config.data, resolve_tokenizer(config), args.out_dir, _Progress().add)
    settings = f"data.train={args.out_dir}"
    if len(config.data.sources(config.data.train or ())) > 1 and config.data.target_length is None:
        # The config will no longer list the objectives from which the length was derived.
        settings += f" data.target_length={config.data.lengths()[1]}"
    print(
        f"Prepared {totals['records']:,} records as {totals['tokens']:,} tokens "
        f"({totals['unknown']:,} unknown), and skipped {totals['skipped']:,} bad records.\n"
        f"Train on them with {settings}"
    )


class _Progress:
    """Plain lines, since a corpus is often prepared in a job whose output is a log file."""

    def __init__(self) -> None:
        self._done: Counter[str] = Counter()
        self._started = time.monotonic()
        self._next_report = self._started

    def add(self, tally: Counter[str]) -> None:
        self._done.update(tally)
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            records, tokens = self._done["records"], self._done["tokens"]
            rate = tokens / max(now - self._started, 1e-3)
            logger.info(f"{records:,} records, {tokens:,} tokens, {rate:,.0f} tokens a second")
