"""A log that is read by columns gives what the record reader gives."""

import datetime
import gzip
import json

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from tpuframe.data.records import column_batches
from tpuframe.errors import DataError
from tpuframe.tasks.sequential import event_files
from tpuframe.tasks.sequential.events import EventDataConfig, read_events

IDS = ["7", "007", "7.0", " 7", "e\u0301", "é", "2024-01-01", "a b", "-3", "x.00"]
START = datetime.datetime(2024, 1, 30)
TIMES = {
    "counts": lambda t: t,
    "fractions": lambda t: t / 4 + 0.1,
    "nanoseconds": lambda t: 1_700_000_000_000_000_000 + t,
    "iso": lambda t: str(START + datetime.timedelta(hours=7 * t)),
    "offsets": lambda t: f"{START + datetime.timedelta(hours=t):%Y-%m-%dT%H:%M}+0{t % 5}:00",
    "day first": lambda t: f"{START + datetime.timedelta(days=t):%d/%m/%Y}",
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(column_batches, "BLOCK_CHARACTERS", 200)
    monkeypatch.setattr(column_batches, "BLOCK_ROWS", 16)
    monkeypatch.setattr("tpuframe.data.records.table_rows.SAMPLE_SIZE", 100)


def rows_of(kind):
    draws = np.random.default_rng(0).integers([len(IDS), len(IDS), 12], size=(90, 3)).tolist()
    return [{"user": IDS[u], "item": IDS[i], "time": TIMES[kind](t)} for u, i, t in draws]


def write(path, rows):
    def table(delimiter, cell="{}", end="\n"):
        lines = [rows[0], *(row.values() for row in rows)]
        return "".join(delimiter.join(map(cell.format, line)) + end for line in lines)

    writers = {
        "a.csv": lambda: path.write_text("My log\n\n" + table(",") + "\n\n"),
        "quoted.csv": lambda: path.write_bytes(table(";", '"{}"', "\r\n").encode("utf-8-sig")),
        "colons.csv": lambda: path.write_text(table("::")),
        "a.tsv.gz": lambda: path.write_bytes(gzip.compress(table("\t").encode("utf-16"))),
        "a.jsonl": lambda: path.write_text("".join(json.dumps(row) + "\n" for row in rows)),
        "a.parquet": lambda: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
        "a.feather": lambda: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), path),
    }
    writers[path.name]()


def both_ways(path, monkeypatch):
    def refuse(*_):
        raise column_batches.NeedsRecords

    found = []
    for unused in ("_read_by_records", "_read_by_columns"):
        with monkeypatch.context() as patch:
            patch.setattr(event_files, unused, refuse)
            events = read_events(str(path), EventDataConfig())
        facts = events.fingerprint(), events.items_are_numbers, events.num_duplicates
        found.append((*facts, events.times.values.tolist(), events.ties().tolist()))
    return found


@pytest.mark.parametrize("kind", TIMES)
def test_every_format_is_read_by_columns_as_it_is_by_records(tmp_path, monkeypatch, kind):
    names = ("a.csv", "quoted.csv", "colons.csv", "a.tsv.gz", "a.jsonl", "a.parquet", "a.feather")
    found = []
    for name in names:
        write(tmp_path / name, rows_of(kind))
        found += both_ways(tmp_path / name, monkeypatch)
    assert found == found[:1] * len(found)
    assert found[0][2] > 0


@pytest.mark.parametrize(
    "kind", [pyarrow.timestamp("ms", "Asia/Tokyo"), pyarrow.date32(), pyarrow.float32(), "uint64"]
)
def test_typed_columns(tmp_path, monkeypatch, kind):
    # pandas keeps a categorical's unused values, and makes floats of ids if any was missing.
    users = pyarrow.DictionaryArray.from_arrays([2, 2, 0, 2], ["a", "unused", "b"])
    source = "int32" if kind == pyarrow.date32() else "int64"
    times = pyarrow.array([9, 3, 5, 4], source).cast(kind)
    table = pyarrow.table({"User": users, "item": [1.0, 2.0, 3.5, 4.0], "time": times})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    by_columns, by_records = both_ways(tmp_path / "a.parquet", monkeypatch)
    assert by_columns == by_records
    events = read_events(str(tmp_path / "a.parquet"), EventDataConfig())
    assert events.users == ["a", "b"]
    assert [events.items[item] for item in events.history(1)] == ["2", "4", "1"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('u,a,5,"12 inch', "quotes do not pair up"),
        ("u,a,5", "expected 4 cells"),
        ("u,,5,", "'item' has no value"),
        ("u,a,soon,", "not a number or a date"),
    ],
)
def test_a_late_bad_row_is_named_by_its_line(tmp_path, row, message):
    good = [f"u,i{n},{n},note" for n in range(60)]
    lines = ["user,item,time,note", *good, row, *good, 'u,b,6,"a note"']
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(DataError, match=f"line 62: .*{message}"):
        read_events(str(tmp_path / "a.csv"), EventDataConfig())


def test_a_late_ambiguous_date_is_named_by_its_line(tmp_path):
    lines = ["user,item,time", *["u,a,01/01/2024"] * 50, "u,b,02/03/2024", "u,c,03/02/2024"]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(DataError, match="line 52: '02/03/2024' may start with the day"):
        read_events(str(tmp_path / "a.csv"), EventDataConfig())
