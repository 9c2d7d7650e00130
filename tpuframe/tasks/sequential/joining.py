"""Adds a new log to the histories that a run has stored."""

import dataclasses
import logging

import numpy as np

from tpuframe.data.ragged import Ragged, offsets_of, positions_in
from tpuframe.tasks.sequential.events import Events
from tpuframe.tasks.sequential.times import UNTIMED, Times

logger = logging.getLogger(__name__)


def joined(stored: Events, log: Events, time_field: str) -> Events:
    """The events of both, in order of time. Stored users and items keep their numbers.

    An event that is already stored counts once, so the log may overlap the earlier ones.
    """
    known = stored.with_items(log.items)
    log = log.numbered_like(known)
    users = stored.users + [user for user in log.users if user not in stored.user_numbers]
    numbers = {user: number for number, user in enumerate(users)}
    log_users = np.array([numbers[user] for user in log.users], np.int32)
    stored_owners = np.arange(len(stored.users), dtype=np.int32).repeat(stored.histories.lengths)
    owners = np.concatenate([stored_owners, log_users.repeat(log.histories.lengths)])
    times = Times.concatenate([stored.times, log.times])
    items = np.concatenate([stored.histories.values, log.histories.values])
    times = times.take(_with_times_from_the_log(stored, log, log_users))

    order = times.order_within(owners, time_field)
    both = Events(
        users,
        known.items,
        Ragged.from_lengths(items[order], np.bincount(owners)),
        known.items_are_numbers,
        times.take(order),
        np.concatenate([stored.learned, log.learned])[order],
        log.num_duplicates,
    )
    is_stored = order < len(stored.learned)
    repeats, firsts = both.duplicates()
    is_repeat = np.zeros(len(order), bool)
    is_repeat[repeats[is_stored[firsts] & ~is_stored[repeats]]] = True
    both = both.without(is_repeat)
    _describe(stored, both, is_stored[~is_repeat], int(is_repeat.sum()))
    return both


def _with_times_from_the_log(stored: Events, log: Events, log_users: np.ndarray) -> np.ndarray:
    """For each stored event and then each of the log's, the event whose time it takes.

    That is its own, except in a catalogue of version 1, which has no times. Those events come
    before the log's, unless the log begins with them for most users and so is the whole history.
    """
    count = len(stored.learned)
    sources = np.arange(count + len(log.learned))
    untimed = np.diff(offsets_of(stored.times.values == UNTIMED)[stored.histories.offsets])
    lengths = np.append(untimed, np.zeros(len(log_users), int))[log_users]
    fit = np.flatnonzero((lengths > 0) & (lengths <= log.histories.lengths))
    lengths = lengths[fit]
    old = stored.histories.starts[log_users[fit]].repeat(lengths) + positions_in(lengths)
    new = log.histories.starts[fit].repeat(lengths) + positions_in(lengths)
    differs = stored.histories.values[old] != log.histories.values[new]
    is_repeated = np.diff(offsets_of(differs)[offsets_of(lengths)]) == 0
    if 2 * is_repeated.sum() > np.count_nonzero(untimed):
        chosen = is_repeated.repeat(lengths)
        sources[old[chosen]] = count + new[chosen]
    elif untimed.any():
        logger.info("some stored events have no times, so they count as older than all new ones")
    return sources


def _describe(stored: Events, both: Events, is_stored: np.ndarray, num_repeats: int) -> None:
    new_users, new_items = len(both.users) - len(stored.users), len(both.items) - len(stored.items)
    repeats = f"; {num_repeats:,} others were among them already" if num_repeats else ""
    logger.info(
        f"added {np.sum(~is_stored):,} events, with {new_users:,} new users and {new_items:,} new "
        f"items, to {is_stored.sum():,} stored ones{repeats}"
    )
    follows_a_new_one = is_stored & ~np.roll(is_stored, 1)
    follows_a_new_one[both.histories.starts] = False
    if late := np.logical_or.reduceat(follows_a_new_one, both.histories.starts).sum():
        logger.warning(
            f"{late:,} users have a new event that is older than a stored one, and is put before "
            "it; if times start again in each log, make them count on instead"
        )


def after_training(events: Events, held_out_events: int) -> Events:
    """The events of a run, as a run that starts from it finds them."""
    learned = events.learned | events.is_trained_on(held_out_events)
    return dataclasses.replace(events, learned=learned)
