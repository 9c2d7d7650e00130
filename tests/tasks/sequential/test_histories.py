"""Joining logs, holding events out, and what the summary and the baseline say of them."""

import collections
import logging
import pathlib

import numpy as np
import pytest
from etils import epath

from tests.tasks.sequential.test_events import histories, read
from tpuframe import create_mesh
from tpuframe.data.ragged import Ragged
from tpuframe.errors import DataError
from tpuframe.run import load_config
from tpuframe.tasks.sequential.batches import TrainingRows
from tpuframe.tasks.sequential.events import EventDataConfig, Events, read_events
from tpuframe.tasks.sequential.joining import after_training, joined
from tpuframe.tasks.sequential.popularity import Popularity
from tpuframe.tasks.sequential.ranking import HeldOut

RELEASED = pathlib.Path(__file__).parents[2] / "formats/v1_sequential"


def stored(events, folder):
    events.save(epath.Path(folder))
    return Events.load(epath.Path(folder))


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_days_join_to_the_histories_of_the_whole_log(tmp_path, seed):
    draws = np.random.default_rng(seed).integers([9, 12, 15], size=(150, 3)).tolist()
    expected = collections.defaultdict(list)
    for user, item, _ in sorted(dict.fromkeys(map(tuple, draws)), key=lambda event: event[2]):
        expected[str(user)].append(str(item))
    rows = [",".join(map(str, draw)) for draw in draws]
    events = first = read(tmp_path, rows[:8])
    for day in (rows[5:70], rows[60:]):
        events = joined(stored(events, tmp_path), read(tmp_path, day), "time")
    assert histories(events) == expected == histories(read(tmp_path, rows))
    assert events.items[: len(first.items)] == first.items


def test_a_later_log_settles_whether_the_day_or_the_month_comes_first(tmp_path):
    events = read(tmp_path, ["u,a,03/11/2024", "u,b,03/12/2024"])
    for row in ("u,c,03/13/2024", "u,d,04/01/2024"):
        events = joined(stored(events, tmp_path), read(tmp_path, [row]), "time")
    assert histories(events) == {"u": ["a", "b", "c", "d"]}


@pytest.mark.parametrize(
    ("time", "message"), [("1700000000500", "mixes seconds"), ("2024-01-01", "numbers and dates")]
)
def test_a_log_with_another_kind_of_time_is_refused(tmp_path, time, message):
    events = stored(read(tmp_path, ["u,a,1700000000"]), tmp_path)
    with pytest.raises(DataError, match=message):
        joined(events, read(tmp_path, [f"u,b,{time}"]), "time")


def test_times_that_start_again_are_reported(tmp_path, caplog):
    joined(read(tmp_path, ["u,a,1", "u,b,2"]), read(tmp_path, ["u,c,1"]), "time")
    assert "1 users have a new event that is older" in caplog.text


def test_a_catalogue_of_version_1_is_extended_and_recognised_in_a_whole_log(tmp_path):
    old = Events.load(epath.Path(RELEASED / "run"))
    user, expected = old.users[0], histories(old)
    expected[user].append("new")
    row = f"{user},new,2030-01-01"
    whole_log = [*(RELEASED / "events.csv").read_text().splitlines()[1:], row]
    extended = stored(joined(old, read(tmp_path, [row]), "time"), tmp_path)
    assert histories(extended) == expected
    for events in (old, extended):
        assert histories(joined(events, read(tmp_path, whole_log), "time")) == expected


def test_an_event_that_an_earlier_run_learned_is_never_held_out(tmp_path):
    monday = read(tmp_path, [f"{user},i{t},{t}" for user in "abc" for t in range(4)])
    tuesday = read(tmp_path, ["b,x,5", "c,x,5", "c,y,6", "c,z,7", "d,x,5"])
    for held_out_events, expected in {0: [0, 1, 2, 1], 1: [1, 2, 2, 1]}.items():
        events = joined(after_training(monday, held_out_events), tuesday, "time")
        assert stored(events, tmp_path).held_out_counts(2).tolist() == expected


@pytest.mark.parametrize("held_out", [0, 1])
def test_an_epoch_has_all_events_but_the_held_out(held_out):
    items = Ragged.from_lengths(np.arange(30), [2, 17, 1, 10])
    expected = [item for history in items for item in history[1 : len(history) - held_out]]
    assert sorted(TrainingRows(items, 4, 0, held_out).targets) == expected


