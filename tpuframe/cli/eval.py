"""`tpuframe eval MODEL FILE`."""

import argparse
import json
import logging
import math

from tpuframe.cli import model_arguments

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_arguments.add_model(parser)
    model_arguments.add_file(parser)
    parser.add_argument(
        "--metrics",
        metavar="NAMES",
        help="score generated text too, from 0 to 100: exact_match, exact_match_squad, f1, bleu, "
        "bleu_zh, chrf, rouge_1, rouge_lsum_stemmed and others, with commas between them; or "
        "rankings, from 0 to 1: ndcg@K, mrr@K, map@K, recall@K and spearman",
    )
    parser.add_argument("--samples", metavar="N", help="show N outputs on stderr")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    model_arguments.add_decoding(parser)


def run(args: argparse.Namespace) -> None:
    from tpuframe.parallel import pod

    with pod.failing_together():
        metrics, samples = model_arguments.open_model(args).evaluate(args.file)
    if not pod.is_leader():
        return
    if samples:
        logger.info("samples:\n%s", samples)
    if args.json:
        print(json.dumps({name: x if math.isfinite(x) else None for name, x in metrics.items()}))
        return
    width = max([15, *map(len, metrics)])
    for name, value in metrics.items():
        is_fine = name in ("loss", "cross_entropy") or 0 < abs(value) < 1
        digits = 0 if isinstance(value, int) else 5 if is_fine else 2
        print(f"{name:<{width}} {value:.{digits}f}")
