import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tpuframe.errors import DataError
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.tasks.recommender.records import read_examples
from tpuframe.tasks.recommender.sections import RecommenderDataConfig

TABLES = [
    {"fields": ["item", "seen"], "vocabulary_size": 9},
    {
        "fields": "tags",
        "hashed": True,
        "vocabulary_size": 1000,
        "weight_fields": "w",
        "combiner": "mean",
    },
]
ROWS = [
    {"label": 1, "item": 3, "seen": [4, 5], "tags": ["a", "b"], "w": [0.5, 2.0], "price": 1.5},
    {"label": 0, "item": 0, "seen": [], "tags": ["b"], "w": [1.0], "price": -2.0},
]
CSV = 'label;item;seen;tags;w;price\nTRUE;3.0;[4, 5];"[""a"", ""b""]";[0.5, 2];1.5\n0;0;;b;1;-2\n'


def read(path, head="binary", **keys):
    data = RecommenderDataConfig(**{"sparse_fields": TABLES, "dense_fields": ["price"], **keys})
    return read_examples(str(path), data, RecommenderConfig(head=head))


def write_jsonl(folder, rows):
    path = folder / "a.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_records_become_enqueue_inputs(tmp_path):
    examples = read(write_jsonl(tmp_path, ROWS))
    assert examples.labels.tolist() == [1, 0]
    assert examples.dense.tolist() == [[1.5], [-2]]
    items, tags = (np.array(t.enqueue_inputs(np.array([1, 0]))).tolist() for t in examples.tables)
    assert items == [[0, 2, 3, 3], [0, 3, 4, 5], [1, 1, 1, 1]]
    a, b = 0xE8B7BE43 % 1000, 0x71BEEFF9 % 1000  # CRC-32, which saved runs depend on
    assert tags == [[0, 1, 1], [b, a, b], [1, 0.5, 2]]
    assert examples.tables[0].most_ids_in_an_example == 3


def test_jsonl_csv_and_parquet_agree(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    expected = read(write_jsonl(tmp_path, ROWS)).fingerprint()
    assert read(tmp_path / "a.csv").fingerprint() == expected
    assert read(tmp_path / "a.parquet").fingerprint() == expected
    quoted = {"label": "0", "item": "0", "tags": " b ", "price": "-2"}
    assert read(write_jsonl(tmp_path, [ROWS[0], ROWS[1] | quoted])).fingerprint() == expected
    assert read(write_jsonl(tmp_path, ROWS[::-1])).fingerprint() != expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": 2}, "'label' is 2, but a binary label is 0 or 1"),
        ({"item": 9}, "'item' holds 9, not an id from 0 to 8"),
        ({"item": -1}, "'item' holds -1"),
        ({"item": 1.5}, "'item' holds 1.5"),
        ({"item": True}, "'item' holds True"),
        ({"seen": "4 5"}, r"write several ids as \[1, 2\]"),
        ({"tags": [["a"]]}, "where text or a number is needed"),
        ({"tags": "['a', 'b']"}, "write a list as JSON"),
        ({"seen": "4_5"}, "'seen' holds '4_5'"),
        ({"w": [1, 2]}, "'tags' has 1 ids, but 'w' 2"),
        ({"w": [0]}, "'w' sums to zero"),
        ({"price": "cheap"}, "'price' holds 'cheap', where a number is needed"),
        ({"price": 1e39}, "where a number is needed"),
        ({"price": ""}, "'price' has no value"),
        ({"price": [1, 2]}, "2 dense values, but others have 1"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, caplog, change, message):
    path = write_jsonl(tmp_path, [ROWS[0], ROWS[1] | change, ROWS[1]])
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{message}"):
        read(path)
    skipped = read(path, skip_bad_records=True)
    assert "skipped 1 bad" in caplog.text
    assert skipped.fingerprint() == read(write_jsonl(tmp_path, ROWS)).fingerprint()


def test_a_missing_field_points_at_the_recommenders_keys(tmp_path):
    with pytest.raises(DataError, match="no field 'cost'.*data.dense_fields"):
        read(write_jsonl(tmp_path, ROWS), dense_fields=["cost"])
    with pytest.raises(DataError, match="builtin:clicks has no field 'seen'"):
        read("builtin:clicks")


def test_no_table_is_sized_from_a_raw_key(tmp_path):
    path = write_jsonl(tmp_path, [{"label": 7, "user": 80_412_993_017}])
    with pytest.raises(DataError, match="hashed: true"):
        read(path, "next_item", sparse_fields=["user"], dense_fields=[])