def test_a_warm_epoch_has_the_windows_with_new_events_and_as_many_others():
    items, new = Ragged.from_lengths(np.arange(100), [5] * 20), [4, 51, 99]
    rows = TrainingRows(items, 4, 0, 0, learned=~np.isin(items.values, new))
    assert set(new) < set(rows.targets) and len(set(rows.targets)) == len(rows.targets) == 6 * 4
    positions = np.arange(3, 15)
    _, targets, _ = rows.take(positions)
    np.testing.assert_array_equal(rows.new_targets(positions), np.isin(targets, new))
    assert TrainingRows(items, 4, 0, 0).new_targets(positions) is None


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_the_popularity_baseline_is_that_of_a_plain_ranking(exclude_seen):
    rng = np.random.default_rng(0)
    items = Ragged.from_lengths(rng.geometric(0.2, 600).clip(max=20) - 2, [6] * 100)
    trained, held_out, ranks = items.values[:300], HeldOut.of(items, 1), []
    by_count = sorted(range(19), key=lambda item: -np.sum(trained == item))
    for before, target in zip(*held_out, strict=True):
        ranking = [item for item in by_count if not (exclude_seen and item in before)]
        ranks.append(ranking.index(target) + 1 if target in ranking else np.inf)
    found = Popularity(trained, 19).evaluate(held_out, [3], exclude_seen)
    hits = np.array(ranks) <= 3
    assert found["popularity_recall_at_3"] == hits.mean() > 0
    assert found["popularity_ndcg_at_3"] == pytest.approx(np.mean(hits / np.log2(np.add(ranks, 1))))


def summary_of(tmp_path, rows, caplog, *keys):
    read(tmp_path, rows)
    keys = f"data.train={tmp_path / 'a.csv'}", f"run_dir={tmp_path}/run", "train.steps=9", *keys
    config = load_config("sequential", ["train.epochs=null", *keys])
    caplog.clear()
    with caplog.at_level(logging.INFO):
        config.job(config.context(create_mesh(), 8))
    return caplog.text


def test_duplicates_are_counted_and_left_out_unless_they_are_wanted(tmp_path, caplog):
    rows = [f"{user},{item},{item}" for user in "ab" for item in range(5)]
    text = summary_of(tmp_path, rows + rows[:7], caplog)
    assert "10 events of 2 users" in text and "left out 7 events that are exact duplicates" in text
    assert "tied" not in text
    text = summary_of(tmp_path, rows + rows[:7], caplog, "data.keep_duplicates=true")
    assert "17 events of 2 users" in text and "7 events are exact duplicates" in text


def test_an_id_that_stands_for_a_null_is_reported(tmp_path, caplog):
    rows = [f"{user},{item},{item}" for user in ("a", "NULL") for item in range(5)]
    text = summary_of(tmp_path, [*rows, r"a,\N,9"], caplog)
    assert "5 events have the user 'NULL'" in text and "1 events have the item" in text


def test_ties_that_decide_a_held_out_event_are_counted(tmp_path, caplog):
    times = {"a": "11234", "b": "12334", "c": "12344", "d": "44444", "e": "45678"}
    rows = [f"{user},{item},{t}" for user, own in times.items() for item, t in enumerate(own)]
    text = summary_of(tmp_path, rows, caplog)
    assert "3 of 5 eval events are tied" in text and "2 of 5 test events are tied" in text
    assert "the file's order decides" in text


@pytest.mark.parametrize(("name", "delimiter"), [("ratings.dat", "::"), ("u.data", "\t")])
def test_movielens_files(tmp_path, name, delimiter):
    rows = ["1 30 1 978300703", "1 7 5 978300701", "1 100 3 978300702", "1 9 4 978300700"]
    (tmp_path / name).write_text("\n".join(rows).replace(" ", delimiter))
    with pytest.raises(DataError, match=r"name all its columns, in the file's order"):
        read_events(str(tmp_path / name), EventDataConfig())
    data = EventDataConfig(columns=("user", "item", "rating", "time"))
    assert histories(read_events(str(tmp_path / name), data)) == {"1": ["9", "7", "100", "30"]}
