import collections
import datetime
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tpuframe.data.ragged import Ragged
from tpuframe.errors import DataError
from tpuframe.tasks.sequential.batches import TrainingRows
from tpuframe.tasks.sequential.events import EventDataConfig, read_events
from tpuframe.tasks.sequential.trained import items_in


def read(folder, rows, **keys):
    (folder / "a.csv").write_text("user,item,time\n" + "".join(f"{row}\n" for row in rows))
    return read_events(str(folder / "a.csv"), EventDataConfig(**keys))


def histories(events):
    pairs = zip(events.users, events.histories, strict=True)
    return {user: [events.item_id(item) for item in items] for user, items in pairs}


@pytest.mark.parametrize(
    ("times", "time_format"),
    [
        (["-1.5", "9", "10"], None),
        (["1700000000000000001", "1700000000000000002", "1700000000000000003"], None),
        (["2023-12-31", "2024-1-9", "2024/01/10 8:05"], None),
        (["2024-01-01T09:00+02:00", "2024-01-01 08:00:00 UTC", "2024-01-01T08:00:00.5Z"], None),
        (["02/01/2024", "01/02/2024", "01/01/2025"], "%d/%m/%Y"),
        (["31.01.2024", "01.02.2024", "01.01.2025"], None),
        (["1/31/2024 12:30 AM", "1/31/2024 11:00:05 am", "2/1/2024 1:00 PM"], None),
        (["1/2/2024", "2/2/2024 12:00 PM", "2/2/2024 1:00 PM"], None),
        (["31 Jan 2024 08:30", '"February 1, 2024"', "2-Feb-2024"], None),
        (["2/28/24 9:00", "3/1/24 8:30", "3/1/24 10:30"], None),
        (["31/12/23", "15/01/24", "01/02/24"], None),
        (["31-Dec-23", "28-Feb-24", "01-Mar-24"], None),
        (
            ['"Fri, 01 Mar 2024 09:30:00 +0200"', '"Fri, 01 Mar 2024 08:00:00 GMT"', "2024-03-02"],
            None,
        ),
        (["3/13/2024 9:00\u202fAM", "3/13/2024 12:30\u202fPM", "3/13/2024 1:00\u202fPM"], None),
        (["Fri Mar 01 2024 09:30 GMT+0200", "1 Mar 2024 08:00", "1 Mar 2024 09:00"], None),
        (["20231231", "20240115", "20240201"], None),
        (["15012024", "1022024", "01012025"], "%d%m%Y"),
        (["200000000", "30000000000", "400000000000"], None),
    ],
)
def test_events_are_put_in_order_of_time(tmp_path, times, time_format):
    rows = [f"u,{'abc'[i]},{times[i]}" for i in (2, 0, 1)]
    assert histories(read(tmp_path, rows, time_format=time_format)) == {"u": ["a", "b", "c"]}


def test_dates_that_can_be_read_two_ways_are_refused(tmp_path):
    with pytest.raises(DataError, match="line 2: '02/01/2024' .* data.time_format"):
        read(tmp_path, ["u,a,02/01/2024", "u,b,01/02/2024"])
    with pytest.raises(DataError, match="line 3: .*day first.*month first"):
        read(tmp_path, ["u,a,13/01/2024", "u,b,01/13/2024"])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["1700000000000", "1700000001"], r"mixes seconds \(1700000001\) and milliseconds"),
        (["15012024", "01022024"], "line 2: '15012024' .* data.time_format='%d%m%Y'"),
        (["12312023", "01152024"], "data.time_format='%m%d%Y'"),
        (["3/1/24 8:30", "1/3/24 8:30"], "line 2: .* the day or the month"),
        (["1 Mar 2024 08:30 CST"], "line 2: the time zone CST"),
        (["24-03-15", "24-04-01"], "line 2: .* start or end with the year"),
        (["2024-13-01"], "not a number or a date"),
        (["8:30"], "not a number or a date"),
        (["March 3"], "not a number or a date"),
    ],
)
def test_times_whose_order_is_in_doubt_are_refused(tmp_path, times, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, [f"u,a,{time}" for time in times])


