"""`tpuframe prepare CONFIG OUT_DIR`: tokenises `data.train` once."""

import argparse
import logging
from collections import Counter
from collections.abc import Mapping

from tpuframe.throttle import Throttle

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config file or a bundled config's name")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new folder, local or gs://")


def run(args: argparse.Namespace) -> None:
    from tpuframe.run import load_config

    print(load_config(args.config, args.overrides).prepare(args.out_dir, _Progress().add))


class _Progress:
    """Plain lines, since a corpus is often prepared in a job whose output is a log file."""

    def __init__(self) -> None:
        self._done: Counter[str] = Counter()
        self._throttle = Throttle(at_once=True)

    def add(self, tally: Mapping[str, int]) -> None:
        self._done.update(tally)
        if self._throttle.is_due():
            records, tokens = self._done["records"], self._done["tokens"]
            rate = self._throttle.per_second(tokens)
            logger.info(f"{records:,} records, {tokens:,} tokens, {rate:,.0f} tokens a second")
