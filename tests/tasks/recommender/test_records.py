import itertools
import json
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tpuframe.data.records import BadRecords, Record
from tpuframe.embedding import hash_ids
from tpuframe.errors import DataError
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.run import load_config
from tpuframe.tasks.recommender import records, spool
from tpuframe.tasks.recommender.batches import permuted
from tpuframe.tasks.recommender.records import Encoder
from tpuframe.tasks.recommender.sections import RecommenderDataConfig
from tpuframe.tasks.recommender.summary import summarize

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


def encoder(head="binary", **keys):
    data = RecommenderDataConfig(**{"sparse_fields": TABLES, "dense_fields": ["price"], **keys})
    return Encoder(data, RecommenderConfig(head=head))


def read(path, head="binary", **keys):
    return spool.read_dataset(str(path), encoder(head, **keys), "train")


def fingerprint(dataset):
    return summarize(dataset, [2, 1]).fingerprint


def random_rows(count):
    rng = np.random.default_rng(0)
    return [
        ROWS[i % 2]
        | {"item": i % 9, "seen": rng.integers(9, size=i % 4).tolist(), "price": 1e6 + i}
        for i in range(count)
    ]


def write_jsonl(folder, rows):
    path = folder / "a.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_records_become_enqueue_inputs(tmp_path):
    dataset = read(write_jsonl(tmp_path, ROWS))
    examples = dataset.take(np.array([1, 0]))
    assert examples.labels.tolist() == [0, 1]
    assert examples.dense.tolist() == [[-2], [1.5]]
    items, tags = (np.array(bags).tolist() for bags in examples.tables([2, 1]))
    assert items == [[0, 2, 3, 3], [0, 3, 4, 5], [1, 1, 1, 1]]
    a, b = 0xE8B7BE43 % 1000, 0x71BEEFF9 % 1000  # CRC-32, which saved runs depend on
    assert tags == [[0, 1, 1], [b, a, b], [1, 0.5, 2]]
    assert summarize(dataset, [2, 1]).most_ids_in_an_example == [3, 2]


def test_jsonl_csv_and_parquet_agree(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    expected = fingerprint(read(write_jsonl(tmp_path, ROWS)))
    assert fingerprint(read(tmp_path / "a.csv")) == expected
    assert fingerprint(read(tmp_path / "a.parquet")) == expected
    quoted = {"label": "0", "item": "0", "tags": " b ", "price": "-2"}
    assert fingerprint(read(write_jsonl(tmp_path, [ROWS[0], ROWS[1] | quoted]))) == expected
    assert fingerprint(read(write_jsonl(tmp_path, ROWS[::-1]))) != expected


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
        ({"price": None}, "'price' has no value; to allow that, set data.allow_missing"),
        ({"tags": None}, "'tags' has no value"),
        ({"price": [1, 2]}, "2 dense values, but others have 1"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, caplog, change, message):
    path = write_jsonl(tmp_path, [ROWS[0], ROWS[1] | change, ROWS[1]])
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{message}"):
        read(path)
    skipped = read(path, skip_bad_records=True)
    assert "skipped 1 bad" in caplog.text
    assert fingerprint(skipped) == fingerprint(read(write_jsonl(tmp_path, ROWS)))


def test_a_missing_field_points_at_the_recommenders_keys(tmp_path):
    with pytest.raises(DataError, match="no field 'cost'.*data.dense_fields"):
        read(write_jsonl(tmp_path, ROWS), dense_fields=["cost"])
    with pytest.raises(DataError, match="builtin:clicks has no field 'seen'"):
        read("builtin:clicks")


def test_no_table_is_sized_from_a_raw_key(tmp_path):
    path = write_jsonl(tmp_path, [{"label": 7, "user": 80_412_993_017}])
    with pytest.raises(DataError, match="hashed: true"):
        read(path, "next_item", sparse_fields=["user"], dense_fields=[])


def test_chunks_change_neither_the_examples_nor_their_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "CHUNK_RECORDS", 4)
    rows = random_rows(23)
    dataset = read(write_jsonl(tmp_path, rows))
    numbers = np.r_[np.random.default_rng(0).permutation(23), 2:15, 7, 7]
    examples = dataset.take(numbers)
    assert examples.dense.ravel().tolist() == [rows[i]["price"] for i in numbers]
    items = [x for i in numbers for x in (rows[i]["item"], *rows[i]["seen"])]
    assert examples.tables([2, 1])[0].embedding_indices.tolist() == items

    whole = dataset.take(np.arange(23))
    columns = [whole.labels, whole.dense]
    for (samples, ids, weights), bags in zip(whole.tables([2, 1]), (46, 23), strict=True):
        columns += [ids, np.searchsorted(samples, np.arange(bags + 1)), weights]
    checksum = zlib.crc32(b"".join(column.tobytes() for column in columns))
    summary = summarize(dataset, [2, 1])
    assert summary.fingerprint == f"23 examples with checksum {checksum:08x}"
    moments = [*summary.dense_mean, *summary.dense_deviation]
    assert moments == pytest.approx([1e6 + 11, np.arange(23).std()], rel=1e-12)