def test_a_missing_field_names_this_tasks_keys(tmp_path):
    with pytest.raises(DataError, match="no field 'when'.*data.time_field"):
        read(tmp_path, ["u,a,1"], time_field="when")


def test_ids_keep_their_spelling_and_ties_the_order_of_the_file(tmp_path):
    items = ["1e5", "100000", "007", "7", "18446744073709551615", "18446744073709551614", "é"]
    assert histories(read(tmp_path, [f"01,{item},5" for item in items])) == {"01": items}


def test_formats_and_row_orders_agree(tmp_path):
    day = datetime.datetime(2024, 1, 1)
    rows = [{"user": i % 3, "item": 20 - i, "time": day.replace(day=1 + i)} for i in range(12)]
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps(r, default=str) + "\n" for r in rows[::-1])
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = read(tmp_path, [f"{r['user']},{r['item']}.0,{r['time']}" for r in rows])
    for name in ("a.jsonl", "a.parquet"):
        events = read_events(str(tmp_path / name), EventDataConfig())
        assert events.fingerprint() == expected.fingerprint()
        assert histories(events)["1"] == [19, 16, 13, 10]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("u,b,day 12", "set data.time_format"),
        ("u,b,2024-02-30", "not a number or a date"),
        ("u,b,nan", "not a number or a date"),
        ("u,b,2024-02-01", "mixes numbers and dates"),
        ("u,,2", "'item' has no value"),
    ],
)
def test_a_bad_event_is_named_or_skipped(tmp_path, row, message):
    with pytest.raises(DataError, match=f"a.csv, line 3: .*{message}"):
        read(tmp_path, ["u,a,1", row])
    assert histories(read(tmp_path, ["u,a,1", row], skip_bad_records=True)) == {"u": ["a"]}


@pytest.mark.parametrize("seed", range(4))
def test_an_epoch_has_each_step_of_each_history_once_but_none_held_out(seed):
    lengths = np.random.default_rng(seed).geometric(0.12, 60)
    all_items = Ragged.from_lengths(np.arange(lengths.sum()), lengths)
    expected = [item for items in all_items for item in items[1:-2]]
    rows, seen = TrainingRows(all_items, 8, seed), []
    assert len(rows) <= len(expected) / 8 * 1.15 + 1
    for epoch in range(2):
        inputs, targets, segments = rows.take(epoch * len(rows) + np.arange(len(rows)))
        is_real = segments > 0
        assert sorted(targets[is_real]) == expected
        assert (inputs == np.where(is_real, targets - 1, -1)).all()
        pieces = collections.defaultdict(list)
        for row, column in np.argwhere(is_real):
            pieces[row, segments[row, column]].append(inputs[row, column])
        assert all((np.diff(piece) == 1).all() for piece in pieces.values())
        seen.append(targets)
    assert (seen[0] != seen[1]).any()
    across = np.array([1, len(rows) - 1, len(rows) + 2])
    np.testing.assert_array_equal(rows.take(across)[1], np.vstack(seen)[across])


def test_a_log_too_short_to_train_on_is_refused():
    with pytest.raises(DataError, match="no user has 4 events"):
        TrainingRows(Ragged.from_lengths(np.arange(5), [3, 2]), 8, 0)


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("['003', '006']", ["003", "006"]),
        ("['003' '006'\n '007']", ["003", "006", "007"]),
        ("""["it's", 'a, b']""", ["it's", "a, b"]),
        ("[ 3 16]", [3, 16]),
        ('["003"]', ["003"]),
        ("[sale] shoes", ["[sale] shoes"]),
        ("[1 2 ... 9]", ["[1 2 ... 9]"]),
    ],
)
def test_a_cell_may_hold_a_list_as_pandas_writes_it(cell, items):
    assert items_in(cell) == items
