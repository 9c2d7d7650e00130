"""A job's Parquet output keeps its input's columns, and no work is lost to a clash of types."""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tpuframe.data import read_records
from tpuframe.errors import UserError
from tpuframe.file_jobs import parquet
from tpuframe.file_jobs.job import FileJob


def run(out, rows, *, stop_at=None, preview=True, firsts=None):
    def process(items, first):
        if first == stop_at:
            raise KeyboardInterrupt
        (firsts if firsts is not None else []).append(first)
        return [{"embedding": np.full(2, n, np.float32)} for n in items]

    records = ((row, n) for n, row in enumerate(rows))
    FileJob(records, process, dict, 2, preview=(lambda: rows) if preview else None).run(str(out))


def test_columns_that_are_passed_on_keep_their_types(tmp_path):
    columns = {
        "input": pa.array(list("abcde"), pa.large_string()),
        "id": pa.array([2**64 - 1, 0, 1, 2, 3], pa.uint64()),
        "tags": pa.array([[("a", 1)], None, [], None, None], pa.map_(pa.string(), pa.int8())),
        "at": pa.array(range(5), pa.timestamp("ns", "UTC")),
        "price": pa.array([decimal.Decimal("1.5")] * 5, pa.decimal128(9, 2)),
        "kind": pa.array(list("xyxyz")).dictionary_encode(),
        "nothing": pa.nulls(5, pa.int16()),
        "embedding": pa.array([0.1] * 5, pa.float32()),
    }
    pq.write_table(pa.table(columns, metadata={"note": "kept"}), tmp_path / "in.parquet", 3)
    rows = [x.own for x in read_records(tmp_path / "in.parquet", ["input"], whole=True)]
    run(tmp_path / "out.parquet", rows)
    given, written = (pq.read_table(tmp_path / name) for name in ("in.parquet", "out.parquet"))
    assert written.schema.metadata == {b"note": b"kept"}
    assert written["embedding"].to_pylist() == [[n, n] for n in range(5)]
    for name in columns:
        column = written["original_embedding" if name == "embedding" else name]
        assert column.type == given[name].type
        plain = pa.string() if name == "kind" else column.type
        assert column.cast(plain).equals(given[name].cast(plain)), name


def test_a_resumed_job_writes_the_same_bytes(tmp_path):
    rows = [{"n": n if n < 5 else n / 2, "list": [n], "late": n > 6 or None} for n in range(9)]
    run(tmp_path / "unbroken.parquet", rows)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "resumed.parquet", rows, stop_at=4)
    run(tmp_path / "resumed.parquet", rows)
    assert (tmp_path / "resumed.parquet").read_bytes() == (
        tmp_path / "unbroken.parquet"
    ).read_bytes()


def test_objects_with_different_keys_are_joined(tmp_path):
    run(tmp_path / "out.parquet", [{"x": {"a": 1}}] * 2 + [{"x": {"b": "c"}}, {"y": 1}])
    found = pq.read_table(tmp_path / "out.parquet")["x"].to_pylist()
    assert found == [{"a": 1, "b": None}] * 2 + [{"a": None, "b": "c"}, None]


@pytest.mark.parametrize(
    ("early", "late"), [(1, "a"), (2**60 + 1, 0.5), ([1], {"a": 1}), ({"a": 1}, {"a": "b"})]
)
def test_a_clash_is_found_before_any_work(tmp_path, monkeypatch, early, late):
    monkeypatch.setattr(parquet, "_ROWS_CHECKED_AT_ONCE", 4)
    rows, firsts = [{"x": early}] * 4 + [{"x": late}] * 12, []
    with pytest.raises(UserError, match="values of 'x'.*write a .jsonl"):
        run(tmp_path / "out.parquet", rows, firsts=firsts)
    assert not firsts and not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="values of 'x'"):
        run(tmp_path / "out.parquet", rows, firsts=firsts, preview=False)
    assert firsts == [0, 2, 4]
