"""Says what a log holds, and what in it would make the metrics mislead."""

import itertools
import logging

import numpy as np

from tpuframe.tasks.recsys.values import is_missing
from tpuframe.tasks.sequential.dataset import Catalogue
from tpuframe.tasks.sequential.events import Events
from tpuframe.tasks.sequential.ranking import HeldOut

logger = logging.getLogger(__name__)


def report_duplicates(count: int, are_kept: bool) -> None:
    if count and are_kept:
        logger.warning(
            f"{count:,} events are exact duplicates, with the user, item and time of another. They "
            "are kept, so a held-out event may be a copy of one that was trained on"
        )
    elif count:
        logger.warning(
            f"left out {count:,} events that are exact duplicates, with the user, item and time of "
            "another; if they are real repeats, set data.keep_duplicates=true"
        )


def report_null_ids(events: Events) -> None:
    """A database writes NULL or the like for a guest, which would make all guests one user."""
    item_counts = np.bincount(events.histories.values, minlength=len(events.items))
    kinds = {"user": (events.users, events.histories.lengths), "item": (events.items, item_counts)}
    for kind, (ids, counts) in kinds.items():
        for number in itertools.compress(range(len(ids)), map(is_missing, ids)):
            logger.warning(
                f"{counts[number]:,} events have the {kind} {ids[number]!r}, which counts as one "
                f"{kind}; if it stands for an unknown {kind}, remove those events"
            )


def report_ties(events: Events, name: str, from_end: int, among: np.ndarray | bool = True) -> None:
    """Counts the held-out events that share a time with the user's previous or next event."""
    has_one = (events.histories.lengths > from_end) & among
    held_out = events.histories.offsets[1:][has_one] - from_end
    ties = np.append(events.ties(), False)
    if count := np.count_nonzero(ties[held_out] | ties[held_out + 1]):
        logger.warning(
            f"{count:,} of {len(held_out):,} {name} events are tied in time with another event of "
            "their user, so the file's order decides which is held out. If the file is sorted by "
            "item, the model learns that order and the metrics are too high; give finer times"
        )


def report_held_out(events: Events, held_out_events: int, exclude_seen: bool) -> None:
    if not held_out_events:
        logger.info("every event is trained on, so there is no evaluation")
        return
    counts, lengths = events.held_out_counts(held_out_events), events.histories.lengths
    for name, from_end in zip(("eval", "test"), range(held_out_events, 0, -1), strict=False):
        report_ties(events, name, from_end, counts >= from_end)
    if short := np.count_nonzero(lengths <= held_out_events):
        logger.info(f"{short:,} users have too few events to have an eval event")
    if learned := np.count_nonzero((lengths > held_out_events) & (counts < held_out_events)):
        logger.info(f"{learned:,} users have no eval event, since an earlier run trained on it")
    before, targets = HeldOut.of(events.histories, held_out_events, counts == held_out_events)
    if exclude_seen and len(targets):
        is_repeat = before.values == targets.repeat(before.lengths)
        if share := np.logical_or.reduceat(is_repeat, before.starts).mean():
            logger.warning(
                f"{share:.2%} of eval events repeat an item that the user has seen, and count as "
                "misses; to rank seen items too, set model.exclude_seen=false"
            )


def report_vectors(catalogue: Catalogue, num_trained_items: int) -> None:
    if catalogue.vectors is None:
        return
    is_given, width = catalogue.vectors.is_given(), catalogue.vectors.width
    logger.info(
        f"{is_given.sum():,} items have vectors, reduced to {width} values; "
        f"{len(is_given) - num_trained_items:,} items have no event to train on"
    )
    if not is_given.all():
        example = catalogue.events.items[int(is_given.argmin())]
        logger.warning(
            f"{np.sum(~is_given):,} items, such as {example!r}, are not in data.item_vectors, so "
            "only their own events describe them"
        )