@pytest.mark.parametrize(("files", "hosts"), [(1, 3), (2, 5), (5, 2)])
def test_hosts_parse_their_shares_and_find_the_same_examples(tmp_path, monkeypatch, files, hosts):
    monkeypatch.setattr(spool, "CHUNK_RECORDS", 4)
    for number in range(files):
        rows = random_rows(60)[number::files]
        write_jsonl(tmp_path, rows).rename(tmp_path / f"part-{number}.jsonl")
    joined, counts = spool.Spool(), []
    for host in reversed(range(hosts)):
        own = spool.own_messages(str(tmp_path), encoder(), "train", BadRecords(False), host, hosts)
        counts.append(sum(map(joined.add, own)))
    assert sum(counts) == 60 and max(counts) <= 60 / hosts + 6
    assert fingerprint(joined.finish()) == fingerprint(read(tmp_path))


@pytest.mark.parametrize("count", [1, 2, 1000, 4097])
def test_the_cipher_shuffles(count):
    orders = [permuted(np.arange(count), count, np.arange(k, k + 6, dtype="u8")) for k in (0, 9)]
    assert all(sorted(order) == list(range(count)) for order in orders)
    if count > 2:
        correlations = np.corrcoef([*orders, np.arange(count), np.roll(orders[0], 1)])
        assert abs(correlations - np.eye(4)).max() < 0.1


def test_criteos_lines_are_read_as_they_are(tmp_path):
    ids = ["68fd1e64", "12e45678", "93e10000", "00123456", "1234e001", ""]
    lines = [["1", "-3", "", *["7"] * 11, *ids, *[""] * 20], ["0", "5", "2", *[""] * 37]]
    (tmp_path / "train.txt").write_text("".join("\t".join(line) + "\n" for line in lines))
    config = load_config("criteo_dcnv2")
    dataset = spool.read_dataset(str(tmp_path), Encoder(config.data, config.model), "train")
    examples = dataset.take(np.arange(2))
    expected = [[-np.log(4), np.nan, np.log(8)], [np.log(6), np.log(3), np.nan]]
    np.testing.assert_allclose(examples.dense[:, :3], expected, rtol=1e-6)
    assert examples.ids.tolist() == hash_ids(ids[:5], 100_000).tolist()
    assert examples.bag_sizes.sum(1).tolist() == [5, 0]
    assert summarize(dataset, [1] * 26).dense_mean[1] == pytest.approx(np.log(3))


def test_the_first_reader_keeps_its_buckets(tmp_path):
    (tmp_path / "a.csv").write_text("label,key\n1,1234e001\n1,12e45678\n1,1.50\n1,7.0\n")
    keys = {
        "sparse_fields": [TABLES[1] | {"fields": "key", "weight_fields": []}],
        "dense_fields": [],
    }
    found = [read(tmp_path, reader_version=v, **keys).take(np.arange(4)).ids for v in (1, 2)]
    spellings = [["12340", "inf", "1.5", "7"], ["1234e001", "12e45678", "1.50", "7"]]
    np.testing.assert_array_equal(found, hash_ids(spellings, 1000))


def test_every_form_of_a_missing_value_is_alike(tmp_path, caplog):
    absent = dict.fromkeys(["item", "seen", "tags", "w", "price"])
    (tmp_path / "a.csv").write_text(CSV + "1;NA;;;;NaN\n")
    table = pyarrow.Table.from_pylist([*ROWS, absent | {"label": 1}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    path = write_jsonl(tmp_path, [*ROWS, {"label": 1, "item": None}])
    datasets = [read(p, allow_missing=True) for p in (path, *tmp_path.glob("a.[cp]*"))]
    assert len(set(map(fingerprint, datasets))) == 1
    last = datasets[0].take(np.array([2]))
    assert np.isnan(last.dense).all() and not last.bag_sizes.any()
    read(path, allow_missing=True, dense_fields=["cost"])
    assert "has 'cost'; check the spelling" in caplog.text


@pytest.mark.parametrize("allow_missing", [False, True])
def test_whole_columns_read_as_their_values_do(monkeypatch, allow_missing):
    texts = [
        "0",
        "1",
        "007",
        "1.0",
        "1.5",
        "-1",
        "9",
        "",
        "-",
        "1.2.3",
        "a-b_c",
        " 1",
        "é",
        "9" * 40,
    ]
    typed = [0, 1, 1.0, 2.5, -1, 9, None, float("nan"), float("inf"), 2**64, 10**400, True, "1"]
    tables = ["item", {"fields": "key", "hashed": True, "vocabulary_size": 1000}]
    reader = encoder(sparse_fields=tables, allow_missing=allow_missing)

    def encoded():
        for values in (texts, typed):
            fine = dict.fromkeys(["label", "item", "key", "price"], values[1])
            for field, value in itertools.product(fine, values):
                rows = [Record(row.items(), "here") for row in (fine, fine | {field: value})]
                examples, good = reader.encode(rows, BadRecords(True, quiet=True))
                yield examples.to_rows().values.tolist(), good

    at_once = list(encoded())
    for name in ("plain_numbers", "plain_indices", "plain_hashes"):
        monkeypatch.setattr(records, name, lambda *_, **__: None)
    assert at_once == list(encoded())
